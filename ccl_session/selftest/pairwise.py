"""The suite's operations that are not elementwise: minloc, maxloc and custom ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ccl_session import ReduceOp
from ccl_session.collectives.dtypes import LONG_DOUBLES, DType, family
from ccl_session.selftest.checker import Checker, rank_slice
from ccl_session.selftest.reductions import check_refusal

ON_PAIRS = ("minloc", "maxloc")


def check_pairs(checker: Checker, name: str, dtype: DType) -> None:
    shape = checker.comm.size, sum(checker.counts), checker.width
    case, keywords = f"{name} of {dtype.name}", checker.keywords(dtype)
    is_real = family(dtype) != "complex" and dtype.type.__module__ == "numpy"
    if not is_real or (checker.on_gpu and dtype in LONG_DOUBLES):
        check_refusal(checker, case, name, dtype, keywords)
        return
    # With so few values there are many ties.
    random = checker.random(case)
    inputs = random.integers(0, 2 if dtype.kind == "b" else 4, (*shape, 2)).astype(dtype)
    if dtype.kind == "f":
        inputs[random.random(shape) < 0.3, 0] = np.nan
    sign = 1 if name == "minloc" else -1

    def best(terms: Any) -> Any:
        values, indices = np.moveaxis(terms.astype(float), -1, 0)
        first = np.lexsort((indices, sign * values), axis=0)[:1]  # NaN sorts last.
        return np.take_along_axis(terms, first[..., None], axis=0)[0]

    _check_calls(checker, case, name, inputs, best, tolerance=0 if dtype.kind == "f" else None)


def check_custom(checker: Checker) -> None:
    """Check one type only, because the library does no arithmetic of its own here."""
    dtype, shape = np.dtype(np.int32), (checker.comm.size, sum(checker.counts), checker.width)
    inputs = checker.random("custom", dtype.name).integers(0, 100, shape).astype(dtype)

    def fold(terms: Any) -> Any:
        weights = [3**power for power in reversed(range(len(terms)))]
        total = np.tensordot(np.array(weights, object), terms.astype(object), 1)
        return (total % 2**64).astype(np.uint64).astype(dtype)

    # This function is neither commutative nor associative, so only one order gives its result.
    in_order = ReduceOp.custom(lambda a, b: a + a + a + b)
    _check_calls(checker, f"custom in order of {dtype.name}", in_order, inputs, fold)
    in_any_order = ReduceOp.custom(lambda a, b: a + b, commutative=True)
    case = f"custom commutative of {dtype.name}"
    _check_calls(checker, case, in_any_order, inputs, lambda terms: terms.sum(0, dtype))


def _check_calls(
    checker: Checker,
    case: str,
    op: Any,
    inputs: Any,
    reduction_of: Callable[[Any], Any],
    tolerance: int | None = None,
) -> None:
    comm, counts, rank = checker.comm, checker.counts, checker.comm.rank
    x, total = checker.wrap(inputs[rank]), reduction_of(inputs)

    def compare(call: str, result: Any, expected: Any, shared: bool = False) -> None:
        checker.compare(f"{call} {case}", result, x, expected, tolerance, shared)

    compare("allreduce", comm.allreduce(x, op), total, shared=True)
    for root in checker.roots():
        compare(f"reduce to {root}", comm.reduce(x, op, root), total if rank == root else None)
    compare("reduce_scatterv", comm.reduce_scatterv(x, counts, op), rank_slice(total, counts, rank))
    for scan in checker.scans():
        terms = inputs[: rank + (scan == "scan")]
        compare(scan, getattr(comm, scan)(x, op), reduction_of(terms) if len(terms) else None)
    compare("the input after", x, inputs[rank])
    comm.allreduce(x, op, out=x)
    compare("allreduce in place", x, total, shared=True)
