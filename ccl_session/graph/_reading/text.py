"""Cutting a text file into blocks that workers read at the same time."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

from ccl_session.graph._reading.columns import Columns
from ccl_session.graph._reading.encoding import (
    MAX_LINE_BYTES,
    checked_utf8,
    is_native,
    whole_lines,
    with_line_feeds,
)
from ccl_session.graph._reading.fields import Layout, read_rows
from ccl_session.graph._reading.files import File
from ccl_session.graph._reading.source import Block, Declared, Rows

_LINE_BREAK = re.compile(rb"\r\n|\n|\r")
# Fewer and larger parts than this fraction of a block gain nothing.
_SMALLEST_SHARE = 16
_ENDLESS = 1 << 62


@dataclass(frozen=True)
class TextSource:
    """The edges begin at ``first_line``, which is at byte ``offset`` of the decoded text.

    A part is a range of bytes if the file can be entered anywhere. If it is compressed, needs
    decoding or has ``multiline`` records, a part runs through all of it and parses every n-th
    block, so that no worker holds all the edges.
    """

    file: File
    encoding: str | None
    layout: Layout
    declared: Declared
    first_line: int
    offset: int
    multiline: bool = False

    @property
    def columns(self) -> Columns:
        return self.layout.columns

    @property
    def sep(self) -> str:
        return self.layout.dialect.sep

    @property
    def is_seekable(self) -> bool:
        return self.file.compression is None and is_native(self.encoding) and not self.multiline

    def parts(self, workers: int, block_bytes: int) -> list[range]:
        size = self.file.size
        smallest = max(block_bytes // _SMALLEST_SHARE, 1)
        if not self.is_seekable:
            count = max(min(workers, size // smallest), 1)
            return [range(first, _ENDLESS, count) for first in range(count)]
        rounds = -(-size // (workers * block_bytes))  # Equal shares for all the workers.
        step = max(-(-size // (workers * rounds)), smallest)
        starts = range(self.offset, max(size, self.offset + 1), step)
        return [range(start, min(start + step, size)) for start in starts]

    def blocks(self, part: range, block_bytes: int) -> Iterator[Block]:
        with self.file.open() as stream:
            if self.is_seekable:
                start, stop = (self._line_start(stream, at) for at in (part.start, part.stop))
                stream.seek(start)
                yield self._block(part.start, stream.read(max(stop - start, 0)))
                return
            size = max(block_bytes // _SMALLEST_SHARE, 1)
            for index, data in enumerate(self._pieces(stream, size)):
                if index in part:
                    yield self._block(index, data)

    def _line_start(self, stream: IO[bytes], position: int) -> int:
        """The first start of a line from ``position`` on. It gives up within an overlong line."""
        if position <= self.offset:
            return self.offset
        for reach in 1 << 12, MAX_LINE_BYTES + 4:
            stream.seek(position - 1)
            ahead = stream.read(reach)
            if (found := _LINE_BREAK.search(ahead)) and found.end() < reach:
                return position - 1 + found.end()
        return position - 1 + len(ahead)

    def _pieces(self, stream: IO[bytes], size: int) -> Iterator[bytes]:
        skip, rest = self.offset, b""
        for piece in whole_lines(stream, self.encoding, size):
            data, skip = piece[skip:], max(skip - len(piece), 0)
            if self.multiline:
                data = rest + with_line_feeds(data)
                end = self.layout.dialect.whole_records(data)
                if len(data) - end > 4 * MAX_LINE_BYTES:
                    end = len(data)  # Broken or too long, as the block's reader will say.
                data, rest = data[:end], data[end:]
            if data:
                yield data
        if rest:
            yield rest

    def _block(self, index: int, raw: bytes) -> Block:
        data = with_line_feeds(raw)
        return Block(index, data.count(b"\n"), zlib.crc32(raw), partial(self._rows, data))

    def _rows(self, data: bytes) -> Rows:
        data = checked_utf8(data, self.encoding, self.layout.dialect.comment_marks)
        return read_rows(data, self.layout)
