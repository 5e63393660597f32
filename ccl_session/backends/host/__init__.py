"""Collectives in host memory, written once for shared memory, TCP and UCX."""
