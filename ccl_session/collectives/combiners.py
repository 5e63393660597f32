"""The operations of ``pairwise.py``: elementwise ones, those on pairs, and the user's own."""

from __future__ import annotations

from types import ModuleType

import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.collectives.buffers import ArrayFormat, Buffers, RecvBuffer
from ccl_session.collectives.communicator_core import ArraySpec
from ccl_session.collectives.dtypes import BYTE, LONG_DOUBLES, DType, family
from ccl_session.collectives.ops import IDENTITIES, CustomOp, ParsedOp
from ccl_session.collectives.pairwise import Combiner
from ccl_session.collectives.reduction_strategies import require_defined
from ccl_session.collectives.wire_formats import elementwise_wire_format
from ccl_session.errors import UnsupportedOpError

_UFUNCS = {
    "sum": "add",
    "prod": "multiply",
    "min": "fmin",
    "max": "fmax",
    "band": "bitwise_and",
    "bor": "bitwise_or",
    "bxor": "bitwise_xor",
}


def elementwise(xp: ModuleType, op: ParsedOp, dtype: DType) -> Combiner:
    """Return the combiner of a scan."""
    require_defined(op, dtype)
    if op.name in ("avg", "premul_sum"):
        raise UnsupportedOpError(f"a scan has no {op.name}; scan the sum, and scale it yourself")
    _require_precision(xp, op.name, dtype)
    wire_format = elementwise_wire_format(xp, op.name, dtype)
    ufunc, on_wire = getattr(xp, _UFUNCS[wire_format.op]), wire_format.dtype

    def combine(left: Array, right: Array) -> Array:
        with np.errstate(all="ignore"):  # The other reductions do not warn either.
            return ufunc(left.view(on_wire), right.view(on_wire)).view(BYTE)

    identity = IDENTITIES.get(op.name)
    element = None if identity is None else np.array(identity).astype(dtype).tobytes()
    return Combiner(combine, wire_format=wire_format, identity=element)


def on_pairs(xp: ModuleType, op: str, x: ArraySpec) -> Combiner:
    """Return ``minloc`` or ``maxloc``. It works on bytes, because CuPy has no structured arrays."""
    fields, width = _pair_layout(op, x)
    for dtype, _ in fields:
        if family(dtype) not in ("bool", "integer", "float") or dtype.type.__module__ != "numpy":
            raise UnsupportedOpError(
                f"{op} of {dtype.name} is refused: a pair must hold real numbers of NumPy's types"
            )
        _require_precision(xp, op, dtype)

    def columns(pairs: Array) -> list[Array]:
        return [pairs[:, at : at + t.itemsize].copy().view(t) for t, at in fields]

    def combine(left: Array, right: Array) -> Array:
        left, right = left.reshape(-1, width), right.reshape(-1, width)
        (a, a_index), (b, b_index) = columns(left), columns(right)
        a_is_nan, b_is_nan = a != a, b != b
        is_better = (b < a if op == "minloc" else b > a) | (a_is_nan & (b == b))
        is_tied = (a == b) | (a_is_nan & b_is_nan)
        return xp.where(is_better | (is_tied & (b_index < a_index)), right, left).reshape(-1)

    return Combiner(combine)


def custom(buffers: Buffers, op: CustomOp, x: ArraySpec) -> Combiner:
    array_format = op.array_format or ArrayFormat(x.dtype, x.dtype, buffers.device is not None)
    declared = x.dtype if array_format.storage_dtype.kind == "u" else None

    def combine(left: Array, right: Array) -> Array:
        # The function may modify its operands, and may return memory that it later reuses.
        a, b = (buffers.deliver(RecvBuffer(d.copy(), x.shape, array_format)) for d in (left, right))
        result = buffers.send_buffer(op.fn(a, b), declared, f"the result of {op.name}")
        if (found := ArraySpec.of(result)) != x:
            raise TypeError(
                f"{op.name} returned {found.dtype}{list(found.shape)}, "
                f"but its operands are {x.dtype}{list(x.shape)}"
            )
        data = result.data.copy()
        if result.foreign_array is not None:
            result.foreign_array.release()
        return data

    return Combiner(combine, op.commutative)


def _pair_layout(op: str, x: ArraySpec) -> tuple[list[tuple[DType, int]], int]:
    """Return the type and offset of the value and of the index, and the size of a pair."""
    dtype = x.dtype
    if dtype.fields is None and x.shape[-1:] == (2,):
        return [(dtype, 0), (dtype, dtype.itemsize)], 2 * dtype.itemsize
    if dtype.fields is not None and dtype.names is not None and len(dtype.names) == 2:
        return [dtype.fields[name][:2] for name in dtype.names], dtype.itemsize
    raise ValueError(
        f"{op} needs pairs of a value and an index: a tuple of two scalars, an array whose last "
        f"axis has length 2, or a structured array of two fields. x is {dtype}{list(x.shape)}"
    )


def _require_precision(xp: ModuleType, op: str, dtype: DType) -> None:
    if xp is not np and dtype in LONG_DOUBLES:
        raise UnsupportedOpError(
            f"{op} of {dtype.name} is refused: a GPU has no arithmetic of that precision"
        )
