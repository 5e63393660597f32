"""Channels: the sequences of calls that are numbered and compared between ranks."""

from __future__ import annotations

from typing import NamedTuple


class Channel(NamedTuple):
    """A sequence of calls on which some ranks must agree.

    It is either all the collectives of a communicator, or the messages from one rank to another on
    that communicator.
    """

    comm: str
    #: The world ranks of the sender and the receiver. None for collectives.
    pair: tuple[int, int] | None = None
    #: The user's tag, for ``isend`` and ``irecv``.
    tag: int | None = None

    def __str__(self) -> str:
        if self.pair is None:
            return self.comm
        tag = "" if self.tag is None else f", tag {self.tag}"
        return f"{self.comm} (from rank {self.pair[0]} to rank {self.pair[1]}{tag})"


#: A channel, and whether this is its receiving end. For collectives that is always False.
ChannelEnd = tuple[Channel, bool]
