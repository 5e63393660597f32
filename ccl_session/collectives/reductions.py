"""The plans of the collectives that reduce: allreduce, reduce, reduce_scatter and the scans."""

from __future__ import annotations

from typing import Any

from ccl_session.collectives import combiners
from ccl_session.collectives.communicator_core import ArraySpec, CommunicatorCore, rows_of
from ccl_session.collectives.dispatch import Plan
from ccl_session.collectives.ops import IDENTITIES, ON_PAIRS, CustomOp, OpLike, parse_op
from ccl_session.collectives.pairwise import PairwiseReduction
from ccl_session.collectives.reduction_strategies import ReductionStrategy


def plan_allreduce(
    core: CommunicatorCore, x: ArraySpec, out: ArraySpec | None, op: OpLike, emulate: bool, _: None
) -> Plan:
    op_name, reduction = _choose(core, op, x, emulate)
    x.require_fit(out)
    signature = core.signature("allreduce", dtype=x.dtype, shape=x.shape, op=op_name)
    schedule = reduction.allreduce(core.group, x.nbytes)
    return Plan(signature, schedule, x.nbytes, x.shape, works_in_place=True)


def plan_reduce(
    core: CommunicatorCore,
    x: ArraySpec,
    out: ArraySpec | None,
    op: OpLike,
    emulate: bool,
    root: int,
) -> Plan:
    op_name, reduction = _choose(core, op, x, emulate)
    x.require_fit(out)
    signature = core.signature("reduce", dtype=x.dtype, shape=x.shape, op=op_name, root=root)
    schedule = reduction.reduce(core.group, x.nbytes, root)
    shape = x.shape if root == core.rank else None
    return Plan(signature, schedule, x.nbytes, shape, works_in_place=True)


def plan_reduce_scatter(
    core: CommunicatorCore,
    x: ArraySpec,
    out: ArraySpec | None,
    op: OpLike,
    emulate: bool,
    counts: tuple[int, ...] | None,
) -> Plan:
    op_name, reduction = _choose(core, op, x, emulate)
    if op_name in ON_PAIRS and x.dtype.fields is None and len(x.shape) == 1:
        raise ValueError(f"x is a single pair for {op_name}, but this call splits it along axis 0")
    terms = {"dtype": x.dtype, "shape": x.shape, "op": op_name}
    if counts is None:
        rows = core.even_counts(x.shape)
        signature = core.signature("reduce_scatter", **terms)
    else:
        rows = core.parse_counts(counts, rows_of(x.shape))
        signature = core.signature("reduce_scatterv", **terms, counts=rows)
    result = x.with_rows(rows[core.rank])
    result.require_fit(out)
    schedule = reduction.reduce_scatter(core.group, x.sizes(rows))
    return Plan(signature, schedule, x.nbytes, result.shape)


def exscan(core: CommunicatorCore, blocking: bool, x: Any, op: OpLike, out: Any, dtype: Any) -> Any:
    out = out if _has_exscan_result(core, op) else None
    return core.call(plan_scan, blocking, x, out, dtype, op, True)


def plan_scan(
    core: CommunicatorCore,
    x: ArraySpec,
    out: ArraySpec | None,
    op: OpLike,
    exclusive: bool,
    _: None,
) -> Plan:
    operation, reduction = parse_op(op), _pairwise(core, op, x)
    if reduction is None:
        xp = core.context.fabric.xp
        reduction = PairwiseReduction(xp, combiners.elementwise(xp, operation, x.dtype))
    x.require_fit(out)
    name = "exscan" if exclusive else "scan"
    signature = core.signature(name, dtype=x.dtype, shape=x.shape, op=operation.name)
    shape = None if exclusive and not _has_exscan_result(core, op) else x.shape
    return Plan(signature, reduction.scan(core.group, x.nbytes, exclusive), x.nbytes, shape)


def _has_exscan_result(core: CommunicatorCore, op: OpLike) -> bool:
    return core.rank > 0 or parse_op(op).name in IDENTITIES


def _choose(
    core: CommunicatorCore, op: OpLike, x: ArraySpec, emulate: bool
) -> tuple[str, ReductionStrategy | PairwiseReduction]:
    operation, pairwise = parse_op(op), _pairwise(core, op, x)
    return operation.name, pairwise or core.reduction(operation, x.dtype, core.size, bool(emulate))


def _pairwise(core: CommunicatorCore, op: OpLike, x: ArraySpec) -> PairwiseReduction | None:
    """Return the strategy of an operation that is not elementwise, and None for any other."""
    xp = core.context.fabric.xp
    if isinstance(op, CustomOp):
        return PairwiseReduction(xp, combiners.custom(core.buffers, op, x))
    name = parse_op(op).name
    return PairwiseReduction(xp, combiners.on_pairs(xp, name, x)) if name in ON_PAIRS else None
