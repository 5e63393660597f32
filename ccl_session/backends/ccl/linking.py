"""Redirects the calls that one loaded shared library makes to functions of another."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Mapping

import numpy as np
import psutil


def redirect_imports(path: str, replacements: Mapping[int, int]) -> bool:
    """Replace functions' addresses in the library's offset table. Return whether it has any.

    Python loads a library with all of its imports resolved, so its data holds their addresses.
    Other libraries are not affected, and a second call changes nothing.
    """
    path, has_any = os.path.realpath(path), False
    old, new = np.array(list(replacements.items()), np.uintp).T
    for region in psutil.Process().memory_maps(grouped=False):
        if region.path != path or region.perms[:3] not in ("r--", "rw-"):
            continue
        start, stop = (int(bound, 16) for bound in region.addr.split("-"))
        words = np.asarray((ctypes.c_ubyte * (stop - start)).from_address(start)).view(np.uintp)
        found = np.flatnonzero(np.isin(words, old))
        has_any |= bool(len(found) or np.isin(words, new).any())
        if not len(found):
            continue
        _protect(start, stop, writable=True)
        words[found] = [replacements[address] for address in words[found].tolist()]
        _protect(start, stop, writable=region.perms[1] == "w")
    return has_any


def _protect(start: int, stop: int, writable: bool) -> None:
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    flags = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
