"""The collectives that combine the ranks' data."""

from __future__ import annotations

from typing import Any

from ccl_session.backends.protocol import on_bytes
from ccl_session.collectives.caller import Caller, rows_of
from ccl_session.collectives.ops import OpLike
from ccl_session.collectives.reductions import Native


def allreduce(caller: Caller, x: Any, op: OpLike, out: Any, dtype: Any, emulate: bool) -> Any:
    buffers, group = caller.buffers, caller.group
    source = buffers.read(x, dtype)
    op_name, reduction = caller.plan(op, source.form.dtype, emulate)
    target = buffers.target(out, dtype, source.shape, source.form)
    data = buffers.apart(source, target, in_place=True)
    terms = {"dtype": source.form.dtype, "shape": source.shape, "op": op_name}
    signature = caller.signature("allreduce", **terms)
    caller.perform(signature, len(data), reduction.allreduce, group, data, target.data)
    if dtype is None and isinstance(reduction, Native) and caller.repeats.can_keep(x):
        action = group.prepare_allreduce(len(data), reduction.kernel)
        caller.repeats.keep(signature, op, x, action, target.shape, works_in_place=True)
    return buffers.deliver(target)


def reduce(
    caller: Caller, x: Any, op: OpLike, root: int, out: Any, dtype: Any, emulate: bool
) -> Any:
    buffers = caller.buffers
    source = buffers.read(x, dtype)
    op_name, reduction = caller.plan(op, source.form.dtype, emulate)
    at_root = root == caller.rank
    target = buffers.target(out, dtype, source.shape, source.form) if at_root else None
    data = buffers.apart(source, target, in_place=True)
    terms = {"dtype": source.form.dtype, "shape": source.shape, "op": op_name, "root": root}
    signature, result = caller.signature("reduce", **terms), target and target.data
    caller.perform(signature, len(data), reduction.reduce, caller.group, data, result, root)
    return target and buffers.deliver(target)


def reduce_scatter(
    caller: Caller,
    x: Any,
    counts: tuple[int, ...] | None,
    op: OpLike,
    out: Any,
    dtype: Any,
    emulate: bool,
) -> Any:
    name = "reduce_scatter" if counts is None else "reduce_scatterv"
    if dtype is None and (result := caller.repeats.again(name, (op, counts), x, out)) is not None:
        return result
    buffers, group = caller.buffers, caller.group
    source = buffers.read(x, dtype)
    op_name, reduction = caller.plan(op, source.form.dtype, emulate)
    terms = {"dtype": source.form.dtype, "shape": source.shape, "op": op_name}
    if counts is None:
        rows = caller.even_counts(source.shape)
    else:
        rows = terms["counts"] = caller.counts(counts, rows_of(source.shape))
    signature = caller.signature(name, **terms)
    target = buffers.target(out, dtype, (rows[caller.rank], *source.shape[1:]), source.form)
    data, sizes = buffers.apart(source, target), [count * source.row_bytes for count in rows]
    caller.perform(signature, len(data), reduction.reduce_scatter, group, data, target.data, sizes)
    if dtype is None and isinstance(reduction, Native):
        action = on_bytes(group.reduce_scatter, reduction.kernel, sizes)
        caller.repeats.keep(signature, (op, counts), x, action, target.shape)
    return buffers.deliver(target)
