"""The collectives on pickled objects, and the small rounds that tell ranks each other's sizes."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.backends.work import Schedule
from ccl_session.collectives.caller import Caller
from ccl_session.collectives.recorder import Call

#: Up to this many bytes travel in one round, together with their number.
_FIRST_ROUND_BYTES = 504


def broadcast_object(caller: Caller, blocking: bool, obj: Any, root: int) -> Any:
    root = caller.peer("root", root)
    payload = cloudpickle.dumps(obj) if caller.rank == root else b""

    def rounds(call: Call) -> memoryview:
        received = broadcast_bytes(caller, call, payload, root)
        call.add_bytes(len(received))
        return received

    def deliver(received: memoryview) -> Any:
        return obj if caller.rank == root else pickle.loads(received)

    return caller.perform(
        caller.signature("broadcast_object", root=root), rounds, blocking, deliver
    )


def allgather_object(caller: Caller, blocking: bool, obj: Any) -> Any:
    payload = np.frombuffer(cloudpickle.dumps(obj), np.uint8)

    def rounds(call: Call) -> list[Array]:
        sizes = gather_integers(caller, call, [len(payload)])[:, 0]
        call.add_bytes(len(payload))
        schedule = caller.schedule(caller.group.allgather, tuple(sizes.tolist()))
        joined = run_on_host(caller, call, schedule, payload, int(sizes.sum()))
        return np.split(joined, sizes.cumsum()[:-1])

    signature = caller.signature("allgather_object")
    return caller.perform(signature, rounds, blocking, lambda parts: list(map(pickle.loads, parts)))


def gather_integers(caller: Caller, call: Call, values: Sequence[int]) -> Array:
    """Return one row for each rank."""
    mine = np.array(values, np.int64)
    schedule = caller.schedule(caller.group.allgather, (mine.nbytes,) * caller.size)
    return run_on_host(caller, call, schedule, mine, len(mine) * caller.size).reshape(-1, len(mine))


def broadcast_bytes(caller: Caller, call: Call, payload: bytes, root: int) -> memoryview:
    """Return the root's bytes, whose length the others need not know."""

    def share(data: bytes, nbytes: int) -> bytes:
        schedule = caller.schedule(caller.group.broadcast, nbytes, root)
        mine = np.frombuffer(data, np.uint8)
        return bytes(run_on_host(caller, call, schedule, mine, nbytes, caller.rank == root))

    first = len(payload).to_bytes(8) + payload[:_FIRST_ROUND_BYTES].ljust(_FIRST_ROUND_BYTES)
    received = share(first, len(first))
    length = int.from_bytes(received[:8])
    if length > _FIRST_ROUND_BYTES:
        received += share(payload[_FIRST_ROUND_BYTES:], length - _FIRST_ROUND_BYTES)
    return memoryview(received)[8 : 8 + length]


def run_on_host(
    caller: Caller, call: Call, schedule: Schedule, mine: Array, length: int, sends: bool = True
) -> Array:
    """Run one round from a NumPy array to a new one of ``length`` elements, on any backend."""
    buffers = caller.buffers
    if buffers.device is None:
        result = np.empty(length, mine.dtype)
        schedule.run(call, mine if sends else None, result)
        return result
    source = buffers.read(mine)
    target = buffers.new((length,), source.form)
    schedule.run(call, source.data if sends else None, target.data)
    return buffers.deliver(target)
