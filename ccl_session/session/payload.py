"""Pickles a job's function and arguments once for all ranks.

Futures, ``PerRank`` values and Shards become placeholders, which each rank fills in by itself.
"""

from __future__ import annotations

import functools
import io
import linecache
import marshal
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import cloudpickle
from distributed import Future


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


class DistributedArgument(ABC):
    """A job argument of which each rank already holds its part: the base of ``Shards``."""

    @abstractmethod
    def _locate(self, session_id: str) -> tuple[str, Sequence[Future[Any]]]:
        """Return its key on the ranks, and for each rank a future to wait for, if need be."""


@dataclass
class Payload:
    """A pickled job, with what the client must keep alive until the job ends."""

    shared: bytes = b""
    #: Each rank's pickled ``PerRank`` values, if there are any.
    by_rank: list[bytes] | None = None
    #: The futures that each rank needs, by key.
    inputs: list[dict[Any, Future[Any]]] = field(default_factory=list)
    #: Must outlive the job, as dropping them frees their data.
    distributed: list[DistributedArgument] = field(default_factory=list)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles for one rank, or with ``rank=None`` for all of them."""

    def __init__(self, payload: Payload, session_id: str, rank: int | None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._payload, self._session_id, self._rank = payload, session_id, rank
        self.per_rank: list[PerRank] = []

    def pickle(self, obj: object) -> bytes:
        self.dump(obj)
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        payload, rank = self._payload, self._rank
        if isinstance(obj, CodeType):
            # cloudpickle drops the file's name, which errors need to show the user's line.
            return _load_code, (marshal.dumps(obj), _cell_source(obj.co_filename))
        if isinstance(obj, Future):
            for inputs in payload.inputs if rank is None else [payload.inputs[rank]]:
                inputs[obj.key] = obj
            return _fill, ("input", obj.key)
        if isinstance(obj, DistributedArgument):
            key, arriving = obj._locate(self._session_id)
            payload.distributed.append(obj)
            for inputs, future in zip(payload.inputs, arriving, strict=False):
                inputs[future.key] = future
            return _fill, ("distributed", key)
        if isinstance(obj, PerRank):
            if len(obj.values) != len(payload.inputs):
                raise ValueError(
                    f"PerRank has {len(obj.values)} values for {len(payload.inputs)} ranks"
                )
            if rank is not None:
                return _same, (obj.values[rank],)
            self.per_rank.append(obj)
            return _fill, ("per-rank", len(self.per_rank) - 1)
        return super().reducer_override(obj)


def pack(session_id: str, size: int, call: object) -> Payload:
    payload = Payload(inputs=[{} for _ in range(size)])
    pickler = _Pickler(payload, session_id, None)
    payload.shared = pickler.pickle(call)
    if pickler.per_rank:
        payload.by_rank = [
            _Pickler(payload, session_id, rank).pickle(
                [arg.values[rank] for arg in pickler.per_rank]
            )
            for rank in range(size)
        ]
    return payload


_fillers: ContextVar[dict[str, Callable[[Any], Any]]] = ContextVar("fillers")


def unpack(
    shared: bytes, own: bytes | None, inputs: Mapping[Any, Any], local_part: Callable[[str], Any]
) -> Any:
    """Unpickle a job on one rank, given the values of its futures and its part of any Shards."""
    values = functools.cache(lambda: pickle.loads(own or b"")) if own else list
    fillers = {
        "input": inputs.__getitem__,
        "distributed": local_part,
        "per-rank": lambda index: values()[index],
    }
    token = _fillers.set(fillers)
    try:
        return pickle.loads(shared)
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
