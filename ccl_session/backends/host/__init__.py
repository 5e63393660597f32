"""Collectives in host memory, written once over two transports."""
