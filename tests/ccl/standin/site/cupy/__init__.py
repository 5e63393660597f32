"""As much of CuPy as the backend uses, over NumPy, and as strict about host arrays as CuPy is.

Work on arrays first waits for the queued kernels, which gives it the order of a stream.
"""

from types import SimpleNamespace

import numpy as np

from cupy import cuda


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


class ndarray:
    __array_ufunc__ = None

    def __init__(self, host):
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
        cuda.in_use.append(self._host)
        return SimpleNamespace(ptr=self._host.ctypes.data if self.size else 0, device_id=0)

    def get(self):
        cuda.synchronize()
        return self._host.copy()

    def __getitem__(self, key):
        return _on_device(np.ndarray.__getitem__, waits=not isinstance(key, slice))(self, key)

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
    return ndarray(np.array(data, dtype, order=order))


def asnumpy(data):
    return data.get() if isinstance(data, ndarray) else np.asarray(data)


def empty(shape, dtype=float):
    host = np.empty(shape, dtype)
    host.reshape(-1).view(np.uint8)[:] = 0xA5  # so that reading it unwritten shows
    return ndarray(host)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=cuda.synchronize)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    value = getattr(np, name)
    return _on_device(value) if callable(value) and not isinstance(value, type) else value
