"""The steps from which host algorithms are written: send, receive, reduce, copy and wait."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

_ALIGNMENT = 64
#: From this size on, the copy that a single-copy send saves is worth its system call.
_SINGLE_COPY_BYTES = 128 * 1024
#: An idle sender is faster through the ring, where it copies in parallel with its receiver. The
#: exception is data of these sizes, which exceeds a ring but fits in the caches.
_IDLE_SINGLE_COPY_BYTES = range(512 * 1024 + 1, 4 * 1024 * 1024 + 1)


class BufferId(IntEnum):
    SRC, DST, SCRATCH = range(3)


class StepKind(IntEnum):
    SEND, SEND_SINGLE_COPY, RECEIVE, RECEIVE_REDUCE_LEFT, RECEIVE_REDUCE_RIGHT = range(5)
    REDUCE, COPY, WAIT_RECEIVES, WAIT = range(5, 9)


class Span(NamedTuple):
    """A range of bytes in one of a run's buffers."""

    buffer: BufferId
    start: int
    nbytes: int

    def part(self, start: int, nbytes: int) -> Span:
        """Return a sub-range. Like a slice, it is clipped at the end."""
        start = min(start, self.nbytes)
        return Span(self.buffer, self.start + start, min(nbytes, self.nbytes - start))

    def blocks(self, sizes: Sequence[int]) -> list[Span]:
        return list(map(self.part, accumulate(sizes, initial=0), sizes))

    def shares(self, count: int, itemsize: int) -> list[Span]:
        """Split the span into ``count`` nearly equal parts, at element boundaries."""
        items, extra = divmod(self.nbytes // itemsize, count)
        return self.blocks([(items + (i < extra)) * itemsize for i in range(count)])


NOTHING = Span(BufferId.SCRATCH, 0, 0)

#: The kind, the peer, the size, the output and two inputs. A message's buffer is the first input.
Step = tuple[StepKind, int, int, Span | None, Span | None, Span | None]


class Steps:
    """The builder of a schedule. Peers are world ranks, and an empty span adds no step.

    Sends and receives are only posted: their buffers stay in use until the next wait.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.scratch_bytes = 0
        self._scratch_in_use = 0

    @property
    def peers(self) -> set[int]:
        return {step[1] for step in self.steps if step[0] < StepKind.REDUCE}

    @contextmanager
    def scratch(self, *sizes: int) -> Iterator[list[Span]]:
        """Reserve scratch space for the block, whose end waits for all posted transfers."""
        before, spans = self._scratch_in_use, []
        for nbytes in sizes:
            spans.append(Span(BufferId.SCRATCH, self._scratch_in_use, nbytes))
            self._scratch_in_use += nbytes + -nbytes % _ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_in_use)
        yield spans
        self.wait()
        self._scratch_in_use = before

    def send(self, peer: int, data: Span, even_if_empty: bool = False) -> None:
        if data.nbytes or even_if_empty:
            self.steps.append((StepKind.SEND, peer, data.nbytes, None, data, None))

    def send_single_copy(self, peer: int, data: Span, even_if_empty: bool = False) -> None:
        """Send so that a receiver on this host may copy directly from this rank's memory.

        The peer must use a plain ``receive``. This suits a sender that has other copies to make.
        """
        if data.nbytes < _SINGLE_COPY_BYTES:
            self.send(peer, data, even_if_empty)
        else:
            self.steps.append((StepKind.SEND_SINGLE_COPY, peer, data.nbytes, None, data, None))

    def send_while_idle(self, peer: int, data: Span, even_if_empty: bool = False) -> None:
        """Send to a plain ``receive``, from a rank that has nothing else to do."""
        send = self.send_single_copy if data.nbytes in _IDLE_SINGLE_COPY_BYTES else self.send
        send(peer, data, even_if_empty)

    def receive(self, peer: int, data: Span, even_if_empty: bool = False) -> None:
        if data.nbytes or even_if_empty:
            self.steps.append((StepKind.RECEIVE, peer, data.nbytes, None, data, None))

    def receive_reduce(
        self, peer: int, out: Span, operand: Span, staging: Span, peer_is_left: bool = False
    ) -> None:
        """Reduce a message with ``operand`` into ``out``. Network links go through ``staging``."""
        if out.nbytes:
            kind = StepKind.RECEIVE_REDUCE_LEFT if peer_is_left else StepKind.RECEIVE_REDUCE_RIGHT
            self.steps.append((kind, peer, out.nbytes, out, staging, operand))

    def reduce(self, out: Span, left: Span, right: Span) -> None:
        if out.nbytes:
            self.steps.append((StepKind.REDUCE, 0, out.nbytes, out, left, right))

    def copy(self, out: Span, data: Span) -> None:
        if out.nbytes and out != data:
            self.steps.append((StepKind.COPY, 0, out.nbytes, out, data, None))

    def wait_for_receives(self) -> None:
        self.steps.append((StepKind.WAIT_RECEIVES, 0, 0, None, None, None))

    def wait(self) -> None:
        if self.steps and self.steps[-1][0] is not StepKind.WAIT:
            self.steps.append((StepKind.WAIT, 0, 0, None, None, None))
