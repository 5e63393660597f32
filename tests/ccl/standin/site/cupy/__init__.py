"""As much of CuPy as the backend uses, over NumPy, and as strict about host arrays as CuPy is.

Work on arrays first waits for the kernels of the current stream, which gives it their order.
"""

import ctypes
import functools
import math
from types import SimpleNamespace

import numpy as np

from cupy import cuda

__version__ = "14.2.0"


def _require_supported(host):
    if host.dtype.char not in "?bBhHiIlLqQefdFD" and host.dtype.name != "bfloat16":
        raise TypeError(f"Unsupported dtype {host.dtype}")
    return host


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value._host if isinstance(value, ndarray) else value


def _wrap(value):
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function, waits=True):
    def call(*args, **kwargs):
        if waits:
            cuda.synchronize()
        with np.errstate(all="ignore"):
            return _wrap(function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()}))

    return call


_NOT_FROM_EMPTY = cuda.PooledMemory(0)


def _over(memory, pointer, shape, dtype):
    """An array that keeps ``memory`` alive, as do its views."""
    buffer = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(pointer)
    buffer.memory = memory
    return ndarray(np.ndarray(shape, dtype, buffer))


class ndarray:
    __array_ufunc__ = None

    def __init__(self, host, dtype=None, memptr=None):
        if memptr is not None:  # This is CuPy's own form, in which a shape comes first.
            host = _over(memptr.mem, memptr.ptr, host, dtype)._host
        self._host = _require_supported(host)

    def __getattr__(self, name):
        if name in ("dtype", "shape", "size", "ndim", "nbytes", "itemsize", "strides", "T"):
            return _wrap(getattr(self._host, name))
        raise AttributeError(name)

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def device(self):
        return cuda.Device()

    @property
    def data(self):
        root = self._host
        while isinstance(root, np.ndarray):
            root = root.base
        memory = getattr(root, "memory", None)
        if memory is None:
            cuda.in_use.append(self._host)
        pointer = self._host.ctypes.data if self.size else 0
        return SimpleNamespace(ptr=pointer, device_id=0, mem=memory or _NOT_FROM_EMPTY)

    def get(self):
        cuda.synchronize()
        return self._host.copy()

    def __getitem__(self, key):
        return _on_device(np.ndarray.__getitem__, waits=not isinstance(key, slice))(self, key)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        """The consumer's stream waits for the current one. An array stands for the capsule."""
        if stream != -1:
            event = cuda.runtime.eventCreateWithFlags(0)
            cuda.runtime.eventRecord(event, _stream())
            cuda.runtime.streamWaitEvent(stream, event)
        return self

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


_VIEWS = ["reshape", "ravel", "view", "__len__"]
_METHODS = ["astype", "copy", "tolist", "item", "fill", "sum", "min", "max", "all", "any"]
_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "lshift", "rshift"]
_SPECIAL = ["setitem", "abs", "neg", "bool", "int", "float", "eq", "ne", "lt", "le", "gt", "ge"]
_SPECIAL += [prefix + name for name in _BINARY for prefix in ("", "r", "i")]
for _name in [*_VIEWS, *_METHODS, *(f"__{name}__" for name in _SPECIAL)]:
    setattr(ndarray, _name, _on_device(getattr(np.ndarray, _name), waits=_name not in _VIEWS))


def asarray(data, dtype=None, order=None):
    if isinstance(data, ndarray):
        return _on_device(np.asarray)(data, dtype, order)
    if interface := getattr(data, "__cuda_array_interface__", None):
        if interface.get("stream") is not None:
            cuda.Stream(ptr=interface["stream"]).synchronize()
        pointer = interface["data"][0]
        memory = cuda.UnownedMemory(pointer, 0, data)
        return _over(memory, pointer, interface["shape"], interface["typestr"])
    return ndarray(np.array(data, dtype, order=order))


def from_dlpack(producer):
    array = producer.__dlpack__(stream=_stream())
    if not array.flags.c_contiguous:
        return ndarray(array._host)
    pointer = array.data.ptr
    return _over(cuda.UnownedMemory(pointer, 0, array), pointer, array.shape, array.dtype)


def asnumpy(data):
    return data.get() if isinstance(data, ndarray) else np.asarray(data)


def empty(shape, dtype=float):
    shape = shape if isinstance(shape, tuple) else (shape,)
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not nbytes:
        return ndarray(np.empty(shape, dtype))
    block = cuda.get_allocator()(nbytes)
    # So that reading it unwritten shows. Earlier kernels of this stream may still use the block.
    cuda.runtime.memcpyAsync(block.ptr, _litter(nbytes).ctypes.data, nbytes, 4, _stream())
    return _over(block.mem, block.ptr, shape, dtype)


@functools.cache
def _litter(nbytes):
    return np.full(nbytes, 0xA5, np.uint8)


def _stream():
    return cuda.get_current_stream().ptr


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=cuda.Device().synchronize)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    value = getattr(np, name)
    return _on_device(value) if callable(value) and not isinstance(value, type) else value
