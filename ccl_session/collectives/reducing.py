"""The plans of the collectives that combine the ranks' data."""

from __future__ import annotations

from ccl_session.collectives.caller import Caller, Layout, rows_of
from ccl_session.collectives.dispatch import Plan
from ccl_session.collectives.ops import OpLike, parse_op
from ccl_session.collectives.reductions import Reduction


def allreduce(
    caller: Caller, x: Layout, out: Layout | None, op: OpLike, emulate: bool, _: None
) -> Plan:
    op_name, reduction = _choose(caller, op, x, emulate)
    x.require_fit(out)
    signature = caller.signature("allreduce", dtype=x.dtype, shape=x.shape, op=op_name)
    schedule = reduction.allreduce(caller.group, x.nbytes)
    return Plan(signature, schedule, x.nbytes, x.shape, works_in_place=True)


def reduce(
    caller: Caller, x: Layout, out: Layout | None, op: OpLike, emulate: bool, root: int
) -> Plan:
    op_name, reduction = _choose(caller, op, x, emulate)
    x.require_fit(out)
    signature = caller.signature("reduce", dtype=x.dtype, shape=x.shape, op=op_name, root=root)
    schedule = reduction.reduce(caller.group, x.nbytes, root)
    shape = x.shape if root == caller.rank else None
    return Plan(signature, schedule, x.nbytes, shape, works_in_place=True)


def reduce_scatter(
    caller: Caller,
    x: Layout,
    out: Layout | None,
    op: OpLike,
    emulate: bool,
    counts: tuple[int, ...] | None,
) -> Plan:
    op_name, reduction = _choose(caller, op, x, emulate)
    terms = {"dtype": x.dtype, "shape": x.shape, "op": op_name}
    if counts is None:
        rows = caller.even_counts(x.shape)
        signature = caller.signature("reduce_scatter", **terms)
    else:
        rows = caller.counts(counts, rows_of(x.shape))
        signature = caller.signature("reduce_scatterv", **terms, counts=rows)
    result = x.with_rows(rows[caller.rank])
    result.require_fit(out)
    schedule = reduction.reduce_scatter(caller.group, x.sizes(rows))
    return Plan(signature, schedule, x.nbytes, result.shape)


def _choose(caller: Caller, op: OpLike, x: Layout, emulate: bool) -> tuple[str, Reduction]:
    operation = parse_op(op)
    return operation.name, caller.reduction(operation, x.dtype, caller.size, bool(emulate))
