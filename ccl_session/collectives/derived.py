"""The communicators that jobs make with ``split``, ``dup`` and ``group``: their cache and rebuild.

Only its members take part in creating or freeing one, and both calls are recorded. So either all
members have it, or the job's records differ and the communicators are rebuilt, which drops those
that some member lacks. A cache hit therefore needs no communication.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

from ccl_session.collectives import objects
from ccl_session.collectives.channels import Channel
from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.collectives.dispatch import as_integer
from ccl_session.collectives.flight_recorder import fingerprint
from ccl_session.collectives.recorder import Call, Signature
from ccl_session.errors import CollectiveMismatchError

_C = TypeVar("_C")
_SHOWN_RANKS = 8


class _Recipe(NamedTuple):
    """How to create a communicator from its parent."""

    call_name: str
    name_suffix: str
    label_suffix: str
    #: The members, as ranks of the parent.
    members: Iterable[int]
    #: The call to record, if it is a collective of the parent.
    signature: Signature | None = None


class DerivedCommunicators(Generic[_C]):
    """All that has been derived, in any number of steps, from one of the handle's communicators.

    None of them depends on its parent, which may be freed first. ``wrap`` makes the public object
    for a core. Threads may derive from different parents at the same time.
    """

    def __init__(self, root: CommunicatorCore, wrap: Callable[[CommunicatorCore], _C]) -> None:
        self._root, self._wrap = root, wrap
        self._made: dict[Hashable, tuple[CommunicatorCore, _C]] = {}
        #: For each parent's name, the number in the name of this rank's latest split.
        self._last_split: Counter[str] = Counter()

    def dup(self, parent: CommunicatorCore, name: str) -> _C:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        shown = str.__repr__(name)
        suffix, signature = f".dup({shown})", parent.signature("dup", name=shown)
        return self._get(
            parent, name, _Recipe("dup", suffix, suffix, range(parent.size), signature)
        )

    def group(self, parent: CommunicatorCore, ranks: Iterable[int]) -> _C:
        if not isinstance(ranks, Iterable):
            raise TypeError(f"ranks must be a sequence of integers, not {ranks!r}")
        members = tuple(parent.parse_rank(f"ranks[{i}]", rank) for i, rank in enumerate(ranks))
        if len(set(members)) < len(members):
            raise ValueError(f"ranks={list(members)} names a rank twice")
        if parent.rank not in members:
            raise ValueError(
                f"rank {parent.rank} of {parent.name} is not in ranks={list(members)}; "
                "only the members of a group call group"
            )
        shown = ", ".join(map(str, members[:_SHOWN_RANKS]))
        if len(members) > _SHOWN_RANKS:
            shown += f", ... #{fingerprint(members):x}"
        suffix = f".group([{shown}])"
        return self._get(parent, members, _Recipe("group", suffix, suffix, members))

    def split(self, parent: CommunicatorCore, color: int | None, key: int) -> _C | None:
        color = None if color is None else as_integer("color", color)
        mine = [
            color is not None,
            color or 0,
            as_integer("key", key),
            self._last_split[parent.name],
        ]
        joins, colors, keys, numbers = parent.call_composite(
            parent.signature("split.colors"),
            lambda call: objects.gather_integers(parent, call, mine).T.tolist(),
        )
        if color is None:
            return None
        order = sorted(range(parent.size), key=lambda rank: (colors[rank], keys[rank]))
        table = tuple((colors[rank], rank) for rank in order if joins[rank])
        number = max(numbers) + 1
        if (parent.name, table) not in self._made:
            self._last_split[parent.name] = number
        members = [rank for theirs, rank in table if theirs == color]
        suffix = f".split{number}"
        return self._get(parent, table, _Recipe("split", f"{suffix}[{color}]", suffix, members))

    def free(self, comm: CommunicatorCore) -> None:
        if comm is self._root:
            raise ValueError(
                f"{comm.name} belongs to the session; free is for what split, dup and group return"
            )
        key = next((key for key, (core, _) in self._made.copy().items() if core is comm), None)
        if key is not None:
            _free(comm)
            del self._made[key]
            comm.retire("has been freed")

    def rebuild(self) -> None:
        """Create again, from the rebuilt root, each communicator that all of its members have."""
        comm = self._root
        names = [core.name for core, _ in self._made.values()]
        holders = Counter(
            name for held in objects.allgather_object(comm, True, names) for name in held
        )
        # All ranks go in the order of the names, so that none waits for a rank that waits for it.
        for key, (core, _) in sorted(self._made.items(), key=lambda item: item[1][0].name):
            if holders[core.name] == core.size:
                signature = comm.creation_signature("rebuild", core.name, core.ranks)
                core.bind(comm.create_group(signature, core.ranks))
            else:
                del self._made[key]
                core.retire("was lost with the job that made or freed it; make it again")

    def _get(self, parent: CommunicatorCore, arguments: Hashable, recipe: _Recipe) -> _C:
        parent.raise_if_aborted()
        key = parent.name, arguments
        if key not in self._made:
            name, label = parent.name + recipe.name_suffix, parent.label + recipe.label_suffix
            ranks = tuple(parent.ranks[rank] for rank in recipe.members)
            signature = recipe.signature or parent.creation_signature(recipe.call_name, name, ranks)
            group = parent.create_group(signature, ranks)
            core = CommunicatorCore(parent.context, name, label, group)
            self._made[key] = core, self._wrap(core)
        return self._made[key][1]


def _free(comm: CommunicatorCore) -> None:
    """Free the group, unless a message is left, which the next one of this name would receive."""
    mine = pickle.dumps(comm.context.recorder.message_balance(comm.name))

    def rounds(call: Call) -> dict[Channel, int]:
        balance: Counter[Channel] = Counter()
        for part in objects.allgather_bytes(comm, call, mine):
            balance.update(pickle.loads(part))
        unmatched = {channel: count for channel, count in balance.items() if count}
        if not unmatched:
            comm.group.free(call)
        return unmatched

    if unmatched := comm.call_composite(comm.signature("free"), rounds):
        lines = (
            f"  {channel}: {abs(count)} {'not received' if count > 0 else 'not sent'}"
            for channel, count in unmatched.items()
        )
        raise CollectiveMismatchError(
            "\n".join([f"{comm.name} was not freed, as its messages do not match:", *lines])
        )
