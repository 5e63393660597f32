"""Parquet files, a row group at a time."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from ccl_session.graph._reading.arrays import is_text, joined
from ccl_session.graph._reading.columns import Columns, choose
from ccl_session.graph._reading.files import File
from ccl_session.graph._reading.flaws import Flaw
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.source import Block, Declared, Rows

_ROW_BYTES = 16


def is_parquet(file: File) -> bool:
    if file.compression or file.size < 8:
        return False
    with file.open() as stream:
        lead = stream.read(5)
        stream.seek(-5, os.SEEK_END)
        # Text may begin with PAR1 too, but has no page header after it and no NUL.
        return lead == b"PAR1\x15" or (lead[:4], stream.read(5)) == (b"PAR1", b"\0PAR1")


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        try:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
        except (pa.ArrowException, OSError) as error:
            raise Flaw(f"the Parquet data is damaged or cut off: {error}") from None


@dataclass(frozen=True)
class ParquetSource:
    """A part is a range of row groups."""

    file: File
    columns: Columns
    names: tuple[str, ...]
    group_rows: tuple[int, ...]
    declared: Declared = field(default_factory=Declared)
    first_line: int = 0
    sep: None = None

    @classmethod
    def of(cls, file: File, options: Options) -> ParquetSource:
        with _opened(file) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
            rows = tuple(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))
        columns = choose(schema.names, len(schema), options)
        for role, position in columns.positions:
            column = schema.field(position)
            if schema.names.count(column.name) > 1:
                raise Flaw(f"several columns have the name {column.name!r}")
            if _plain_type(column.type, role) is None:
                wanted = "numbers" if role == "weight" else "integers or strings"
                raise Flaw(f"the {role} column {column.name!r} holds {column.type}, not {wanted}")
        return cls(file, columns, tuple(schema.names), rows)

    def parts(self, workers: int, block_bytes: int) -> list[range]:
        most = min(block_bytes / _ROW_BYTES, sum(self.group_rows) / workers)
        parts, start, rows = [], 0, 0
        for stop, count in enumerate(self.group_rows, 1):
            rows += count
            if rows >= most or stop == len(self.group_rows):
                parts.append(range(start, stop))
                start, rows = stop, 0
        return parts or [range(0)]

    def blocks(self, part: range, block_bytes: int) -> Iterator[Block]:
        names = {role: self.names[position] for role, position in self.columns.positions}
        with _opened(self.file) as parquet:
            for group in part:
                table = parquet.read_row_group(group, list(names.values()), use_threads=False)
                columns = {role: _plain(table[name], role) for role, name in names.items()}
                yield Block(group, len(table), _digest(columns), partial(Rows, columns))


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
    if types.is_decimal(kind) and kind.scale == 0:
        return pa.int64()
    if types.is_integer(kind):
        return kind if kind == pa.uint64() else pa.int64()
    return None


def _plain(column: pa.ChunkedArray, role: str) -> pa.Array:
    is_lossy = role == "weight" and pa.types.is_integer(column.type)
    try:
        return column.cast(_plain_type(column.type, role), safe=not is_lossy).combine_chunks()
    except pa.ArrowInvalid as error:
        raise Flaw(f"the {role} column's {column.type} values cannot be used: {error}") from None


def _digest(columns: dict[str, pa.Array]) -> int:
    digest = 0
    for column in columns.values():
        values = column.drop_null()
        content = joined(values, "\0") if is_text(values) else values.to_numpy()
        digest = zlib.crc32(content, digest)
    return digest
