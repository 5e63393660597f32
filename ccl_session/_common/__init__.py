"""Helpers that ``graph`` and ``ml`` share. Like those packages, they use only the public API."""
