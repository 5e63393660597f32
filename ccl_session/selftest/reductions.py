"""The suite's reductions. It derives expected values and refusals independently of the library."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ccl_session import ReduceOp, UnsupportedOpError
from ccl_session.collectives.dtypes import FP8, LONG_DOUBLES, DType, family, float_limits
from ccl_session.selftest.checker import Checker, rank_slice, widen

_BITWISE: dict[str, Any] = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}
_LOGICAL: dict[str, Any] = {"land": operator.and_, "lor": operator.or_, "lxor": operator.xor}
OPERATIONS = ("sum", "prod", "min", "max", "avg", *_BITWISE, *_LOGICAL, "premul_sum")
_EXACT: dict[str, Any] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": np.minimum,
    "max": np.maximum,
}
_DEFINED = {
    "bool": {"sum", "prod", "min", "max", *_BITWISE, *_LOGICAL},
    "integer": set(OPERATIONS),
    "float": set(OPERATIONS) - {*_BITWISE, *_LOGICAL},
    "complex": {"sum", "prod", "avg", "premul_sum"},
}
#: All ranks' inputs, and a function that gives the result and the tolerance for the first of them.
_Case = tuple[Any, Callable[[Any], tuple[Any, Any]]]


def check_reductions(checker: Checker, name: str, dtype: DType) -> None:
    comm, counts, kind = checker.comm, checker.counts, family(dtype)
    rank, size = comm.rank, comm.size
    factors = np.arange(size) % 2 + 1
    op: Any = ReduceOp.premul_sum(int(factors[rank])) if name == "premul_sum" else name
    keywords = checker.keywords(dtype)
    case = f"{name} of {dtype.name}"

    possible = name in _DEFINED[kind] and not (checker.on_gpu and dtype in LONG_DOUBLES)
    needs_emulation = checker.on_gpu and (name in _BITWISE or (name, kind) == ("prod", "complex"))
    if needs_emulation or not possible:
        check_refusal(checker, case, op, dtype, keywords | {"emulate": not possible}, not possible)
        if not possible:
            return
        keywords["emulate"] = True

    shape = size, 2 * size + sum(counts), checker.width
    make = _exact_case if kind in ("bool", "integer") else _float_case
    inputs, reduction_of = make(checker.random(case), name, dtype, shape, factors)
    total, tolerance = reduction_of(inputs)
    x = checker.wrap(inputs[rank])

    def compare(call: str, result: Any, rows: Any, shared: bool = False) -> None:
        expected, allowed = (
            None if a is None or rows is None else a[rows] for a in (total, tolerance)
        )
        checker.compare(f"{call} {case}", result, x, expected, allowed, shared)

    rows = np.arange(shape[1])
    compare("allreduce", comm.allreduce(x, op, **keywords), rows, shared=True)
    for root in checker.roots():
        result = comm.reduce(x, op, root, **keywords)
        compare(f"reduce to {root}", result, rows if rank == root else None)
    result = comm.reduce_scatter(x[: 2 * size], op, **keywords)
    compare("reduce_scatter", result, rank_slice(rows, [2] * size, rank))
    result = comm.reduce_scatterv(x[2 * size :], counts, op, **keywords)
    compare("reduce_scatterv", result, rank_slice(rows[2 * size :], counts, rank))
    if name in ("avg", "premul_sum"):
        _expect_refusal(checker, case, [comm.scan, comm.exscan], x, op, keywords)
    else:
        for scan in checker.scans():
            terms = inputs[: rank + (scan == "scan")]
            expected = reduction_of(terms) if len(terms) else _identity(name, inputs[0])
            result = getattr(comm, scan)(x, op, **checker.keywords(dtype))
            checker.compare(f"{scan} {case}", result, x, *expected)
    checker.compare(f"the input after {case}", x, x, inputs[rank])
    comm.allreduce(x, op, out=x, **keywords)
    compare("allreduce in place", x, rows, shared=True)


def _identity(name: str, like: Any) -> tuple[Any, int | None]:
    if name in ("min", "max"):
        return None, None
    neutral = np.full(like.shape, name in ("prod", "land"), np.uint8).astype(like.dtype)
    # A long double has padding, so it is compared by value.
    return ~neutral if name == "band" else neutral, 0 if like.dtype in LONG_DOUBLES else None


def check_refusal(
    checker: Checker, case: str, op: Any, dtype: DType, keywords: Any, scans_too: bool = True
) -> None:
    comm = checker.comm
    calls: list[Any] = [comm.allreduce, comm.reduce, comm.reduce_scatter]
    calls += [comm.scan, comm.exscan] if scans_too else []
    _expect_refusal(
        checker, case, calls, checker.wrap(np.ones((comm.size, 2), dtype)), op, keywords
    )


def _expect_refusal(
    checker: Checker, case: str, calls: list[Any], x: Any, op: Any, keywords: Any
) -> None:
    for call in calls:
        try:
            call(x, op, **keywords)
        except UnsupportedOpError:
            checker.refused += 1
        else:
            checker.fail(f"{call.__name__} {case}", "it ran, but should be refused")


def _exact_case(
    random: np.random.Generator, name: str, dtype: DType, shape: tuple[int, ...], factors: Any
) -> _Case:
    """Make integer inputs over their whole range, so that sums wrap and a naive mean overflows."""
    inputs: Any
    if dtype.kind == "b":
        inputs = random.random(shape) < random.random(shape[1:]) ** 2
        inputs[:, 0, 0] = True
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        inputs = random.integers(low, high, shape, dtype.type, endpoint=True)
        inputs[:, 0, 0], inputs[:, 1, 0] = high, low
        if name in _LOGICAL:
            inputs[random.random(shape) < random.random(shape[1:])] = 0
    return inputs, functools.partial(_exact_result, name, factors)


def _exact_result(name: str, factors: Any, inputs: Any) -> tuple[Any, None]:
    dtype = inputs.dtype
    # 64 bits wrap as fewer do. Only a mean needs the whole sum, so it gets Python's integers.
    wide = object if name == "avg" else np.uint64 if dtype.kind == "u" else np.int64
    terms = (inputs != 0 if name in _LOGICAL else inputs).astype(wide)
    if name == "premul_sum":
        terms = terms * factors.astype(wide)[:, None, None]
    total = functools.reduce((_EXACT | _BITWISE | _LOGICAL).get(name, operator.add), terms)
    if name == "avg":
        total = np.where(total < 0, -(-total // len(terms)), total // len(terms))
    return total.astype(dtype), None


def _float_case(
    random: np.random.Generator, name: str, dtype: DType, shape: tuple[int, ...], factors: Any
) -> _Case:
    limits = float_limits(dtype)
    is_fp8, is_order = dtype.name in FP8, name in ("min", "max")
    values: Any = random.normal(size=shape) * 4
    if dtype.kind == "c":
        values = values + 1j * random.normal(size=shape)
    if name == "prod" or (is_fp8 and not is_order):
        # At most three terms matter at each position, so any order and number of ranks is exact.
        choices = [-2, -1, 0.5, 2] if name == "prod" else [-1, 1]
        values = random.choice(choices, shape) * (1 + 1j if dtype.kind == "c" else 1)
        values[random.random(shape).argsort(axis=0) >= 3] = name == "prod"
    inputs = values.astype(dtype)
    if is_order:
        inputs[random.random(shape) < 0.2] = np.nan
        if np.isinf(np.float32(np.inf).astype(dtype)):
            inputs[0, 0, 0] = np.inf if name == "max" else -np.inf
    elif name == "avg" or (is_fp8 and name != "premul_sum"):
        # A mean that must not overflow on the way, or a result that must saturate.
        inputs[:, 0, 0] = limits.max if is_fp8 else limits.max / 4 * 3
    return inputs, functools.partial(_float_result, name, factors)


def _float_result(name: str, factors: Any, inputs: Any) -> tuple[Any, Any]:
    size, dtype, limits = len(inputs), inputs.dtype, float_limits(inputs.dtype)
    is_fp8, is_order = dtype.name in FP8, name in ("min", "max")
    terms = widen(inputs)
    if name == "premul_sum":
        terms = terms * factors[:, None, None]
    elif name == "avg":
        terms = terms / size
    ufunc = {"prod": np.multiply, "min": np.fmin, "max": np.fmax}.get(name, np.add)
    total = ufunc.reduce(terms)
    if is_fp8 and not is_order:
        total = np.clip(total, -float(limits.max), float(limits.max))
    rounds = not (is_fp8 or is_order or name == "prod")
    tolerance = abs(terms).sum(axis=0) * ((size + 1) / 2 * float(limits.eps)) if rounds else 0
    narrow = total.astype(np.float32) if dtype.itemsize <= 2 else total
    return narrow.astype(dtype), np.broadcast_to(tolerance, total.shape)
