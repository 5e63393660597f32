"""The collectives on pickled objects, and the small rounds in which ranks exchange sizes."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import cloudpickle
import numpy as np

from ccl_session.backends.protocol import Array, messages_of
from ccl_session.backends.work import Schedule
from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.collectives.recorder import Call, Signature

#: A broadcast of up to this many bytes takes one round, which carries their length too.
_FIRST_ROUND_BYTES = 504


def broadcast_object(core: CommunicatorCore, blocking: bool, obj: Any, root: int) -> Any:
    root = core.parse_rank("root", root)
    payload = cloudpickle.dumps(obj) if core.rank == root else b""

    def rounds(call: Call) -> memoryview:
        received = broadcast_bytes(core, call, payload, root)
        call.add_bytes(len(received))
        return received

    def deliver(received: memoryview) -> Any:
        return obj if core.rank == root else pickle.loads(received)

    return core.call_composite(
        core.signature("broadcast_object", root=root), rounds, blocking, deliver
    )


def allgather_object(core: CommunicatorCore, blocking: bool, obj: Any) -> Any:
    payload = cloudpickle.dumps(obj)

    def rounds(call: Call) -> list[Array]:
        call.add_bytes(len(payload))
        return allgather_bytes(core, call, payload)

    signature = core.signature("allgather_object")
    return core.call_composite(
        signature, rounds, blocking, lambda parts: list(map(pickle.loads, parts))
    )


def gather_object(core: CommunicatorCore, blocking: bool, obj: Any, root: int) -> Any:
    root = core.parse_rank("root", root)
    signature, at_root = core.signature("gather_object", root=root), core.rank == root
    senders = range(core.size if at_root else 0)
    return _exchange(core, blocking, signature, {root: obj}, senders, lambda got: got or None)


def scatter_object(core: CommunicatorCore, blocking: bool, objs: Any, root: int) -> Any:
    root = core.parse_rank("root", root)
    outgoing = _one_for_each_rank(core, objs) if core.rank == root else {}
    signature = core.signature("scatter_object", root=root)
    return _exchange(core, blocking, signature, outgoing, [root], lambda got: got[0])


def alltoall_object(core: CommunicatorCore, blocking: bool, objs: Any) -> Any:
    outgoing, signature = _one_for_each_rank(core, objs), core.signature("alltoall_object")
    return _exchange(core, blocking, signature, outgoing, range(core.size), lambda got: got)


def _one_for_each_rank(core: CommunicatorCore, objs: Any) -> dict[int, Any]:
    if not isinstance(objs, Iterable) or isinstance(objs, Mapping | Set):
        raise TypeError(
            f"objs must be a sequence with an object for each rank, not {type(objs).__name__}"
        )
    by_rank = dict(enumerate(objs))
    if len(by_rank) != core.size:
        raise ValueError(f"objs has {len(by_rank)} entries for {core.size} ranks")
    return by_rank


def _exchange(
    core: CommunicatorCore,
    blocking: bool,
    signature: Signature,
    outgoing: Mapping[int, Any],
    senders: Sequence[int],
    finish: Callable[[list[Any]], Any],
) -> Any:
    """Send objects to ranks and receive one from each sender, both in rank order, on the host."""
    pickles = {peer: cloudpickle.dumps(obj) for peer, obj in outgoing.items()}
    sizes = {peer: len(data) for peer, data in pickles.items()}
    payload, exchange = (
        np.frombuffer(b"".join(pickles.values()), np.uint8),
        core.group.on_host.exchange,
    )

    def schedule(sent: Mapping[int, int], received: Mapping[int, int]) -> Schedule:
        counts = ([nbytes.get(rank, 0) for rank in range(core.size)] for nbytes in (sent, received))
        return core.schedule(exchange, *map(messages_of, counts))

    def rounds(call: Call) -> list[Array]:
        mine, theirs = np.array(list(sizes.values()), np.int64), np.empty(len(senders), np.int64)
        schedule(dict.fromkeys(sizes, 8), dict.fromkeys(senders, 8)).run(call, mine, theirs)
        call.add_bytes(len(payload))
        joined = np.empty(theirs.sum(), np.uint8)
        schedule(sizes, dict(zip(senders, theirs.tolist(), strict=True))).run(call, payload, joined)
        return np.split(joined, theirs.cumsum())[:-1]

    return core.call_composite(
        signature, rounds, blocking, lambda parts: finish(list(map(pickle.loads, parts)))
    )


def gather_integers(core: CommunicatorCore, call: Call, values: Sequence[int]) -> Array:
    """Return every rank's values as a 2-D array, with one row for each rank."""
    mine = np.array(values, np.int64)
    schedule = core.schedule(core.group.allgather, (mine.nbytes,) * core.size)
    return run_on_host(core, call, schedule, mine, len(mine) * core.size).reshape(-1, len(mine))


def allgather_bytes(core: CommunicatorCore, call: Call, payload: bytes) -> list[Array]:
    """Return every rank's bytes, whose lengths may differ."""
    sizes = gather_integers(core, call, [len(payload)])[:, 0]
    schedule = core.schedule(core.group.allgather, tuple(sizes.tolist()))
    joined = run_on_host(core, call, schedule, np.frombuffer(payload, np.uint8), int(sizes.sum()))
    return np.split(joined, sizes.cumsum()[:-1])


def broadcast_bytes(core: CommunicatorCore, call: Call, payload: bytes, root: int) -> memoryview:
    """Return the root's bytes, whose length the others need not know."""

    def share(data: bytes, nbytes: int) -> bytes:
        schedule = core.schedule(core.group.broadcast, nbytes, root)
        mine = np.frombuffer(data, np.uint8)
        return bytes(run_on_host(core, call, schedule, mine, nbytes, core.rank == root))

    first = len(payload).to_bytes(8) + payload[:_FIRST_ROUND_BYTES].ljust(_FIRST_ROUND_BYTES)
    received = share(first, len(first))
    length = int.from_bytes(received[:8])
    if length > _FIRST_ROUND_BYTES:
        received += share(payload[_FIRST_ROUND_BYTES:], length - _FIRST_ROUND_BYTES)
    return memoryview(received)[8 : 8 + length]


def run_on_host(
    core: CommunicatorCore,
    call: Call,
    schedule: Schedule,
    mine: Array,
    length: int,
    sends: bool = True,
) -> Array:
    """Run one round from a NumPy array to a new one of ``length`` elements, on any backend."""
    buffers = core.buffers
    if buffers.device is None:
        result = np.empty(length, mine.dtype)
        schedule.run(call, mine if sends else None, result)
        return result
    source = buffers.send_buffer(mine)
    target = buffers.allocate((length,), source.array_format)
    schedule.run(call, source.data if sends else None, target.data)
    return buffers.deliver(target)
