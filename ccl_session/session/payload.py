"""Pickles a job's function and arguments once for all ranks.

Futures, ``PerRank`` values and Shards become placeholders, which each rank fills in by itself.
"""

from __future__ import annotations

import functools
import linecache
import marshal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeAlias

import cloudpickle
from distributed import Future

from ccl_session.session.pickled import Pickled

GridShape: TypeAlias = tuple[int, int]


class PerRank:
    """A job argument with one value for each rank.

    It may sit anywhere inside a job's arguments. Each rank is sent only its own value.

    Parameters
    ----------
    values : iterable
        One value for each rank, in rank order. They may be or contain futures. A job refuses
        another number of values with a ``ValueError``.

    Attributes
    ----------
    values : list
        The values.

    Examples
    --------
    >>> from ccl_session import PerRank
    >>> comms.run(lambda handle, word: word.upper(), PerRank(["a", "b", "c", "d"]))
    ['A', 'B', 'C', 'D']
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = list(values)

    def __repr__(self) -> str:
        return f"<PerRank of {len(self.values)} values>"


class PerRankOfGrid(PerRank):
    """A ``PerRank`` whose values follow from the grid, so that it fits any grid of a retry."""

    def __init__(self, values: Iterable[Any], value_at: Callable[[GridShape, int], Any]) -> None:
        super().__init__(values)
        #: Gives a rank's value, on that rank.
        self.value_at = value_at


class DistributedArgument(ABC):
    """A job argument of which each rank already holds its part: the base of ``Shards``."""

    @abstractmethod
    def _key_in(self, session_id: str) -> str:
        """Return its key on the ranks, or raise if a job of this session cannot use it."""

    @abstractmethod
    def _arriving(self) -> Sequence[Future[Any]]:
        """Place it again if a recovery has lost it, and return each rank's future of that."""

    def _conflict_with(self, other: DistributedArgument) -> str | None:
        """Say why a job that takes both may no longer get the rows that it relies on."""
        return None


@dataclass
class Payload:
    """A pickled job, with what the client must keep alive until the job ends."""

    session_id: str
    size: int
    #: Whether the job may be run again, on a grid of another size.
    may_be_retried: bool
    shared: Pickled = field(init=False)
    #: Each rank's pickled ``PerRank`` values, if there are any.
    by_rank: list[Pickled] | None = None
    #: The futures among the arguments, by rank or None for all ranks, and then by key.
    futures: dict[int | None, dict[Any, Future[Any]]] = field(default_factory=dict)
    #: Emptied once their values are pickled.
    per_rank: list[PerRank] = field(default_factory=list)
    #: By key. They must outlive the job, as dropping them frees their data.
    distributed: dict[str, DistributedArgument] = field(default_factory=dict)

    def inputs(self, size: int) -> list[dict[Any, Future[Any]]]:
        """Return the futures that each rank must wait for in an attempt, by key."""
        inputs = [self.futures.get(None, {}) | self.futures.get(rank, {}) for rank in range(size)]
        for argument in self.distributed.values():
            for own, future in zip(inputs, argument._arriving(), strict=False):
                own[future.key] = future
        return inputs


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles for one rank, or with ``rank=None`` for all of them."""

    def __init__(self, payload: Payload, rank: int | None, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._payload, self._rank = payload, rank

    def reducer_override(self, obj: Any) -> Any:
        payload, rank = self._payload, self._rank
        if isinstance(obj, CodeType):
            # cloudpickle drops the file's name, which errors need to show the user's line.
            return _load_code, (marshal.dumps(obj), _cell_source(obj.co_filename))
        if isinstance(obj, Future):
            payload.futures.setdefault(rank, {})[obj.key] = obj
            return _fill, ("input", obj.key)
        if isinstance(obj, DistributedArgument):
            key = obj._key_in(payload.session_id)
            payload.distributed[key] = obj
            return _fill, ("distributed", key)
        if isinstance(obj, PerRankOfGrid) and payload.may_be_retried:
            return _fill, ("of-grid", obj.value_at)
        if isinstance(obj, PerRank):
            if len(obj.values) != payload.size:
                raise ValueError(f"PerRank has {len(obj.values)} values for {payload.size} ranks")
            if rank is not None:
                return _same, (obj.values[rank],)
            payload.per_rank.append(obj)
            return _fill, ("per-rank", len(payload.per_rank) - 1)
        return super().reducer_override(obj)


def pack(session_id: str, size: int, call: object, may_be_retried: bool = False) -> Payload:
    """Pickle a job as it is now. Every attempt gets these same arguments."""
    payload = Payload(session_id, size, may_be_retried)

    def pickle_for(rank: int | None, obj: object) -> Pickled:
        return Pickled.of(obj, copy=True, pickler=functools.partial(_Pickler, payload, rank))

    payload.shared = pickle_for(None, call)
    if payload.per_rank:
        payload.by_rank = [
            pickle_for(rank, [arg.values[rank] for arg in payload.per_rank]) for rank in range(size)
        ]
        payload.per_rank.clear()
    return payload


_fillers: ContextVar[dict[str, Callable[[Any], Any]]] = ContextVar("fillers")


def unpack(
    shared: Pickled,
    own: Pickled | None,
    place: tuple[GridShape, int],
    inputs: Mapping[Any, Any],
    local_part: Callable[[str], Any],
) -> Any:
    """Unpickle a job on one rank, given its grid and rank, its futures' values and its Shards."""
    for part in filter(None, (shared, own)):
        part.require_received("this worker", "the job's arguments")
    values = functools.cache(own.load) if own else list
    fillers = {
        "input": inputs.__getitem__,
        "distributed": local_part,
        "per-rank": lambda index: values()[index],
        "of-grid": lambda value_at: value_at(*place),
    }
    token = _fillers.set(fillers)
    try:
        return shared.load()
    finally:
        _fillers.reset(token)


def _fill(kind: str, key: Any) -> Any:
    return _fillers.get()[kind](key)


def _cell_source(file: str) -> list[str] | None:
    """Return the lines of a notebook's cell, which a worker cannot read from any file."""
    entry: Any = linecache.cache.get(file, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def _load_code(data: bytes, lines: list[str] | None) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines is not None:
        linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code


def _same(value: Any) -> Any:
    return value
