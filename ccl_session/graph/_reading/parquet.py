"""Parquet files, a row group at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ccl_session.graph._reading.columns import choose
from ccl_session.graph._reading.dialect import Row
from ccl_session.graph._reading.errors import ParseError
from ccl_session.graph._reading.options import Options


@contextmanager
def _opened(stream: IO[bytes]) -> Iterator[pq.ParquetFile]:
    try:
        yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise ParseError(f"the Parquet data is damaged or cut off: {error}", None) from None


def describe(stream: IO[bytes], options: Options) -> tuple[Row, dict[str, int], int]:
    """Give the names, the position of each role, and the number of row groups."""
    with _opened(stream) as file:
        names = file.schema_arrow.names
    columns = choose(names, len(names), options, None)
    if repeated := [names[at] for at in columns.values() if names.count(names[at]) > 1]:
        raise ParseError(f"several columns have the name {repeated[0]!r}", None)
    return Row(0, names), columns, file.num_row_groups


def row_groups(
    stream: IO[bytes], groups: range, names: Mapping[str, str]
) -> Iterator[pa.RecordBatch]:
    """Yield these groups, with a column for each role."""
    with _opened(stream) as file:
        for group in groups:
            table = file.read_row_group(group, list(names.values()), use_threads=False)
            yield pa.record_batch({role: _plain(table, name, role) for role, name in names.items()})


def _plain(table: pa.Table, name: str, role: str) -> pa.Array:
    """Convert a column to strings, or to numbers of 64 bits."""
    column, is_weight = table[name], role == "weight"
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    cause = f"the {role} column {name!r} holds {kind}"
    if re.fullmatch("(large_)?(string|binary)(_view)?", str(kind)):
        plain = pa.large_string()
    elif not re.match("u?int|(half)?float|double|decimal|null" + "|bool" * is_weight, str(kind)):
        raise ParseError(f"{cause}, not numbers or strings", None)
    elif kind in (pa.uint64(), pa.float32()) and not is_weight:  # Their IDs have other limits.
        plain = kind
    else:
        plain = pa.float64() if is_weight or pa.types.is_floating(kind) else pa.int64()
    try:
        return column.cast(plain, safe=plain != pa.float64()).combine_chunks()
    except pa.ArrowInvalid as error:
        raise ParseError(f"{cause}, which cannot be used: {error}", None) from None
