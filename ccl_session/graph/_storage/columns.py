"""How vertex IDs are written in Parquet columns.

Integers and strings are written as such, and UUIDs as their usual text. In any other graph each ID
is JSON text: a tuple is an array, and bytes, a UUID or a frozenset is an object with the one key
"bytes", "uuid" or "set".
"""

from __future__ import annotations

import json
from collections.abc import Hashable
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

from ccl_session.graph._partition.encoding import decode_id, encode_id
from ccl_session.graph._partition.ids import IdType


def choose_form(id_type: IdType, ids: pd.Series) -> str:
    """Name the form that these IDs need, or raise ``TypeError`` if they cannot be stored."""
    if not id_type.is_encoded:
        return "string" if id_type.is_text else "integer"
    values = id_type.to_objects(ids)
    for value in values if id_type.table else ():
        try:
            encode_id(value)
        except TypeError:
            raise TypeError(
                f"the graph cannot be saved, because vertex {value!r} is not a finite number, a "
                "string, bytes, a UUID, or a tuple or frozenset of those; relabel the vertices"
            ) from None
    return "uuid" if all(isinstance(value, UUID) for value in values) else "json"


def to_column(ids: pd.Series, id_type: IdType, form: str) -> pa.Array:
    """Convert IDs from the type that the ranks work in."""
    if form == "integer":
        return pa.array(ids.to_numpy(getattr(id_type.dtype, "numpy_dtype", id_type.dtype)))
    if form == "string":
        return pa.chunked_array(pa.array(ids, pa.large_string())).combine_chunks()
    write = str if form == "uuid" else _to_json
    return pa.array(map(write, id_type.to_objects(ids)), pa.large_string())


def from_column(column: pa.ChunkedArray, id_type: IdType, form: str) -> pd.Series:
    """Undo ``to_column``."""
    if form == "integer":
        return pd.Series(column.to_numpy(), copy=False)
    if form == "string":
        return id_type.convert(pd.Series(pd.arrays.ArrowExtensionArray(column)))
    coded = column.combine_chunks().dictionary_encode()
    read = UUID if form == "uuid" else _from_json
    distinct = pd.Series(list(map(read, coded.dictionary.to_pylist())), dtype=object)
    return id_type.convert(distinct).take(coded.indices.to_numpy())


def dtype_name(dtype: Any) -> str:
    """Return a name from which pandas makes the same type. ``str`` confuses those of strings."""
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_string(dtype.pyarrow_dtype):
        return "utf8[pyarrow]"
    return f"string[{dtype.storage}]" if str(dtype) == "string" else str(dtype)


def id_type_of(form: str, dtype: str) -> IdType:
    if form in ("uuid", "json"):
        return IdType(np.dtype(object))
    found = pd.api.types.pandas_dtype(dtype)
    # Before pandas 3, "str" is NumPy's type.
    return IdType(
        pd.StringDtype("pyarrow") if form == "string" and isinstance(found, np.dtype) else found
    )


def _to_json(value: Hashable) -> str:
    # Decoding turns subclasses and NumPy's numbers into the plain types.
    return json.dumps(decode_id(encode_id(value)), default=_as_object)


def _as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, frozenset):
        return {"set": sorted(value, key=encode_id)}
    return {"uuid": str(value)} if isinstance(value, UUID) else {"bytes": value.hex()}


def _from_json(text: str) -> Any:
    return _as_id(json.loads(text))


def _as_id(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(_as_id, value))
        case {"set": members}:
            return frozenset(map(_as_id, members))
        case {"uuid": text}:
            return UUID(text)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
    return value
