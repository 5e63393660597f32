"""Estimates the host and GPU memory that an object keeps alive.

``dask.sizeof`` neither looks inside other objects than containers, nor tells GPU memory apart.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections import deque
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from ccl_session.collectives.communicator import Communicator
from ccl_session.collectives.handle import Handle

#: These lead to everything else in the process.
_NOT_OWNED = (type, ModuleType, FunctionType, threading.Thread, Handle, Communicator)
_SAMPLE = 200
_MOST_OBJECTS = 20_000


def memory_of(root: object) -> tuple[int, int]:
    """Return the bytes on the host and on the GPU. Memory that is shared counts once.

    A large container is judged by a sample. This makes no CUDA call, and another thread may change
    the object meanwhile.
    """
    totals = [0.0, 0.0]
    seen_objects, seen_buffers = set[int](), set[tuple[bool, int]]()
    queue = deque([(root, 1.0)])
    while queue and len(seen_objects) < _MOST_OBJECTS:
        obj, weight = queue.popleft()
        if id(obj) in seen_objects or issubclass(type(obj), _NOT_OWNED):
            continue
        seen_objects.add(id(obj))
        with suppress(Exception):  # One odd object must not fail a job.
            is_on_gpu, address, nbytes = _buffer_of(obj) or (False, id(obj), sys.getsizeof(obj))
            if (is_on_gpu, address) not in seen_buffers:
                seen_buffers.add((is_on_gpu, address))
                totals[is_on_gpu] += weight * nbytes
            sample, count = _children_of(obj)
            queue.extend((child, weight * count / len(sample)) for child in sample)
    return round(totals[0]), round(totals[1])


def _library_of(obj: object) -> str:
    """Return the package of the object's class, or "torch" for any subclass of a tensor."""
    if isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    package = type(obj).__module__.partition(".")[0]
    return package if package != "torch" else ""


def _buffer_of(obj: Any) -> tuple[bool, int, int] | None:
    """Return whether an array's memory is on the GPU, its address and its size."""
    if isinstance(obj, np.ndarray):
        while isinstance(obj.base, np.ndarray):
            obj = obj.base
        return False, obj.__array_interface__["data"][0], obj.nbytes
    match _library_of(obj):
        case "cupy" if type(obj).__name__ == "ndarray":
            return True, obj.data.mem.ptr, obj.data.mem.size
        case "torch":
            storage = getattr(obj, "_local_tensor", obj).untyped_storage()
            return obj.is_cuda, storage.data_ptr(), storage.nbytes()
        case "pandas" | "pyarrow":
            return False, id(obj), sizeof(obj)
    return None


def _children_of(obj: Any) -> tuple[list[Any], int]:
    """Return a sample of the objects that this one refers to, and the number of all of them."""
    if isinstance(obj, np.ndarray):
        count = obj.size if obj.dtype == object else 0
        return list(islice(obj.flat, min(count, _SAMPLE))), count
    if _library_of(obj) in ("cupy", "torch", "pandas", "pyarrow"):
        gradient = obj.grad if _library_of(obj) == "torch" and obj.is_leaf else None
        return ([], 0) if gradient is None else ([gradient], 1)
    children = obj if type(obj) in (list, tuple) else gc.get_referents(obj)
    # An odd step takes both the keys and the values of a dict.
    return list(children[:: len(children) // _SAMPLE | 1]), len(children)
