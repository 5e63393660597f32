"""Delimited text. Arrow parses it, once comments, gaps and odd quotes have been tidied away.

Tidying keeps every row on its line, so that the nth row that Arrow gives is the nth line.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ccl_session.graph._reading.errors import ParseError, shown
from ccl_session.graph._reading.files import MAX_LINE_BYTES, as_string
from ccl_session.graph._reading.values import Block, any_of, matching

#: With the no-break spaces of pasted text, and the Ctrl-Z that ends DOS files.
PADDING = " \t\v\f\x1a\xa0\u2007\u202f\u3000"
#: As a separator, it stands for any run of spaces and tabs.
SPACES = " "
#: Stands for a line that has a broken quote.
BROKEN = '"'
#: The dictionary that NetworkX writes after an edge.
_ATTRIBUTES = rb"[ \t,;|]\{(?:'.*|\}[ \t]*)$"
#: Arrow's blocks must hold a whole row, which requoting may have made longer.
_ARROW_BYTES = 2 * MAX_LINE_BYTES
_QUOTED = r'"(?:[^"\n]|"")*"'
_NOTHING = r"[^\s\S]"


class QuoteError(ParseError):
    """A quoted field does not end, perhaps only because the block was cut within it."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def fits(self, width: int) -> bool:
        return len(self.cells) >= width and not any(self.cells[width:])

    def __str__(self) -> str:
        return f"the row {shown(' | '.join(self.cells))}"


class Dialect:
    """A separator, the marks that begin a comment, and the regular expressions that follow."""

    def __init__(self, sep: str, comment_marks: str) -> None:
        self.sep, self.marks = sep, comment_marks.replace(sep, "")
        self.padding = PADDING if sep == SPACES else PADDING.replace(sep, "")
        seps, gap = (" \t", "") if sep == SPACES else (re.escape(sep), f"[{self.padding}]*+")
        mark = f"[{re.escape(self.marks)}]" if self.marks else _NOTHING
        #: The start of a comment that could be an ID, as "#rust" could and "# rust" could not.
        self.marked_id = rf"^ *{mark}+[^ \n{re.escape(self.marks)}]"
        # A comment may follow a row of numbers, or one with spaces. Elsewhere "Flat # 5" is an ID.
        row = rf"[-0-9 ]+[{seps}][-+.,0-9eE {seps}]*[0-9] +"
        row = r'[ \t]*[^ \t"\n]+[ \t]+[^ \t"\n][^"\n]*?[ \t]' if sep == SPACES else row
        remark = r"#(?:[ \t].*)?" if "#" in self.marks else _NOTHING
        fence = rf'```[^"{seps}\n]*[{seps}{PADDING}]*'  # Markdown's, if it is the only field.
        comment = f"[{self.padding}]*(?:{mark}.*|{fence})"
        self._comment = f"(?m)^(?:{comment}|({row}){remark})$"
        # A field is quoted, or else bare, as even "Heroes"_(album) is.
        quoted = rf'"(?:[^"]++|"")*+"(?={gap}(?![^{seps}\n]))'
        field = rf'{gap}(?:{quoted}{gap}|(?:"[^"{seps}\n]*+")?+(?!")[^{seps}\n]*+)'
        self._next_field = f"[{seps}]{gap or '+'}(?:({quoted}){gap}|([^{seps}]*))"
        self._unquoted_line = rf'(?:[^"\n]*+|{comment}|{row}{remark})\n'
        self._record = rf"{field}(?:[{seps}]{field})*+\n"
        #: The fields that Arrow reads rightly. It would forgive broken quotes.
        self._simple = rf'(?:[^"{seps}\n]*|{_QUOTED})'
        self._simple_lines = rf"(?:{self._simple}(?:[{seps}]{self._simple})*\n)*"

    def __str__(self) -> str:
        return {SPACES: "spaces", "\t": "tabs"}.get(self.sep, repr(self.sep))

    def cells(self, record: str) -> list[str]:
        fields = re.findall(self._next_field, self.sep + record.strip(self.padding))
        return [(quoted[1:-1].replace('""', '"') or bare).strip(PADDING) for quoted, bare in fields]

    def rows(self, head: bytes) -> list[Row]:
        """Give the rows of a file's beginning, whatever their widths."""
        lines = self._tidy(self._requote(head)).decode().split("\n")
        rows = [
            Row(n, self.cells(line.replace("\0", "\n"))) for n, line in enumerate(lines) if line
        ]
        return [row for row in rows if row.filled]

    def parse(self, data: bytes, width: int, columns: Mapping[str, int]) -> Block:
        """Give these columns of UTF-8 lines as strings. All rows must have the same width."""
        requoted = self._requote(data)
        if requoted is not data and (broken := re.search(rb'(?m)^"$', requoted)):
            line = requoted.count(b"\n", 0, broken.start())
            is_open = data.split(b"\n", line)[-1][:MAX_LINE_BYTES].count(b'"') % 2
            is_long = f"never closed within the limit of {MAX_LINE_BYTES:,} bytes"
            problem = is_long if is_open else "misplaced or never closed"
            raise QuoteError(f"a quote is {problem}", line)
        text = self._tidy(requoted)
        empty = f'(?:[{self.padding}]*|"[{PADDING}]*")'
        sep, used = re.escape(self.sep), list(columns.values())
        try:
            table = self._read_csv(text, width, used)
        except ParseError:  # Perhaps rows only differ in their empty fields at the end.
            full = f"{self._simple}(?:{sep}{self._simple}){{{width - 1}}}"
            ragged = f"(?m)^(?:{empty}|({full}))(?:{sep}{empty})*$"
            text = re.sub(ragged, lambda match: match[1] or "", text.decode()).encode()
            table = self._read_csv(text, width, used)
        found = table.columns
        if requoted is not data:
            found = [pc.replace_substring(column, "\0", "\n") for column in found]
        if any(map(_may_have_padding, (chunk for column in found for chunk in column.chunks))):
            found = [pc.utf8_trim(column, PADDING) for column in found]
        block = Block(pa.table(found, names=list(columns)))
        if any_of(pc.equal(found[0], "")):
            lines = pc.split_pattern(as_string(text), "\n").flatten()[:-1]
            block.drop(matching(lines, f"{empty}(?:{sep}{empty})*"))
            block.dropped -= text.count(b"\0")  # Those lines belong to a row.
            self._note_row_like_comment(block, requoted.decode(), width)
        return block

    def _requote(self, data: bytes) -> bytes:
        """Make all quotes enclose whole fields, and turn the line breaks within them into NULs."""
        if b'"' not in data or matching(as_string(data), self._simple_lines).true_count:
            return data

        def rewrite(match: re.Match[str]) -> str:
            lines, record = match.groups()
            if not record:
                return lines or f"{BROKEN}\n"
            cells = [c.replace('"', '""').replace("\n", "\0") for c in self.cells(record[:-1])]
            return self.sep.join(f'"{cell}"' for cell in cells) + "\n" * record.count("\n")

        pattern = rf"((?:{self._unquoted_line})++)|({self._record})|.*\n"
        return re.sub(pattern, rewrite, data.decode()).encode()

    def _tidy(self, data: bytes) -> bytes:
        """Remove comments, and put single spaces between fields that spaces separate."""
        if any(mark.encode() in data for mark in self.marks + "`"):
            data = _replace(data, self._comment, r"\1")
        return _single_spaced(data) if self.sep == SPACES else data

    def _read_csv(self, text: bytes, width: int, used: list[int]) -> pa.Table:
        def refuse(row: Any) -> str:
            cause = f"{shown(row.text)} {self.misfit(row.actual_columns, width)}"
            errors.append(ParseError(cause, row.number - 1))
            return "error"

        errors, names = list[ParseError](), list(map(str, range(width)))
        types = {names[at]: pa.large_string() for at in used}
        try:
            return csv.read_csv(
                pa.py_buffer(text),
                csv.ReadOptions(use_threads=False, block_size=_ARROW_BYTES, column_names=names),
                csv.ParseOptions(
                    delimiter=self.sep, ignore_empty_lines=False, invalid_row_handler=refuse
                ),
                csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=[*types]),
            )
        except pa.ArrowInvalid as error:
            raise (errors or [ParseError(f"the rows cannot be parsed: {error}", 0)])[0] from None

    def misfit(self, count: int, width: int) -> str:
        hint = "; a field that holds the separator needs quotes" * (count > width)
        has = f"has {count} field{'s' * (count != 1)}"
        return f"{has}, where the other rows have {width}, separated by {self}{hint}"

    def _note_row_like_comment(self, block: Block, text: str, width: int) -> None:
        for comment in re.finditer(f"(?m){self.marked_id}.*", text):
            if (row := Row(0, self.cells(comment[0]))).fits(width) and row.filled > 1:
                line = text.count("\n", 0, comment.start())
                block.evidence["row-like comment"] = line, comment[0][:100]
                return

    def whole_records(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Cut pieces anew, so that none ends within a quoted field."""
        rest = ""
        for piece in pieces:
            text = rest + re.sub(rb"\r\n?", b"\n", piece).decode(errors="surrogateescape")
            records = re.match(f"(?:{self._unquoted_line}|{self._record})*+", text)
            end = records.end() if records else 0
            # A longer rest is broken or over the limit, as the parser will say.
            end = end if len(text) - end <= MAX_LINE_BYTES else len(text)
            yield text[:end].encode(errors="surrogateescape")
            rest = text[end:]
        yield rest.encode(errors="surrogateescape")


def _single_spaced(data: bytes) -> bytes:
    is_gap = np.frombuffer(data, np.uint8) <= ord(" ")
    if b"\t" not in data and not is_gap[:1].any() and not (is_gap[1:] & is_gap[:-1]).any():
        return data
    if b'"' in data:
        data = _replace(data.replace(b"\n", b" \n"), rf"({_QUOTED})?[ \t]+", r"\1 ")
    else:
        data = data.replace(b"\t", b" ")
        while b"  " in data:
            data = data.replace(b"  ", b" ")
    return data.replace(b" \n", b"\n").replace(b"\n ", b"\n").removeprefix(b" ")


def _may_have_padding(texts: pa.Array) -> bool:
    """Check for spaces, control characters and non-ASCII bytes, which is faster than trimming."""
    return bool(np.frombuffer(texts.buffers()[2], np.int8).min(initial=127) <= ord(" "))


def _replace(data: bytes, pattern: str, replacement: str) -> bytes:
    return bytes(pc.replace_substring_regex(as_string(data), pattern, replacement)[0].as_buffer())


def has_attributes(head: bytes) -> bool:
    rows = re.findall(rb"(?m)^[ \t]*[^#%\s].*", head)
    return bool(rows) and all(re.search(_ATTRIBUTES, row) for row in rows)


def without_attributes(data: bytes, key: str) -> bytes:
    """Replace each NetworkX dictionary with the value of one key, or with nothing for ""."""
    if key:
        value = rf"\{{(?:.*, )?'{re.escape(key)}': (?:np\.\w+\()?([^,)}} ]+).*"
        data = re.sub(value.encode(), rb"\1", data)
        if left := re.search(rb"(?m)^[^#%\n].*" + _ATTRIBUTES, data):
            line = data.count(b"\n", 0, left.start())
            raise ParseError(f"the edge has no attribute {key!r}", line)
    return re.sub(b"(?m)" + _ATTRIBUTES, b"", data)
