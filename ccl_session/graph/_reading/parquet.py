"""Parquet files, a row group at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ccl_session.graph._reading.columns import choose
from ccl_session.graph._reading.dialect import Row
from ccl_session.graph._reading.errors import ParseError
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.values import Block


@contextmanager
def _opened(stream: IO[bytes]) -> Iterator[pq.ParquetFile]:
    try:
        yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise ParseError(f"the Parquet data is damaged or cut off: {error}", None) from None


def describe(stream: IO[bytes], options: Options) -> tuple[Row, dict[str, int], int]:
    """Give the names, the position of each role, and the number of row groups."""
    with _opened(stream) as file:
        names, types = file.schema_arrow.names, file.schema_arrow.types
    columns = choose(names, len(names), options, None)
    for role, at in columns.items():
        if names.count(names[at]) > 1:
            raise ParseError(f"several columns have the name {names[at]!r}", None)
        if _plain_type(types[at], role) is None:
            cause = f"the {role} column {names[at]!r} holds {types[at]}, not numbers or strings"
            raise ParseError(cause, None)
    return Row(0, names), columns, file.num_row_groups


def row_groups(
    stream: IO[bytes], groups: range, names: Mapping[str, str]
) -> Iterator[pa.RecordBatch]:
    """Yield these groups, with a column for each role."""
    with _opened(stream) as file:
        for group in groups:
            table = file.read_row_group(group, list(names.values()), use_threads=False)
            yield pa.record_batch({role: _plain(table[name], role) for role, name in names.items()})


def as_block(batch: pa.RecordBatch) -> Block:
    return Block({role: batch[role] for role in batch.schema.names}, len(batch))


def _plain_type(kind: pa.DataType, role: str) -> pa.DataType | None:
    types = pa.types
    if types.is_dictionary(kind):
        return _plain_type(kind.value_type, role)
    if str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        return pa.large_string()
    if types.is_floating(kind) or types.is_null(kind):
        return pa.float64() if role == "weight" or kind != pa.float32() else kind
    if role == "weight":
        is_number = types.is_integer(kind) or types.is_decimal(kind) or types.is_boolean(kind)
        return pa.float64() if is_number else None
    if types.is_integer(kind) or (types.is_decimal(kind) and kind.scale == 0):
        return kind if kind == pa.uint64() else pa.int64()
    return None


def _plain(column: pa.ChunkedArray, role: str) -> pa.Array:
    is_lossy = role == "weight" and pa.types.is_integer(column.type)
    try:
        return column.cast(_plain_type(column.type, role), safe=not is_lossy).combine_chunks()
    except pa.ArrowInvalid as error:
        cause = f"the {role} column's {column.type} values cannot be used: {error}"
        raise ParseError(cause, None) from None
