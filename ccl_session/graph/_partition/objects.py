"""Vertex IDs of any class, as a NetworkX graph may have. They are listed, and known by position."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from ccl_session.graph._partition.encoding import decode_id, encode_id

_LISTED = b"\xfe"  # No result of ``encode_id`` begins with this.

#: The tables that this process has made, by token.
_tables: weakref.WeakValueDictionary[str, ObjectTable] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Placeholder:
    """Stands on the workers for an object that no copy equals. The client unpickles the object."""

    token: str
    position: int
    hash: int
    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _original, (self.token, self.position, self.hash, self.text)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Placeholder):
            return (self.token, self.position) == (other.token, other.position)
        return self.token in _tables and _tables[self.token].originals[self.position] == other

    def __hash__(self) -> int:
        return self.hash

    def __repr__(self) -> str:
        return self.text


def _original(token: str, position: int, *description: Any) -> Hashable:
    table = _tables.get(token)
    return table.originals[position] if table else Placeholder(token, position, *description)


class ObjectTable:
    """Encodes the listed objects by their positions, and any other ID as ``encode_id`` does."""

    def __init__(self, objects: Iterable[Hashable] = ()) -> None:
        self.token = uuid.uuid4().hex
        self.originals: list[Any] = list(objects)
        with suppress(TypeError, ArithmeticError):  # So that their bytes sort as they do.
            self.originals = sorted(self.originals)
        self._portable = [
            value
            if _equals_its_copy(value)
            else Placeholder(self.token, i, hash(value), repr(value))
            for i, value in enumerate(self.originals)
        ]
        _tables[self.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_table, (self.token, self._portable)

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {value: position for position, value in enumerate(self.originals)}

    def encode(self, value: Any) -> bytes:
        position = self._positions.get(value)
        return encode_id(value) if position is None else _LISTED + position.to_bytes(4)

    def decode(self, data: bytes, original: bool = False) -> Hashable:
        """Undo ``encode``. Unless ``original``, the result is fit to be pickled."""
        if not data.startswith(_LISTED):
            return decode_id(data)
        value: Hashable = (self.originals if original else self._portable)[int.from_bytes(data[1:])]
        return value

    def make_portable(self, rows: pd.DataFrame | pd.Series) -> pd.DataFrame | pd.Series:
        """Replace the objects that need a placeholder."""
        if isinstance(rows, pd.DataFrame):
            return pd.concat([self.make_portable(column) for _, column in rows.items()], axis=1)
        if rows.dtype != object:
            return rows
        portable = dict(zip(self.originals, self._portable, strict=True))
        values = (portable.get(v, v) if pd.api.types.is_hashable(v) else v for v in rows)
        return pd.Series(np.fromiter(values, object, len(rows)), rows.index, object, rows.name)


def portable_forms(value: Hashable) -> list[Hashable]:
    """Return what may stand for an ID in a result on the workers, whichever graph it is from."""
    tables = [table for table in _tables.values() if value in table._positions]
    return [table.decode(table.encode(value)) for table in tables] or [value]


def _find_table(token: str, portable: list[Hashable]) -> ObjectTable:
    table = _tables.get(token)
    if table is None:
        table = object.__new__(ObjectTable)
        table.token, table.originals, table._portable = token, portable, portable
    return table


def _equals_its_copy(value: Hashable) -> bool:
    try:
        return cloudpickle.loads(cloudpickle.dumps(value)) in {value}
    except Exception:  # Pickling runs the user's code, which may raise anything.
        return False
