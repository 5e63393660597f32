"""Messages that are pickled objects: ``send_object``, ``recv_object`` and ``probe``.

They travel on the host channel. All that one job sends on one communicator have the same transport
tag, so those of each sender arrive in order. The user's tag is in the message's first bytes, and is
matched here.
"""

from __future__ import annotations

import io
import itertools
import pickle
import threading
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ccl_session.backends.pacing import pause
from ccl_session.backends.protocol import Array
from ccl_session.backends.work import CallHeader, Schedule, Work, clock
from ccl_session.collectives.channels import (
    ANY,
    ANY_SOURCE,
    ANY_TAG,
    Channel,
    Wildcard,
    tag_matches,
)
from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.collectives.dispatch import Plan, as_integer
from ccl_session.collectives.flight_recorder import fingerprint
from ccl_session.collectives.recorder import Call, Signature
from ccl_session.collectives.requests import Request

_TAG_BYTES = 8


class Status(NamedTuple):
    """What `Communicator.probe` tells of a message. It is a named tuple.

    Attributes
    ----------
    source : int
        The sender's rank in the communicator.
    tag : int
        The tag that the sender gave.
    size : int
        The size of the pickled object, in bytes.
    """

    source: int
    tag: int
    size: int


Status.source.__doc__ = "The sender's rank in the communicator."
Status.tag.__doc__ = "The tag that the sender gave."
Status.size.__doc__ = "The size of the pickled object, in bytes."


class _Message(NamedTuple):
    #: Its place in the order of arrival.
    serial: int
    status: Status
    data: Array


class _JobMail:
    """One job's messages on one communicator. The lock guards the inbox."""

    def __init__(self, seed: str, comm: str) -> None:
        self.seed, self.transport_tag = seed, fingerprint((seed, comm, "objects"))
        self.lock = threading.Lock()
        #: By sender and tag, the messages that have arrived and have not been received.
        self.inbox: dict[tuple[int, int], deque[_Message]] = {}
        self.serials = itertools.count()
        self.sends: deque[Request[None]] = deque()

    def drop_complete_sends(self) -> None:
        """Release the memory of sent messages, up to one that is still under way."""
        while True:
            try:
                request = self.sends.popleft()
            except IndexError:
                return
            if not request.test():
                # At the back, a message to a slow receiver keeps no later one in memory.
                self.sends.append(request)
                return

    def first(self, source: int, tag: int) -> _Message | None:
        if ANY not in (source, tag):
            queue = self.inbox.get((source, tag))
            return queue[0] if queue else None
        matches = (
            q[0] for (s, t), q in self.inbox.items() if source in (ANY, s) and tag_matches(tag, t)
        )
        return min(matches, default=None)

    def remove(self, message: _Message) -> None:
        queue = self.inbox[key := (message.status.source, message.status.tag)]
        queue.popleft()
        if not queue:
            del self.inbox[key]


class Mailbox:
    """One communicator's object messages. Any of the job's threads may use it."""

    def __init__(self, comm: CommunicatorCore) -> None:
        self._comm = comm
        self._mail: _JobMail | None = None
        self._replacing_mail = threading.Lock()
        self._signature = lru_cache(256)(self._new_signature)

    def send(self, obj: Any, dest: int | None, tag: int) -> None:
        comm = self._comm
        peer, tag = comm.parse_peer("dest", dest), _parse_tag(tag)
        comm.raise_if_aborted()
        if peer is None:
            return
        comm.buffers.refuse_capture()
        stream = io.BytesIO()
        stream.write(tag.to_bytes(_TAG_BYTES))
        cloudpickle.dump(obj, stream)
        data, mail = np.frombuffer(stream.getbuffer(), np.uint8), self._current_mail()
        message = comm.context.fabric.host_channel.message(comm.ranks[peer], len(data), False)
        signature = self._signature("send_object", peer, tag)
        plan = Plan(signature, _Send(message, mail.transport_tag), len(data) - _TAG_BYTES)
        # The end of the job waits for the requests that are left.
        mail.sends.append(comm.execute(plan, False, data, None, None))
        mail.drop_complete_sends()

    def receive(self, source: int | Wildcard | None, tag: int | Wildcard) -> Any:
        message = self._wait("recv_object", source, tag)
        return None if message is None else pickle.loads(message.data)

    def probe(self, source: int | Wildcard | None, tag: int | Wildcard) -> Status | None:
        message = self._wait("probe", source, tag)
        return None if message is None else message.status

    def iprobe(self, source: int | Wildcard | None, tag: int | Wildcard) -> Status | None:
        if (pattern := self._parse_pattern(source, tag)) is None:
            return None
        mail = self._current_mail()

        def look() -> Status | None:
            with mail.lock:
                message = self._find(mail, *pattern)
            return None if message is None else message.status

        status: Status | None = self._comm.context.guarded(self._comm.abort_signal, look)
        return status

    def _wait(
        self, name: str, source: int | Wildcard | None, tag: int | Wildcard
    ) -> _Message | None:
        if (pattern := self._parse_pattern(source, tag)) is None:
            return None
        comm, mail = self._comm, self._current_mail()

        def rounds(call: Call, src: None, dst: None) -> _Message:
            while True:
                with mail.lock:
                    if (message := self._find(mail, *pattern)) is not None:
                        call.finished = clock()  # Before the count, as the snapshots require.
                        if name == "recv_object":
                            self._take(mail, message, call)
                        return message
                pause(clock() - call.started)

        schedule = comm.group.on_host.composite(rounds)
        plan = Plan(self._signature(name, *pattern), schedule, 0)
        message: _Message = comm.execute(plan, True, None, None, lambda found: found)
        return message

    def _take(self, mail: _JobMail, message: _Message, call: Call) -> None:
        source, tag, size = message.status
        mail.remove(message)
        call.add_bytes(size)
        self._comm.context.recorder.count(self._signature("received", source, tag))

    def _find(self, mail: _JobMail, source: int, tag: int) -> _Message | None:
        """Return the oldest message that matches, fetching more until one does or none is left."""
        ranks, channel = self._comm.ranks, self._comm.context.fabric.host_channel
        while (message := mail.first(source, tag)) is None:
            # One message from each sender in turn, so that a busy one starves no other.
            arrived = channel.probe(self._senders(source), mail.transport_tag)
            if not arrived:
                break
            header = CallHeader()
            header.tag = mail.transport_tag
            for peer, nbytes in arrived:
                data = np.empty(nbytes, np.uint8)
                channel.message(peer, nbytes, True).run(header, None, data)
                its_tag = int.from_bytes(data[:_TAG_BYTES].tobytes())
                status = Status(ranks.index(peer), its_tag, nbytes - _TAG_BYTES)
                queue = mail.inbox.setdefault((status.source, its_tag), deque())
                queue.append(_Message(next(mail.serials), status, data[_TAG_BYTES:]))
        return message

    def _senders(self, source: int) -> Sequence[int]:
        return self._comm.parties if source == ANY else (self._comm.ranks[source],)

    def _parse_pattern(
        self, source: int | Wildcard | None, tag: int | Wildcard
    ) -> tuple[int, int] | None:
        """Return the sender and the tag, each of which may be ``ANY``. None means no sender."""
        peer = ANY if source is ANY_SOURCE else self._comm.parse_peer("source", source)
        wanted = ANY if tag is ANY_TAG else _parse_tag(tag)
        self._comm.raise_if_aborted()
        return None if peer is None else (peer, wanted)

    def _current_mail(self) -> _JobMail:
        seed = self._comm.context.recorder.seed
        with self._replacing_mail:
            if self._mail is None or self._mail.seed != seed:
                self._mail = _JobMail(seed, self._comm.name)
            return self._mail

    def _new_signature(self, name: str, peer: int, tag: int) -> Signature:
        comm = self._comm
        mine, theirs = comm.ranks[comm.rank], ANY if peer == ANY else comm.ranks[peer]
        stats = comm.context.recorder.stats_for(comm.label, name)
        if name in ("recv_object", "probe"):
            pattern = Channel(comm.name, (theirs, mine), tag, "pattern")
            return Signature(name, "", (pattern, True), self._senders(peer), 0, stats)
        receiving = name == "received"
        pair = (theirs, mine) if receiving else (mine, theirs)
        end = Channel(comm.name, pair, tag, "objects"), receiving
        signature = Signature(name, "", end, pair, 0, stats)
        signature.nonblocking = signature  # A send is always started, and keeps its name.
        return signature


class _Send(Schedule):
    """Starts a message with the mailbox's transport tag in place of the call's own."""

    def __init__(self, message: Schedule, transport_tag: int) -> None:
        self._message, self._transport_tag = message, transport_tag

    def start(self, call: CallHeader, src: Array, dst: Array) -> Work:
        call.send_tag = self._transport_tag
        return self._message.start(call, src, dst)


def _parse_tag(tag: object) -> int:
    number = as_integer("tag", tag)
    if not 0 <= number < 1 << 8 * _TAG_BYTES:
        raise ValueError(f"tag={number} must be from 0 to 2**64 - 1")
    return number
