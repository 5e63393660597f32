"""The workers' tasks: reading a part of a file in blocks, and converting it to a frame."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice, pairwise
from typing import IO, Any, NamedTuple
from zlib import crc32

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_session.graph._reading import parquet
from ccl_session.graph._reading.dialect import Dialect, without_attributes
from ccl_session.graph._reading.errors import ParseError
from ccl_session.graph._reading.files import MAX_LINE_BYTES, as_utf8, open_file, pieces
from ccl_session.graph._reading.layout import Layout
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.sample import is_name
from ccl_session.graph._reading.values import Block, matching, read_ids, read_weights, to_integers

_ENDS = "source", "target"
PANDAS_TYPES = {pa.large_string(): pd.StringDtype("pyarrow")}


class Report(NamedTuple):
    """What the client learns of a block. ``order`` is its place among the blocks of the file."""

    order: int
    error: ParseError | None = None
    checksum: int | None = None
    lines: int = 0
    rows: int = 0
    dropped: int = 0
    evidence: Any = None


@dataclass(frozen=True)
class Part:
    """A task's share of a file: a range of bytes, of row groups, or of the blocks of a stream."""

    layout: Layout
    share: range
    piece_bytes: int
    options: Options

    @classmethod
    def all(cls, layout: Layout, options: Options, workers: int, block_bytes: int) -> list[Part]:
        smallest, size = max(block_bytes // 16, 1), layout.size  # Smaller parts gain nothing.
        count = workers * -(-size // (workers * block_bytes))  # Every worker gets the same number.
        if not layout.dialect:
            count = max(min(count, layout.row_groups), 1)
            shares = [range(first, layout.row_groups, count) for first in range(count)]
        elif layout.offset is None:  # Each part runs through all the file, and parses its blocks.
            count = max(min(workers, size // smallest), 1)
            shares = [range(first, sys.maxsize, count) for first in range(count)]
        else:  # The last part reaches past the end, and so sees if the file has grown.
            step = max(size // count + 1, smallest)
            shares = [range(at, at + step) for at in range(layout.offset, size + 1, step)]
        return [cls(layout, share, smallest, options) for share in shares]

    def read(self) -> tuple[list[Report], list[pa.Table]]:
        """Parse and check every block, and stop at the first error."""
        reports, tables, dialect, order = [], [], self.layout.dialect, sys.maxsize
        try:
            with open_file(self.layout.path) as (stream, _, _):
                for order, raw in zip(self.share, self._raw_blocks(stream), strict=False):
                    block = self._parse(raw, dialect) if dialect else Block(pa.table(raw))
                    tables.append(self._edges(block))
                    checksum = crc32(raw if dialect else raw.serialize())
                    counts = block.length, len(block.lines), block.dropped
                    reports.append(Report(order, None, checksum, *counts, block.evidence))
                    order = sys.maxsize  # An error between blocks is the whole file's.
        except ParseError as error:
            reports.append(Report(order, type(error)(*error.args)))
        return reports, tables

    def _raw_blocks(self, stream: IO[bytes]) -> Iterator[Any]:
        layout, start, stop = self.layout, self.share.start, self.share.stop
        if not layout.dialect:
            names = {role: layout.names[at] for role, at in layout.columns.items()}
            return parquet.row_groups(stream, self.share, names)
        if layout.offset is None:
            blocks = pieces(stream, layout.encoding, self.piece_bytes, layout.first_line)
            blocks = layout.dialect.whole_records(blocks) if layout.multiline else blocks
            return islice(filter(None, blocks), start, None, self.share.step)
        # Small blocks stay in the processor's cache for all the passes over them.
        cuts = [*range(start, stop, 2 * self.piece_bytes), stop]
        cuts = sorted(at if at == layout.offset else _line_start(stream, at) for at in cuts)
        stream.seek(cuts[0])
        return filter(None, (stream.read(end - begin) for begin, end in pairwise(cuts)))

    def _parse(self, raw: bytes, dialect: Dialect) -> Block:
        """Give a block of text as columns of strings."""
        layout = self.layout
        data, encoding = as_utf8(raw, layout.encoding, dialect.marks)
        if layout.attribute is not None:
            data = without_attributes(data, layout.attribute)
        block = dialect.parse(data, layout.width, layout.columns)
        if layout.header:
            self._drop_repeated_headers(block, data)
        for ids in (block.columns[role] for role in _ENDS if encoding == "cp1252"):
            block.note("cp1252", ids, pc.invert(pc.string_is_ascii(ids)))
        targets = block.columns["target"]
        for mark in (mark for mark in dialect.marks if mark.encode() in data):
            block.note("marked ID", targets, pc.starts_with(targets, mark))
        return block

    def _drop_repeated_headers(self, block: Block, data: bytes) -> None:
        """Joined files repeat their header. Such a row is kept if it could be an edge."""
        names = [self.layout.names[at] for at in self.layout.columns.values()]
        # Looking for single bytes is fast, and rules most blocks out.
        if all(byte in data for byte in set("".join(names).encode())):
            is_header = reduce(pc.and_, map(pc.equal, block.columns.values(), names))
            if self.layout.header_repeats or ("weight" in block.columns and is_name(names[2])):
                block.drop(is_header)
            elif self.options.header is None:
                block.note("header", block.columns["source"], is_header)

    def _edges(self, block: Block) -> pa.Table:
        layout, edges = self.layout, {}
        for role in _ENDS:
            id_type = int if layout.matrix else self.options.id_type
            # Parquet's strings are meant as strings.
            ids = edges[role] = read_ids(block, role, id_type or (None if layout.dialect else str))
            if layout.matrix:
                numbers, size = to_integers(ids, int), layout.matrix.vertices
                is_wrong = pc.or_(pc.less(numbers, 1), pc.greater(numbers, size)).fill_null(True)
                block.refuse(is_wrong, ids, f"the index {{}} is not an integer from 1 to {size:,}")
        if "weight" in block.columns:
            edges["weight"] = read_weights(block, self.options.decimal)
        if (kinds := block.columns.get("direction")) is not None:
            block.note("undirected", kinds, matching(kinds, "(?i)undirected"))
            block.note("directed", kinds, pc.invert(matching(kinds, "(?i)undirected")))
        return pa.table(edges)

    def to_frame(self, checksums: list[int], schema: pa.Schema, result: Any = None) -> pd.DataFrame:
        """Convert what ``read`` gave, or read again, provided that the blocks are the same."""
        reports, tables = result or self.read()
        if [report.checksum for report in reports] != checksums:
            cause = "the file has changed since it was first read; call read_edges again"
            raise ValueError(f"{self.layout.path}: {cause}")
        converted = [schema.empty_table()][len(tables) :]
        for table in tables:
            columns = table.columns
            if schema.types[0] != pa.large_string():
                columns = [to_integers(column, int) for column in columns]
            source, target, *weights = columns = list(map(pc.cast, columns, schema.types))
            converted.append(pa.table(columns, schema=schema))
            if self.layout.matrix and (sign := self.layout.matrix.mirror):
                back = [target, source, *(pc.multiply(column, sign) for column in weights)]
                converted.append(pa.table(back, schema=schema).filter(pc.not_equal(source, target)))
        table = pa.concat_tables(converted)
        return table.to_pandas(types_mapper=PANDAS_TYPES.get, split_blocks=True, use_threads=False)


def _line_start(stream: IO[bytes], position: int) -> int:
    """Find the first start of a line from ``position`` on, giving up within an overlong line."""
    for reach in 1 << 12, MAX_LINE_BYTES + 4:
        stream.seek(position - 1)
        if found := re.search(rb"\r\n|\n|\r(?=.)", ahead := stream.read(reach)):
            return position - 1 + found.end()
    return position - 1 + len(ahead)
