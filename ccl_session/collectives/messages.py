"""Point-to-point calls: in order on the communicator itself, or tagged on a transport."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ccl_session.backends.protocol import Array
from ccl_session.collectives.caller import Caller, whole_number
from ccl_session.collectives.dtypes import BYTE
from ccl_session.collectives.journal import Call
from ccl_session.collectives.requests import Request
from ccl_session.errors import UnsupportedOpError


def sendrecv(caller: Caller, x: Any, dest: Any, out: Any, source: Any, dtype: Any) -> Any:
    """Only sends if ``source`` is None, and only receives if ``dest`` is None."""
    buffers = caller.buffers
    target = None if source is None else buffers.open(out, dtype)
    outgoing = None if dest is None else buffers.read(x, dtype)
    if caller.rank in (dest, source):
        if outgoing is None or target is None or dest != source:
            raise ValueError(
                f"rank {caller.rank} would wait for itself; to send to the own rank, use isend, "
                "or sendrecv with it as both dest and source"
            )
        if (target.form.dtype, len(target.data)) != (outgoing.form.dtype, len(outgoing.data)):
            raise ValueError(
                f"x is {outgoing.form.dtype}{list(outgoing.shape)}, "
                f"but out is {target.form.dtype}{list(target.shape)}"
            )
        target.data[:] = buffers.apart(outgoing, target)
        return buffers.deliver(target)

    sends, receives = [], []
    if outgoing is not None:
        data = buffers.apart(outgoing, target)
        sends.append((dest, _record(caller, "send", dest, None, outgoing.form.dtype, data), data))
    if target is not None:
        call = _record(caller, "recv", source, None, target.form.dtype, target.data)
        receives.append((source, call, target.data))
    calls = tuple(call for _, call, _ in receives + sends)

    def exchange() -> None:
        if caller.checks:
            _compare_tags(caller, calls[0], sends, receives)
        caller.group.exchange(
            calls[0],
            [(peer, call.tag, data) for peer, call, data in sends],
            [(peer, call.tag, data) for peer, call, data in receives],
        )

    caller.context.wait_in(calls, exchange)
    return None if target is None else buffers.deliver(target)


def isend(caller: Caller, x: Any, dest: int, tag: int, dtype: Any) -> Request:
    source = caller.buffers.read(x, dtype)
    return _post(caller, "isend", dest, tag, source.form.dtype, source.data, lambda: None)


def irecv(caller: Caller, out: Any, source: int, tag: int, dtype: Any) -> Request:
    buffers = caller.buffers
    target = buffers.open(out, dtype)
    return _post(
        caller,
        "irecv",
        source,
        tag,
        target.form.dtype,
        target.data,
        lambda: buffers.deliver(target),
    )


def _record(caller: Caller, name: str, peer: int, tag: int | None, dtype: Any, data: Array) -> Call:
    signature = caller.message_signature(name, peer, tag, dtype, len(data))
    call: Call = caller.perform(signature, len(data), lambda call: call)
    return call


def _compare_tags(caller: Caller, first: Call, sends: list[Any], receives: list[Any]) -> None:
    theirs = caller.context.fabric.xp.empty(8, BYTE)
    caller.group.exchange(
        first,
        [(peer, call.tag, caller.tag_buffer(call)) for peer, call, _ in sends],
        [(peer, call.tag, theirs) for peer, call, _ in receives],
    )
    for _, call, _ in receives:
        caller.require_tag(call, theirs)


def _post(
    caller: Caller,
    name: str,
    peer: int,
    tag: int,
    dtype: Any,
    data: Array,
    deliver: Callable[[], Any],
) -> Request:
    context = caller.context
    transport = context.fabric.transport
    if transport is None:
        raise UnsupportedOpError(
            f"{context.backend} has no tagged messages; pass comms_p2p=True to Comms for {name}"
        )
    if (tag := whole_number("tag", tag)) < 0:
        raise ValueError(f"tag={tag} must not be negative")
    post = transport.isend if name == "isend" else transport.irecv

    def begin(call: Call) -> Request:
        context.fabric.wait_for_stream()  # The transport knows nothing of streams.
        return Request(context, call, transport, post(caller.ranks[peer], call.tag, data), deliver)

    signature = caller.message_signature(name, peer, tag, dtype, len(data))
    request: Request = caller.perform(signature, len(data), begin)
    return request
