"""The plans of the collectives that reduce: allreduce, reduce and reduce_scatter."""

from __future__ import annotations

from ccl_session.collectives.communicator_core import ArraySpec, CommunicatorCore, rows_of
from ccl_session.collectives.dispatch import Plan
from ccl_session.collectives.ops import OpLike, parse_op
from ccl_session.collectives.reduction_strategies import ReductionStrategy


def plan_allreduce(
    comm: CommunicatorCore, x: ArraySpec, out: ArraySpec | None, op: OpLike, emulate: bool, _: None
) -> Plan:
    op_name, reduction = _choose(comm, op, x, emulate)
    x.require_fit(out)
    signature = comm.signature("allreduce", dtype=x.dtype, shape=x.shape, op=op_name)
    schedule = reduction.allreduce(comm.group, x.nbytes)
    return Plan(signature, schedule, x.nbytes, x.shape, works_in_place=True)


def plan_reduce(
    comm: CommunicatorCore,
    x: ArraySpec,
    out: ArraySpec | None,
    op: OpLike,
    emulate: bool,
    root: int,
) -> Plan:
    op_name, reduction = _choose(comm, op, x, emulate)
    x.require_fit(out)
    signature = comm.signature("reduce", dtype=x.dtype, shape=x.shape, op=op_name, root=root)
    schedule = reduction.reduce(comm.group, x.nbytes, root)
    shape = x.shape if root == comm.rank else None
    return Plan(signature, schedule, x.nbytes, shape, works_in_place=True)


def plan_reduce_scatter(
    comm: CommunicatorCore,
    x: ArraySpec,
    out: ArraySpec | None,
    op: OpLike,
    emulate: bool,
    counts: tuple[int, ...] | None,
) -> Plan:
    op_name, reduction = _choose(comm, op, x, emulate)
    terms = {"dtype": x.dtype, "shape": x.shape, "op": op_name}
    if counts is None:
        rows = comm.even_counts(x.shape)
        signature = comm.signature("reduce_scatter", **terms)
    else:
        rows = comm.parse_counts(counts, rows_of(x.shape))
        signature = comm.signature("reduce_scatterv", **terms, counts=rows)
    result = x.with_rows(rows[comm.rank])
    result.require_fit(out)
    schedule = reduction.reduce_scatter(comm.group, x.sizes(rows))
    return Plan(signature, schedule, x.nbytes, result.shape)


def _choose(
    comm: CommunicatorCore, op: OpLike, x: ArraySpec, emulate: bool
) -> tuple[str, ReductionStrategy]:
    operation = parse_op(op)
    return operation.name, comm.reduction(operation, x.dtype, comm.size, bool(emulate))
