"""The user's vertex IDs: their type and their exchange. Only integers ever leave the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_session import Communicator
from ccl_session._common.arrays import Array
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._partition.encoding import decode_id, encode_id, tuple_parts
from ccl_session.graph._partition.objects import ObjectTable

_TEXT = pd.StringDtype("pyarrow")
_ENCODED = pd.ArrowDtype(pa.large_binary())
_ARROW_UUID = "extension<arrow.uuid>"
_RULE = "vertex IDs must be all integers or all strings, or else all UUIDs or all tuples"

Ids: TypeAlias = Any
"""IDs from ``IdType.to_array``: a Series of strings or bytes, or an array of integers."""
Column: TypeAlias = list[pd.Series]
"""A rank's rows of a column. Only plain numbers may be in more than one piece."""


@dataclass(frozen=True)
class IdType:
    """A graph's ID type. Results use ``dtype``, and ranks int64, uint64 or Arrow strings.

    With the dtype ``object``, the ranks work on the IDs' encodings, as Arrow bytes.
    """

    dtype: Any
    table: ObjectTable | None = None

    @property
    def is_text(self) -> bool:
        """Whether the ranks have the IDs as a Series of strings or bytes."""
        return not pd.api.types.is_integer_dtype(self.dtype)

    @property
    def is_encoded(self) -> bool:
        return bool(self.dtype == np.dtype(object))

    @property
    def integer_dtype(self) -> str:
        """The type that the ranks work in, unless ``is_text``."""
        return "uint64" if self.dtype.kind == "u" else "int64"

    def convert(self, ids: pd.Series) -> pd.Series:
        """Convert IDs to the type that the ranks work in, unless they have it."""
        if self.is_encoded:
            return ids if ids.dtype == _ENCODED else _encoded(ids, self.table)
        if self.is_text:
            return ids.astype(_TEXT)
        return ids.astype(self.integer_dtype)

    def to_array(self, ids: pd.Series, xp: Any) -> Ids:
        """Like ``convert``, but give integers as an array of ``xp``."""
        if self.is_text:
            return self.convert(ids)
        # Narrow integers are widened after they are copied to a GPU.
        is_plain = isinstance(ids.dtype, np.dtype) and ids.dtype.kind in "iu"
        values = xp.asarray((ids if is_plain else self.convert(ids)).to_numpy())
        return values.astype(self.integer_dtype, copy=False)

    def invalid_ids(self, ids: pd.Index) -> list[object]:
        """Return those of the user's IDs that this type cannot hold."""
        if (
            ids.dtype == (_ENCODED if self.is_encoded else self.dtype)
            and not ids.to_flat_index().hasnans
        ):
            return []
        if self.is_encoded:
            return [value for value in ids.tolist() if not self.can_encode(value)]
        if self.is_text:
            return [value for value in ids.tolist() if not isinstance(value, str)]
        low, high = _limits(self.dtype)
        return [
            value
            for value in ids.tolist()
            if isinstance(value, bool)
            or not (isinstance(value, int | np.integer) and low <= int(value) <= high)
        ]

    def to_output(self, ids: pd.Series, nullable: bool = False) -> Any:
        """Convert IDs back to ``dtype``, as a column for a result."""
        if self.is_encoded:
            values = self._decoded(self.convert(ids), original=False)
            return pd.arrays.NumpyExtensionArray(values) if nullable else values
        shown = ids.astype(self.dtype).array
        if isinstance(self.dtype, np.dtype):
            return pd.array(shown.to_numpy()) if nullable else shown.to_numpy()
        return shown

    def to_objects(self, ids: pd.Series) -> Array:
        """Convert IDs back to an array of objects. On the client, they are the user's own."""
        return self._decoded(ids, original=True) if self.is_encoded else ids.to_numpy(object)

    def _decoded(self, ids: pd.Series, original: bool) -> Array:
        codes, table = pa.array(ids).to_pylist(), self.table
        values = (
            (table.decode(code, original) for code in codes) if table else map(decode_id, codes)
        )
        return np.fromiter(values, object, len(ids))

    def can_encode(self, value: object) -> bool:
        try:
            (self.table.encode if self.table else encode_id)(value)
        except TypeError:
            return False
        return True


def _encoded(ids: pd.Series, table: ObjectTable | None = None) -> pd.Series:
    encode = cache(table.encode if table else encode_id)
    return pd.Series(pa.array(map(encode, ids.tolist()), pa.large_binary()), ids.index, _ENCODED)


def tuples_of(columns: Sequence[tuple[str, pd.Series]]) -> pd.Series:
    """Return the encoded IDs that are the tuples of these named columns' values."""
    members = []
    for name, column in columns:
        if _has_nulls(column):
            raise ValueError(f"there is a null vertex ID in {name}")
        _refuse_rounded_integers(name, column)
        try:
            if column.dtype.kind in "iuf":
                codes, distinct = pd.factorize(column)
                members.append(pa.array(_encoded(pd.Series(distinct))).take(codes))
            else:
                members.append(pa.array(_encoded(column)))
        except TypeError as error:
            raise TypeError(f"in {name}, {error}") from None
    parts = [*tuple_parts(members), b""]  # The last is the separator.
    parts = [pa.scalar(p, pa.large_binary()) if isinstance(p, bytes) else p for p in parts]
    return pd.Series(pc.binary_join_element_wise(*parts), dtype=_ENCODED)


def _refuse_rounded_integers(name: str, column: pd.Series) -> None:
    """Integers become floats beside a partition of another type, and distinct ones may merge."""
    if column.dtype.kind == "f":
        bits = np.finfo(getattr(column.dtype, "numpy_dtype", column.dtype)).nmant + 1
        if (column.abs() >= 2.0**bits).any():
            raise ValueError(
                f"{name} has floats of 2**{bits} or more, which may be rounded integers; "
                "give it one integer type, in every partition"
            )


@dataclass(frozen=True)
class _ColumnInfo:
    """One rank's description of one column of IDs."""

    name: str
    dtype: Any
    rows: int
    kind: str | None = None  # "integers", "strings", "UUIDs" or "tuples".
    is_typed: bool = True  # False for Python integers, which ``dtype`` may be unable to hold.


def normalize_dtype(column: pd.Series) -> pd.Series:
    """Convert sparse, string-view and byte-swapped columns, which pandas supports only in part."""
    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        return column.sparse.to_dense()
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_string_view(dtype.pyarrow_dtype):
        return pd.Series(pa.array(column).cast(pa.large_string()), column.index, _TEXT)
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return column.astype(dtype.newbyteorder("="))
    return column


def common_id_type(world: Communicator, columns: Mapping[str, Column]) -> IdType:
    """Choose a type that holds every rank's IDs, preferring that of the earliest column."""
    # Check for nulls first, as one null turns a whole column of integers into floats.
    nulls = [name for name, ids in columns.items() if any(map(_has_nulls, ids))]
    raise_on_all_ranks(
        world, ValueError(f"there is a null vertex ID in {nulls[0]}") if nulls else None
    )
    infos, error = [], None
    try:
        infos = [_inspect_column(name, ids[0]) for name, ids in columns.items()]
    except TypeError as found:
        error = found
    raise_on_all_ranks(world, error)
    all_infos = [info for theirs in world.allgather_object(infos) for info in theirs]
    filled = [info for info in all_infos if info.rows]
    if not filled:
        return IdType(next((s.dtype for s in all_infos if s.dtype is not None), np.dtype("int64")))
    first = next((info for info in filled if info.kind != "integers"), None)
    if first:
        for other in filled:
            if other.kind != first.kind:
                raise TypeError(
                    f"{_RULE}, but there are {first.kind} in {first.name} and {other.kind} in "
                    f"{other.name}"
                )
        return IdType(first.dtype)
    if all(info.is_typed and info.dtype == filled[0].dtype for info in filled):
        return IdType(filled[0].dtype)
    own = [_decoded(ids) for column in columns.values() for ids in column if len(ids)]
    extremes = [int(bound) for ids in own for bound in (ids.min(), ids.max())]
    bounds = [bound for theirs in world.allgather_object(extremes) for bound in theirs]
    low, high = min(bounds), max(bounds)
    in_order = [info.dtype for name in columns for info in filled if info.name == name]
    for dtype in [*in_order, np.dtype("int64"), np.dtype("uint64")]:
        least, most = _limits(dtype)
        if least <= low and high <= most:
            return IdType(dtype)
    raise ValueError(f"vertex IDs run from {low} to {high}, which no 64-bit integer type holds")


def _has_nulls(ids: pd.Series) -> bool:
    is_plain = isinstance(ids.dtype, np.dtype) and ids.dtype.kind in "iu"
    return not is_plain and bool(ids.isna().any())


def _decoded(ids: pd.Series) -> pd.Series:
    if isinstance(ids.dtype, pd.CategoricalDtype):
        return ids.astype(ids.dtype.categories.dtype)
    if isinstance(ids.dtype, pd.ArrowDtype) and pa.types.is_dictionary(ids.dtype.pyarrow_dtype):
        return ids.astype(pd.ArrowDtype(ids.dtype.pyarrow_dtype.value_type))
    return ids


def _inspect_column(name: str, ids: pd.Series) -> _ColumnInfo:
    ids = _decoded(ids)
    if isinstance(ids.dtype, pd.ArrowDtype) and str(ids.dtype.pyarrow_dtype) == _ARROW_UUID:
        return _ColumnInfo(name, np.dtype(object), len(ids), "UUIDs")
    kind, untyped = pd.api.types.infer_dtype(ids), pd.api.types.is_object_dtype(ids.dtype)
    if kind == "string" or (not untyped and pd.api.types.is_string_dtype(ids.dtype)):
        return _ColumnInfo(name, _TEXT if untyped else ids.dtype, len(ids), "strings")
    if kind == "integer":
        dtype = np.dtype("int64") if untyped else ids.dtype
        return _ColumnInfo(name, dtype, len(ids), "integers", is_typed=not untyped)
    if len(ids):
        classes = set(map(type, ids.to_numpy())) if untyped else {ids.dtype.type}
        for base, plural in (UUID, "UUIDs"), (tuple, "tuples"):
            if all(issubclass(found, base) for found in classes):
                return _ColumnInfo(name, np.dtype(object), len(ids), plural)
        found = f"{kind} objects" if untyped else ids.dtype
        raise TypeError(f"{_RULE}, not {found} as in {name}")
    return _ColumnInfo(name, None, 0)


def _limits(dtype: Any) -> tuple[int, int]:
    limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    return limits.min, limits.max


def as_uint64(ids: Ids) -> Array:
    """Return integers' bits, or strings' hashes, which are the same in every process."""
    if isinstance(ids, pd.Series):
        return pd.util.hash_array(ids.to_numpy(object), categorize=False)
    return ids.view("uint64")


def exchange_ids(comm: Communicator, ids: Ids, counts: Sequence[int]) -> Ids:
    """Run ``alltoallv`` on IDs. Strings are not padded to the longest one's length."""
    if comm.size == 1:
        return ids
    if not isinstance(ids, pd.Series):
        return comm.alltoallv(ids, counts)[0]
    kind, dtype = (
        (pa.large_binary(), _ENCODED) if ids.dtype == _ENCODED else (pa.large_string(), _TEXT)
    )
    chunks = pa.chunked_array(pa.array(ids, kind))
    text = pa.concat_arrays([pa.array([], kind), *chunks.chunks])
    offsets = np.frombuffer(text.buffers()[1], "int64", len(text) + 1)
    characters = np.frombuffer(text.buffers()[2] or b"", "uint8", offsets[-1])
    lengths, _ = comm.alltoallv(np.diff(offsets), counts)
    characters, _ = comm.alltoallv(characters, np.diff(offsets[np.cumsum([0, *counts])]).tolist())
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(characters)]
    return pd.Series(pa.Array.from_buffers(kind, len(lengths), buffers), dtype=dtype)
