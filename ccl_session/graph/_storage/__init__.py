"""Saving a graph as Parquet files, and loading it. Only the workers touch the files.

``folders.py`` says how saves are laid out and replace each other, ``manifest.py`` what describes
one, and ``columns.py`` how IDs are written. Every later release must read what this one writes.
"""

from __future__ import annotations

from ccl_session.graph._storage.folders import Location
from ccl_session.graph._storage.loading import load
from ccl_session.graph._storage.saving import save

__all__ = ["Location", "load", "save"]
