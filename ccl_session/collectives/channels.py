"""Channels: the sequences of calls that are numbered and compared between ranks."""

from __future__ import annotations

from enum import Enum
from typing import Final, Literal, NamedTuple

from ccl_session._tags import CHECKPOINT_TAG


class Wildcard(Enum):
    """Not MPI's negative numbers: at rank 0, ``rank - 1`` must be an error and not match all."""

    ANY_SOURCE = "ANY_SOURCE"
    ANY_TAG = "ANY_TAG"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


ANY_SOURCE: Final = Wildcard.ANY_SOURCE
ANY_TAG: Final = Wildcard.ANY_TAG
#: In a pattern, the sender or the tag that matches all.
ANY = -1


def tag_matches(wanted: int | None, tag: int | None) -> bool:
    return tag != CHECKPOINT_TAG if wanted == ANY else tag == wanted


class Channel(NamedTuple):
    """A sequence of calls on which some ranks must agree.

    It is either all the collectives of a communicator, or the messages from one rank to another on
    that communicator.

    A wait for an object may not know its channel, so it is recorded on a *pattern*, which ranks do
    not compare. The message is counted on its own channel once it has been received.
    """

    comm: str
    #: The world ranks of the sender and the receiver. None for collectives.
    pair: tuple[int, int] | None = None
    #: The user's tag, for ``isend``, ``irecv`` and objects.
    tag: int | None = None
    kind: Literal["arrays", "objects", "pattern"] = "arrays"

    def __str__(self) -> str:
        if self.pair is None:
            return self.comm
        sender = "any rank" if self.pair[0] == ANY else f"rank {self.pair[0]}"
        tag = {None: "", ANY: ", any tag"}.get(self.tag, f", tag {self.tag}")
        return f"{self.comm} (from {sender} to rank {self.pair[1]}{tag})"

    @property
    def is_pattern(self) -> bool:
        return self.kind == "pattern"

    def matches(self, other: Channel) -> bool:
        """Return whether this pattern accepts the messages of a channel of objects."""
        assert self.pair is not None
        assert other.pair is not None
        return (
            (self.comm, self.pair[1]) == (other.comm, other.pair[1])
            and self.pair[0] in (ANY, other.pair[0])
            and tag_matches(self.tag, other.tag)
        )


#: A channel, and whether this is its receiving end. For collectives that is always False.
ChannelEnd = tuple[Channel, bool]
