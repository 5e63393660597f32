"""The collectives that move data without computing, in their even and uneven forms."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import numpy as np

from ccl_session.backends.protocol import Array, Group, Ticket, on_bytes
from ccl_session.collectives.buffers import Form, Source
from ccl_session.collectives.caller import Caller, rows_of
from ccl_session.collectives.journal import Signature

#: A pickle up to this size travels in one round, together with its length.
_PARCEL_BYTES = 504

Counts = Iterable[int] | None


def broadcast(caller: Caller, x: Any, root: int, out: Any, dtype: Any) -> Any:
    in_place = dtype is None and out is not None and (x is out or x is None)
    if in_place and caller.repeats.again("broadcast", root, out, out) is not None:
        return out
    buffers, group = caller.buffers, caller.group
    source = _read_at_root(caller, x if x is not None else out, root, dtype)
    if out is None:
        shape, form = _share_layout(caller, "broadcast", source, root)
        target = buffers.new(shape, form)
    elif source is not None:
        target = buffers.target(out, dtype, source.shape, source.form)
    else:
        target = buffers.open(out, dtype)
    if source is not None and (data := buffers.apart(source, target, True)) is not target.data:
        target.data[:] = data
    terms = {"dtype": target.form.dtype, "shape": target.shape, "root": root}
    signature = caller.signature("broadcast", **terms)
    caller.perform(signature, len(target.data), group.broadcast, target.data, root)
    if in_place:
        action = on_bytes(lambda call, _, data: group.broadcast(call, data, root))
        caller.repeats.keep(signature, root, out, action, target.shape, works_in_place=True)
    return buffers.deliver(target)


def scatter(
    caller: Caller, name: str, x: Any, counts: Counts, root: int, out: Any, dtype: Any
) -> Any:
    buffers = caller.buffers
    source = _read_at_root(caller, x, root, dtype)
    rows: tuple[int, ...] | None = None
    if counts is not None:
        rows = caller.counts(counts, None if source is None else rows_of(source.shape))
    elif source is not None:
        if name == "scatterv":
            raise TypeError("counts must be given at the root, not None")
        rows = caller.even_counts(source.shape)
    if out is None:
        (_, *row_shape), form, rows_at_root = _share_layout(caller, name, source, root, rows)
        rows = rows or rows_at_root
    elif source is not None:
        (_, *row_shape), form = source.shape, source.form
    else:
        given = buffers.open(out, dtype)
        row_shape, form = list(given.shape[1:]), given.form
        if rows is None and name == "scatterv":
            raise TypeError("with out=, counts must be given on every rank, not None")
        rows = rows or (rows_of(given.shape),) * caller.size
    assert rows is not None
    target = buffers.target(out, dtype, (rows[caller.rank], *row_shape), form)
    signature = _uneven_signature(caller, name, form, target.shape, rows, root=root)
    if source is None:
        _trade(caller, signature, {}, {root: target.data})
    else:
        parts = _parts(buffers.apart(source, target), rows, source.row_bytes)
        _trade(caller, signature, parts, {root: target.data})
    return buffers.deliver(target)


def gather(
    caller: Caller, name: str, x: Any, counts: Counts, root: int | None, out: Any, dtype: Any
) -> Any:
    """To every rank if ``root`` is None."""
    counts = None if counts is None else caller.counts(counts)
    may_repeat = dtype is None and (name == "allgather" or (name == "allgatherv" and counts))
    if may_repeat and (result := caller.repeats.again(name, counts, x, out)) is not None:
        return result
    buffers = caller.buffers
    source = buffers.read(x, dtype)
    row_shape = source.shape[1:]
    if not name.endswith("v"):
        rows = (source.rows,) * caller.size
    elif counts is None:
        rows = tuple(allgather_integers(caller, f"{name}.counts", [source.rows])[:, 0].tolist())
    else:
        rows = counts
        if rows[caller.rank] != source.rows:
            raise ValueError(
                f"counts[{caller.rank}] is {rows[caller.rank]}, but x has {source.rows} rows"
            )
    target = None
    if root is None or root == caller.rank:
        target = buffers.target(out, dtype, (sum(rows), *row_shape), source.form)
    data = buffers.apart(source, target)
    where = {} if root is None else {"root": root}
    signature = _uneven_signature(
        caller, name, source.form, (source.rows, *row_shape), rows, **where
    )
    if root is not None:
        parts = {} if target is None else _parts(target.data, rows, source.row_bytes)
        _trade(caller, signature, {root: data}, parts)
    elif target is not None:
        sizes = [count * source.row_bytes for count in rows]
        caller.perform(signature, len(data), caller.group.allgather, data, target.data, sizes)
        if may_repeat:
            action = on_bytes(caller.group.allgather, sizes)
            caller.repeats.keep(signature, counts, x, action, target.shape)
    return None if target is None else buffers.deliver(target)


def alltoall(caller: Caller, x: Any, out: Any, dtype: Any) -> Any:
    if dtype is None and (result := caller.repeats.again("alltoall", None, x, out)) is not None:
        return result
    buffers, group = caller.buffers, caller.group
    source = buffers.read(x, dtype)
    rows, row_bytes = caller.even_counts(source.shape), source.row_bytes
    signature = caller.signature("alltoall", dtype=source.form.dtype, shape=source.shape)
    target = buffers.target(out, dtype, source.shape, source.form)

    def exchange(call: Ticket, src: Array, dst: Array) -> None:
        _exchange(call, group, _parts(src, rows, row_bytes), _parts(dst, rows, row_bytes))

    data = buffers.apart(source, target)
    caller.perform(signature, len(data), exchange, data, target.data)
    if dtype is None:
        caller.repeats.keep(signature, None, x, on_bytes(exchange), target.shape)
    return buffers.deliver(target)


def alltoallv(
    caller: Caller, x: Any, counts: Iterable[int], out: Any, dtype: Any
) -> tuple[Any, list[int]]:
    buffers = caller.buffers
    source = buffers.read(x, dtype)
    outgoing = caller.counts(counts, rows_of(source.shape))
    incoming = _swap_counts(caller, outgoing)
    signature = caller.signature("alltoallv", dtype=source.form.dtype, rows_of=source.shape[1:])
    target = buffers.target(out, dtype, (sum(incoming), *source.shape[1:]), source.form)
    sends = _parts(buffers.apart(source, target), outgoing, source.row_bytes)
    _trade(caller, signature, sends, _parts(target.data, incoming, source.row_bytes))
    return buffers.deliver(target), list(incoming)


def broadcast_object(caller: Caller, name: str, obj: Any, root: int) -> Any:
    payload = cloudpickle.dumps(obj) if caller.rank == root else b""
    parcel = len(payload).to_bytes(8) + payload[:_PARCEL_BYTES].ljust(_PARCEL_BYTES)
    parcel = _broadcast_bytes(caller, caller.signature(name, root=root), parcel, root)
    rest = int.from_bytes(parcel[:8]) - _PARCEL_BYTES
    if rest > 0:
        signature = caller.signature(name, root=root, part="rest")
        parcel += _broadcast_bytes(caller, signature, payload[_PARCEL_BYTES:] or bytes(rest), root)
    return obj if caller.rank == root else pickle.loads(memoryview(parcel)[8:])


def allgather_object(caller: Caller, obj: Any) -> list[Any]:
    payload = np.frombuffer(cloudpickle.dumps(obj), np.uint8)
    sizes = allgather_integers(caller, "allgather_object.sizes", [len(payload)])[:, 0].tolist()
    joined = _allgather_host(caller, caller.signature("allgather_object"), payload, sizes)
    return [pickle.loads(part) for part in _parts(joined, sizes, 1).values()]


def allgather_integers(caller: Caller, name: str, values: Sequence[int]) -> Array:
    """One row for each rank."""
    mine = np.array(values, np.int64)
    joined = _allgather_host(caller, caller.signature(name), mine, [len(mine)] * caller.size)
    return joined.reshape(caller.size, -1)


def _allgather_host(caller: Caller, signature: Signature, mine: Array, counts: list[int]) -> Array:
    source = caller.buffers.read(mine)
    target = caller.buffers.new((sum(counts),), source.form)
    sizes = [count * mine.itemsize for count in counts]
    caller.perform(signature, mine.nbytes, caller.group.allgather, source.data, target.data, sizes)
    return caller.buffers.deliver(target)


def _broadcast_bytes(caller: Caller, signature: Signature, data: bytes, root: int) -> bytes:
    source = caller.buffers.read(np.frombuffer(data, np.uint8))
    target = caller.buffers.new(source.shape, source.form)
    if caller.rank == root:
        target.data[:] = source.data
    caller.perform(signature, len(data), caller.group.broadcast, target.data, root)
    return bytes(caller.buffers.deliver(target))


def _swap_counts(caller: Caller, counts: Sequence[int]) -> tuple[int, ...]:
    source = caller.buffers.read(np.array(counts, np.int64))
    target = caller.buffers.new(source.shape, source.form)
    ones = [1] * caller.size
    signature = caller.signature("alltoallv.counts")
    _trade(caller, signature, _parts(source.data, ones, 8), _parts(target.data, ones, 8))
    return tuple(caller.buffers.deliver(target).tolist())


def _read_at_root(caller: Caller, x: Any, root: int, dtype: Any) -> Source | None:
    if caller.rank != root:
        return None
    if x is None:
        raise TypeError("x must be given at the root, not None")
    return caller.buffers.read(x, dtype)


def _share_layout(caller: Caller, name: str, source: Source | None, root: int, *more: Any) -> Any:
    layout = None if source is None else (source.shape, tuple(source.form), *more)
    shape, form, *more_at_root = broadcast_object(caller, f"{name}.shape", layout, root)
    return shape, Form(*form), *more_at_root


def _uneven_signature(
    caller: Caller, name: str, form: Form, part: tuple[int, ...], rows: Sequence[int], **more: int
) -> Signature:
    if name.endswith("v"):
        return caller.signature(name, dtype=form.dtype, rows_of=part[1:], counts=rows, **more)
    return caller.signature(name, dtype=form.dtype, shape=part, **more)


def _parts(data: Array, rows: Sequence[int], row_bytes: int) -> dict[int, Array]:
    ends = accumulate((count * row_bytes for count in rows), initial=0)
    return {rank: data[a:b] for rank, (a, b) in enumerate(pairwise(ends)) if b > a}


def _trade(
    caller: Caller, signature: Signature, sends: dict[int, Array], receives: dict[int, Array]
) -> None:
    caller.perform(
        signature, sum(map(len, sends.values())), _exchange, caller.group, sends, receives
    )


def _exchange(
    call: Ticket, group: Group, sends: dict[int, Array], receives: dict[int, Array]
) -> None:
    own, home = sends.pop(group.rank, None), receives.pop(group.rank, None)
    if own is not None and len(own):
        home[:] = own
    group.exchange(
        call,
        [(rank, call.tag, data) for rank, data in sends.items() if len(data)],
        [(rank, call.tag, data) for rank, data in receives.items() if len(data)],
    )
