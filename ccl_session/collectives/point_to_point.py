"""The plans of point-to-point calls.

``send`` and ``recv`` go through the communicator's group, and match by order. ``isend`` and
``irecv`` go through the fabric's transport, and match by tag.
"""

from __future__ import annotations

from typing import Any

from ccl_session.backends.protocol import Array, Fabric, Message
from ccl_session.backends.work import CallHeader, Schedule, Work
from ccl_session.collectives.communicator_core import ArraySpec, CommunicatorCore
from ccl_session.collectives.dispatch import NO_INPUT, Plan, as_integer
from ccl_session.collectives.requests import CompleteRequest
from ccl_session.errors import UnsupportedOpError


def plan_sendrecv(
    core: CommunicatorCore,
    x: ArraySpec | None,
    out: ArraySpec | None,
    dest: int | None,
    source: int | None,
    _: None,
) -> Plan:
    """Plan a ``sendrecv``, a ``send`` (``source`` is None) or a ``recv`` (``dest`` is None)."""
    if source is not None:
        _require_out(out)
    if core.rank in (dest, source):
        if x is None or out is None or dest != source:
            raise ValueError(
                f"rank {core.rank} would wait for itself; to send to the own rank, use isend, "
                "or sendrecv with it as both dest and source"
            )
        if (out.dtype, out.nbytes) != (x.dtype, x.nbytes):
            raise ValueError(
                f"x is {x.dtype}{list(x.shape)}, but out is {out.dtype}{list(out.shape)}"
            )
    send, sends = None, []
    if x is not None and dest is not None:
        send, sends = core.message_signature("send", dest, None, x), [Message(dest, 0, x.nbytes)]
    sent = x.nbytes if x else 0
    if out is None or source is None:
        assert send is not None
        return Plan(send, core.group.exchange(sends, []), sent)
    receive = core.message_signature("recv", source, None, out)
    schedule = core.group.exchange(sends, [Message(source, 0, out.nbytes)])
    return Plan(receive, schedule, out.nbytes, out.shape, send=(send, sent))


def sendrecv_at_edge(
    core: CommunicatorCore, x: Any, dest: int | None, out: Any, source: int | None, dtype: Any
) -> None:
    """Make what is left of a ``sendrecv`` in which one peer or both are None."""
    if dest is not None:
        core.call(plan_sendrecv, True, x, None, dtype, dest)
    elif source is not None:
        core.call(plan_sendrecv, True, NO_INPUT, out, dtype, None, source)
    else:
        core.raise_if_aborted()


def shift(core: CommunicatorCore, n: int, periodic: bool) -> tuple[int | None, int | None]:
    n = as_integer("n", n)
    source, dest = (
        peer % core.size if periodic or 0 <= peer < core.size else None
        for peer in (core.rank - n, core.rank + n)
    )
    return source, dest


def isend(core: CommunicatorCore, x: Any, dest: int | None, tag: int, dtype: Any) -> Any:
    dest, tag = core.parse_peer("dest", dest), as_integer("tag", tag)
    if dest is None:
        core.raise_if_aborted()
        return CompleteRequest(None)
    return core.call(_plan_tagged, False, x, None, dtype, dest, tag)


def irecv(core: CommunicatorCore, out: Any, source: int | None, tag: int, dtype: Any) -> Any:
    source, tag = core.parse_peer("source", source), as_integer("tag", tag)
    if source is None:
        core.raise_if_aborted()
        return CompleteRequest(out)
    return core.call(_plan_tagged, False, NO_INPUT, out, dtype, source, tag)


def _plan_tagged(
    core: CommunicatorCore, x: ArraySpec | None, out: ArraySpec | None, peer: int, tag: int, _: None
) -> Plan:
    name, data = ("send", x) if x else ("recv", _require_out(out))
    fabric = core.context.fabric
    if fabric.tagged_p2p is None:
        raise UnsupportedOpError(
            f"{core.context.backend} has no tagged messages; "
            f"pass comms_p2p=True to Comms for i{name}"
        )
    if tag < 0:
        raise ValueError(f"tag={tag} must not be negative")
    schedule = fabric.tagged_p2p.message(core.ranks[peer], data.nbytes, receiving=x is None)
    if core.buffers.device is not None:
        schedule = _AfterStream(fabric, schedule)
    return Plan(core.message_signature(name, peer, tag, data), schedule, data.nbytes)


def _require_out(out: ArraySpec | None) -> ArraySpec:
    if out is None:
        raise TypeError("out must be an array that can be written to, not None")
    return out


class _AfterStream(Schedule):
    """Waits for the current stream before it starts a message, as transports ignore streams."""

    def __init__(self, fabric: Fabric, schedule: Schedule) -> None:
        self._fabric, self._schedule = fabric, schedule

    def start(self, call: CallHeader, src: Array, dst: Array) -> Work:
        self._fabric.wait_for_stream()
        return self._schedule.start(call, src, dst)
