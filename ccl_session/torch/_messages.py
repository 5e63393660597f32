"""Point-to-point messages on a GPU backend.

A rank's calls run on the GPU one after another, so ranks that each started a send and then a
receive would deadlock. PyTorch does not tell a Python group where a batch of messages ends. So
messages are held until their rank waits for one or makes another call, and then launched in pairs.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor
from torch.futures import Future

from ccl_session import Communicator
from ccl_session.torch import _steps
from ccl_session.torch._steps import Step
from ccl_session.torch._streams import Streams
from ccl_session.torch._work import SessionWork, StreamWork


class MessageWork(SessionWork):
    """A message that is held, until ``launched`` is set."""

    def __init__(self, tensor: Tensor, launch: Callable[[], None]) -> None:
        super().__init__([tensor])
        self._launch = launch
        self.launched: SessionWork | None = None

    def _work(self) -> SessionWork:
        if self.launched is None:
            self._launch()
        self._raise_error()
        assert self.launched is not None
        return self.launched

    def _wait(self) -> None:
        self._work().wait()

    def _test(self) -> bool:
        return self._work().is_completed()

    def _make_future(self) -> Future[list[Tensor]]:
        return self._work().get_future()


class _Message(NamedTuple):
    communicator: Communicator
    step: Step
    work: MessageWork


class HeldMessages:
    """The messages of one rank that have been started, and not yet launched."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._held: list[_Message] = []
        self._launching = threading.Lock()

    def add(self, comm: Communicator, tensor: Tensor, plan: Callable[[], Step]) -> MessageWork:
        on_stream = self._streams.communication
        with on_stream(tensor.device, [tensor]) if tensor.is_cuda else nullcontext():
            message = _Message(comm, plan(), MessageWork(tensor, self.launch))
        with self._launching:
            self._held.append(message)
        return message.work

    def launch(self) -> None:
        with self._launching:
            held, self._held = self._held, []
            try:
                if held:
                    self._launch(held)
            except BaseException:
                for message in held:
                    message.work.abandon()
                raise

    def abandon(self) -> None:
        # Without the lock, whose holder may wait for a peer until this rank's failure is known.
        held, self._held = self._held, []
        for message in held:
            message.work.abandon()

    def _launch(self, held: list[_Message]) -> None:
        gpu = next((t.device for m in held for t in m.work.outputs if t.is_cuda), None)
        with self._streams.communication(gpu, []) if gpu else nullcontext() as stream:
            for comm, step in _in_safe_order(held):
                step.run(comm)
            for _, _, work in held:
                outputs = work.outputs
                work.launched = StreamWork(outputs, stream) if stream else SessionWork(outputs)


def _in_safe_order(held: list[_Message]) -> Iterator[tuple[Communicator, Step]]:
    """Pair the sends to rank ``r + d`` with the receives from ``r - d``, for each distance in turn.

    Both ends of a message then reach it in the same round.
    """
    for comm in dict.fromkeys(message.communicator for message in held):
        sends, receives = defaultdict(list), defaultdict(list)
        for step in (message.step for message in held if message.communicator is comm):
            if step.method == "send":
                sends[(step.arguments["dest"] - comm.rank) % comm.size].append(step)
            else:
                receives[(comm.rank - step.arguments["source"]) % comm.size].append(step)
        for distance in sorted({*sends, *receives}):
            for send, receive in zip_longest(sends[distance], receives[distance]):
                yield comm, _steps.sendrecv(send, receive) if send and receive else send or receive
