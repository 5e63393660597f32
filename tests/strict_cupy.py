"""A stand-in for CuPy that keeps its arrays in host memory, and refuses what CuPy refuses.

It offers only what has been checked against the source of CuPy 14.1. Before you add a function or
an argument, read CuPy's version, and see what it does with empty arrays and with each dtype.

Where a GPU promises less than NumPy, so does this: ``empty`` holds garbage, and scattered writes
land in any order. Where CuPy silently gives another answer than NumPy, this raises: for an index
that is out of range, a floor division of floats, and ``minimum.at`` or ``maximum.at`` of float64.
"""

import operator
import sys
import threading
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np

from ccl_session.session.rows import to_device
from tests.threads import ThreadComms

cupy = ModuleType("cupy")

_SCALARS = bool, int, float, np.bool_, np.number
_WORDS = {"int32", "int64", "uint32", "uint64"}
#: The dtypes for which a ufunc's ``at`` has an atomic operation.
_AT_DTYPES = {
    "add": _WORDS | {"float32", "float64"},
    "subtract": {"int32", "uint32"},
    **dict.fromkeys(["minimum", "maximum"], _WORDS | {"float32"}),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], _WORDS),
}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY = {"neg": np.negative, "abs": np.absolute, "invert": np.invert}
#: ``frexp`` is left out because on ROCm it rounds float64 to float32.
_OTHER_UFUNCS = (
    "abs bitwise_count exp exp2 expm1 floor isfinite isinf isnan ldexp log log1p log2 logaddexp2 "
    "maximum minimum rint signbit sqrt square"
)
_thread = threading.local()


def _device(x):
    """Returns the NumPy array behind an argument that must be on the device."""
    if not isinstance(x, ndarray):
        raise TypeError(f"CuPy needs one of its own arrays here, not {type(x)}")
    return x._memory


def _operand(x):
    return x if isinstance(x, _SCALARS) else _device(x)


def _any(x):
    """For the few arguments that CuPy copies to the device if need be."""
    return x._memory if isinstance(x, ndarray) else x


def _wrap(result):
    return tuple(map(ndarray, result)) if isinstance(result, tuple) else ndarray(result)


def _key(key):
    """With an ellipsis, integer indices give a view of no dimensions, as in CuPy."""
    parts = [_any(part) for part in (key if isinstance(key, tuple) else [key])]
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _scatter(write, table, key, values):
    """Calls ``write(table, key, values)``, with an array of indices in another order each time."""
    first, *rest = key = _key(key)
    if isinstance(first, np.ndarray) and first.ndim == 1 and first.dtype != bool and len(rest) == 1:
        if not hasattr(_thread, "random"):
            _thread.random = np.random.default_rng(list(threading.current_thread().name.encode()))
        order = _thread.random.permutation(len(first))
        key, values = first[order], np.broadcast_to(values, first.shape + table.shape[1:])[order]
    write(table, key, values)


class ufunc:
    def __init__(self, function):
        self._function, self._name = function, function.__name__

    def __call__(self, *operands, out=None, dtype=None):
        if len(operands) != self._function.nin:
            raise TypeError(f"{self._name} takes {self._function.nin} operands")
        operands = list(map(_operand, operands))
        if self._name == "floor_divide" and np.result_type(*operands).kind == "f":
            raise TypeError("CuPy's floor division of floats rounds the quotient first")
        with np.errstate(all="ignore"):  # A GPU gives no warnings.
            if out is None:
                return _wrap(self._function(*operands, dtype=dtype))
            self._function(*operands, out=_device(out), dtype=dtype)
        return out

    def at(self, table, indices, values):
        table = _device(table)
        if table.dtype.name not in _AT_DTYPES.get(self._name, ()):
            raise TypeError(f"CuPy has no exact {self._name}.at for {table.dtype}")
        _scatter(self._function.at, table, indices, np.array(_any(values), table.dtype))


class ndarray:
    """Like CuPy's array, this has no ``__index__`` and no buffer, and can't be hashed."""

    __module__ = "cupy"  # By which the collectives know a device array.
    __slots__ = ("_memory",)
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, memory):
        self._memory = np.asarray(memory)
        if self._memory.dtype.kind not in "biuf":
            raise ValueError(f"Unsupported dtype {self._memory.dtype}")

    def __repr__(self):
        return f"cupy.{self._memory!r}"

    def __format__(self, spec):
        return format(self._memory, spec)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __reduce__(self):
        raise TypeError("a device array was pickled, so its receiver would need a GPU")

    def __array_ufunc__(self, function, method, *operands, **options):
        if "out" in options:
            (options["out"],) = options["out"]
        if function in _COMPARISONS.values():  # NumPy has made an array of a scalar on the left.
            operands = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands]
        return getattr(getattr(cupy, function.__name__), method)(*operands, **options)

    def __array_function__(self, function, types, args, options):
        if np.ndarray in types:
            return NotImplemented
        return getattr(cupy, function.__name__)(*args, **options)

    def __len__(self):
        return len(self._memory)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(self._memory)

    def __int__(self):
        return int(self._memory)

    def __float__(self):
        return float(self._memory)

    def __getitem__(self, key):
        return ndarray(self._memory[_key(key)])

    def __setitem__(self, key, values):
        if any(isinstance(part, np.ndarray | list) for part in _key(key)):
            _scatter(operator.setitem, self._memory, key, np.array(_any(values), self.dtype))
            return
        target, values = self._memory[_key(key)], _operand(values)
        if np.shares_memory(target, values) and _address(target) != _address(values):
            raise ValueError("CuPy may copy between overlapping slices in any order")
        target[...] = values

    @property
    def T(self):
        return ndarray(self._memory.T)

    @property
    def data(self):
        return SimpleNamespace(ptr=_address(self._memory) if self.size else 0, device_id=0)

    def get(self):
        return self._memory.copy()

    def tolist(self):
        return self._memory.tolist()

    def item(self):
        return self._memory.item()

    def __matmul__(self, other):
        return matmul(self, other)

    def __rmatmul__(self, other):
        return matmul(other, self)

    def diagonal(self):
        return ndarray(self._memory.diagonal())

    def swapaxes(self, axis1, axis2):
        return ndarray(self._memory.swapaxes(axis1, axis2))

    def astype(self, dtype, order="K", *, copy=True):
        with np.errstate(invalid="raise"):  # A GPU saturates where a CPU gives the least integer.
            return ndarray(self._memory.astype(dtype, order, copy=copy))

    def copy(self, order="C"):
        return ndarray(self._memory.copy(order))

    def view(self, dtype):
        return ndarray(self._memory.view(dtype))

    def reshape(self, *shape):
        return ndarray(self._memory.reshape(*shape))

    def ravel(self):
        return ndarray(self._memory.ravel())

    def fill(self, value):
        self._memory.fill(_operand(value))

    def take(self, indices, axis=None):
        return ndarray(self._memory.take(_any(indices), axis))

    def sort(self):
        if not self.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported")
        self._memory.sort()

    def argsort(self, axis=-1, kind=None):
        if kind not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        return ndarray(self._memory.argsort(axis, kind="stable"))

    def sum(self, axis=None, dtype=None, *, keepdims=False):
        return ndarray(self._memory.sum(axis, dtype, keepdims=keepdims))


def _address(memory):
    return memory.__array_interface__["data"][0]


def _add_members():
    def operators(function):
        return {
            "": lambda self, other: function(self, other),
            "r": lambda self, other: function(other, self),
            "i": lambda self, other: function(self, other, out=self),
        }

    def reduction(name):
        def method(self, axis=None, *, keepdims=False):
            return ndarray(getattr(self._memory, name)(axis, keepdims=keepdims))

        return method

    for name, function in _ARITHMETIC.items():
        for prefix, method in operators(ufunc(function)).items():
            setattr(ndarray, f"__{prefix}{name}__", method)
    for name, function in _COMPARISONS.items():
        setattr(ndarray, f"__{name}__", operators(ufunc(function))[""])
    for name, function in _UNARY.items():
        setattr(ndarray, f"__{name}__", lambda self, call=ufunc(function): call(self))  # noqa: B008
    for name in "all", "any", "argmax", "argmin", "max", "mean", "min":
        setattr(ndarray, name, reduction(name))
    for name in "dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides":
        setattr(ndarray, name, property(operator.attrgetter(f"_memory.{name}")))
    names = [each.__name__ for each in (_ARITHMETIC | _COMPARISONS | _UNARY).values()]
    for name in names + _OTHER_UFUNCS.split():
        setattr(cupy, name, ufunc(getattr(np, name)))
    cupy.ndarray, cupy.inf = ndarray, np.inf


_add_members()


def _offered(function):
    setattr(cupy, function.__name__, function)
    return function


@_offered
def asarray(a, dtype=None, order="K"):
    if isinstance(a, ndarray):
        return a.astype(dtype or a.dtype, order, copy=False)
    return ndarray(np.array(a, dtype, order=order))


@_offered
def array(obj, dtype=None, *, order="K"):
    return ndarray(np.array(_any(obj), dtype, order=order))


@_offered
def ascontiguousarray(a, dtype=None):
    return ndarray(np.ascontiguousarray(_device(a), dtype))


@_offered
def empty(shape, dtype=float):
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view("uint8").fill(1 if memory.dtype == bool else 0x7B)
    return ndarray(memory)


@_offered
def empty_like(a):
    return empty(_device(a).shape, a.dtype)


@_offered
def zeros(shape, dtype=float):
    return ndarray(np.zeros(shape, dtype))


@_offered
def zeros_like(a):
    return zeros(_device(a).shape, a.dtype)


@_offered
def ones(shape, dtype=float):
    return ndarray(np.ones(shape, dtype))


@_offered
def ones_like(a):
    return ones(_device(a).shape, a.dtype)


@_offered
def eye(N, *, dtype=float):
    return ndarray(np.eye(operator.index(N), dtype=dtype))


@_offered
def full(shape, fill_value, dtype=None):
    return ndarray(np.full(shape, _operand(fill_value), dtype))


@_offered
def arange(*bounds, dtype="int64"):
    return ndarray(np.arange(*map(operator.index, bounds), dtype=dtype))


@_offered
def concatenate(tup, axis=0):
    return ndarray(np.concatenate(list(map(_device, tup)), axis))


@_offered
def stack(tup, axis=0):
    return ndarray(np.stack(list(map(_device, tup)), axis))


@_offered
def repeat(a, repeats, axis=None):
    return ndarray(np.repeat(_device(a), operator.index(repeats), axis))


@_offered
def matmul(a, b, out=None):
    with np.errstate(all="ignore"):
        product = np.matmul(_device(a), _device(b), out=None if out is None else _device(out))
    return ndarray(product) if out is None else out


def _qr(a, mode="reduced"):
    factors = np.linalg.qr(_device(a), mode)
    return _wrap(factors if mode == "r" else tuple(factors))


cupy.linalg = SimpleNamespace(qr=_qr)


@_offered
def where(condition, x, y):
    return ndarray(np.where(_device(condition), _operand(x), _operand(y)))


@_offered
def clip(a, a_min, a_max):
    # Unlike NumPy's, it takes no bound that the dtype can't hold.
    return cupy.minimum(cupy.maximum(ndarray(_device(a)), a_min), a_max)


@_offered
def flatnonzero(a):
    return ndarray(np.flatnonzero(_device(a)))


@_offered
def count_nonzero(a):
    return ndarray(np.count_nonzero(_device(a)))


@_offered
def cumsum(a, *, dtype=None):
    return ndarray(np.cumsum(_device(a), dtype=dtype))


@_offered
def sort(a, axis=-1):
    return ndarray(np.sort(_device(a), axis))


@_offered
def partition(a, kth):
    return ndarray(np.partition(_device(a), operator.index(kth)))


@_offered
def argsort(a, axis=-1, kind=None):
    return ndarray(_device(a)).argsort(axis, kind)


@_offered
def lexsort(keys):
    return ndarray(np.lexsort(_device(keys)))


@_offered
def searchsorted(a, v, side="left"):
    a, v = _device(a), np.asarray(v) if isinstance(v, int | float) else _device(v)
    if {a.dtype.kind, v.dtype.kind} == {"i", "u"}:
        raise TypeError("CuPy compares signed with unsigned integers as C++ does")
    return ndarray(np.searchsorted(a, v, side))


@_offered
def unique(ar, *, return_index=False, return_inverse=False, return_counts=False):
    return _wrap(np.unique(_device(ar), return_index, return_inverse, return_counts))


def _use_stand_in(handle):
    handle.xp = cupy


class _Device(nullcontext):
    id = 0


@contextmanager
def installed(is_hip):
    """Inside it, ``import cupy`` gives the stand-in. With ``is_hip``, it runs the plain kernels."""
    runtime = SimpleNamespace(is_hip=is_hip)
    cupy.cuda = SimpleNamespace(runtime=runtime, Device=_Device, get_current_stream=nullcontext)
    real = sys.modules.get("cupy")
    sys.modules["cupy"] = cupy
    try:
        yield
    finally:
        del sys.modules["cupy"]
        if real:
            sys.modules["cupy"] = real


class _DeviceComms(ThreadComms):
    def keep_rows(self, key, parts):
        super().keep_rows(key, [to_device(cupy, part) for part in parts])


def device_session(prows, pcols):
    """Returns threaded ranks whose ``handle.xp`` is the stand-in, as are their Shards' arrays."""
    comms = _DeviceComms(prows, pcols)
    comms.run(_use_stand_in)
    return comms
