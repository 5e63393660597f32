"""Delimited text: its separator, quotes and comments."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ccl_session.graph._reading.errors import ParseError
from ccl_session.graph._reading.files import MAX_LINE_BYTES
from ccl_session.graph._reading.values import Block, matching

#: With the no-break spaces of pasted text, and the Ctrl-Z that ends DOS files.
PADDING = " \t\v\f\x1a\xa0\u2007\u202f\u3000"
#: As a separator, it stands for any run of spaces and tabs.
SPACES = " "
#: Stands for a line that has a broken quote.
BROKEN = '"'
#: The dictionary that NetworkX writes after an edge.
_ATTRIBUTES = rb"[ \t,;|]\{(?:'.*|\}[ \t]*)$"
_NOTHING = r"[^\s\S]"
_LIMIT = f"the limit of {MAX_LINE_BYTES:,} bytes"


class QuoteError(ParseError):
    """A quoted field does not end, perhaps only because the block was cut within it."""


class Dialect:
    """A separator, the marks that begin a comment, and the regular expressions that follow."""

    def __init__(self, sep: str, comment_marks: str) -> None:
        self.sep, self.marks = sep, comment_marks.replace(sep, "")
        self.padding = PADDING if sep == SPACES else PADDING.replace(sep, "")
        seps, gap = (" \t", "") if sep == SPACES else (re.escape(sep), f"[{self.padding}]*+")
        self.mark = f"[{re.escape(self.marks)}]" if self.marks else _NOTHING
        #: The start of a comment that could be an ID, as "#rust" could and "# rust" could not.
        self.marked_id = f"^ *{self.mark}+[^ {re.escape(self.marks)}]"
        # A comment may follow a row of numbers, or one with spaces. Elsewhere "Flat # 5" is an ID.
        row = rf"[-0-9 ]+[{seps}][-+.,0-9eE {seps}]*[0-9] +"
        row = r'[ \t]*[^ \t"\n]+[ \t]+[^ \t"\n][^"\n]*?[ \t]' if sep == SPACES else row
        remark = r"#(?:[ \t].*)?" if "#" in self.marks else _NOTHING
        self.row_with_remark = f"^({row}){remark}$"
        # A field is quoted, or else bare, as even "Heroes"_(album) is.
        quoted = rf'"(?:[^"]++|"")*+"(?={gap}(?![^{seps}\n]))'
        field = rf'{gap}(?:{quoted}{gap}|(?:"[^"{seps}\n]*+")?+(?!")[^{seps}\n]*+)'
        self.next_field = f"[{seps}]{gap or '+'}(?:({quoted}){gap}|([^{seps}]*))"
        fields = f"{field}(?:[{seps}]{field})*+"
        #: A comment or a row, with any line breaks in its quoted fields.
        self.record = rf'(?:[^"\n]*+|[ \t]*{self.mark}.*|{row}{remark}|{fields})\n'
        simple = rf'(?:[^"{seps}\n]*|"(?:[^"\n]|"")*")'
        #: Lines whose quotes enclose whole fields.
        self.simply_quoted = rf"(?:{simple}(?:[{seps}]{simple})*\n)*"

    def __str__(self) -> str:
        return {SPACES: "spaces", "\t": "tabs"}.get(self.sep, repr(self.sep))

    def split(self, data: bytes) -> Block:
        """Split lines of any shape into records, and join each record's fields with NULs."""
        if b'"' in data:  # A record that has a broken quote comes back empty.
            found = pa.array(re.findall(rf"({self.record})|.*\n", data.decode()), pa.string())
            spans = np.maximum(pc.count_substring(found, "\n").to_numpy(), 1)
            records = pc.if_else(pc.equal(found, ""), BROKEN, pc.utf8_rtrim(found, "\n"))
        else:
            records = pc.split_pattern(pa.array([data], pa.string()), "\n").flatten()[:-1]
            spans = np.ones(len(records), int)
        block = Block({"text": records}, np.cumsum(spans) - spans)
        is_long = pc.greater(pc.binary_length(records), MAX_LINE_BYTES)
        block.refuse(is_long, records, f"the line is longer than {_LIMIT}")
        if b"#" in data:
            records = pc.replace_substring_regex(records, self.row_with_remark, r"\1")
        records = pc.utf8_trim(records, self.padding)
        is_comment = pc.match_substring_regex(records, rf"^{self.mark}|^```\w*[,;|\t]*$")
        if self.sep == SPACES:
            fields = pc.binary_join(pc.ascii_split_whitespace(records), "\0")
        else:
            fields = pc.replace_substring(records, self.sep, "\0")
        if b'"' in data:
            has_quotes = pc.match_substring(records, '"')
            unquoted = ["\0".join(self.cells(r)) for r in records.filter(has_quotes).to_pylist()]
            fields = pc.replace_with_mask(fields, has_quotes, pa.array(unquoted, pa.string()))
        block.columns |= {"fields": fields, "is_comment": is_comment}
        block.drop(pc.equal(pc.utf8_rtrim(fields, PADDING + "\0"), ""))
        return block

    def whole_records(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Cut pieces anew, so that none ends within a quoted field."""
        rest = ""
        for piece in pieces:
            text = rest + re.sub(rb"\r\n?", b"\n", piece).decode(errors="surrogateescape")
            end = len(re.findall(f"^(?:{self.record})*+", text)[0])
            # A longer rest is broken or over the limit, as the parser will say.
            end = end if len(text) - end <= MAX_LINE_BYTES else len(text)
            yield text[:end].encode(errors="surrogateescape")
            rest = text[end:]
        yield rest.encode(errors="surrogateescape")

    def cells(self, record: str) -> list[str]:
        fields = re.findall(self.next_field, self.sep + record)
        return [(quoted[1:-1].replace('""', '"') or bare).strip(PADDING) for quoted, bare in fields]

    def parse(self, data: bytes, width: int, columns: Mapping[str, int]) -> Block:
        """Give these columns of UTF-8 lines as strings. All rows must have the same width."""
        with suppress(pa.ArrowInvalid):  # The rows differ in width, or one is very long.
            if self._is_regular(data) and (block := self._read_csv(data, width, columns)):
                return block
        block = self.split(data)
        text, fields, is_comment = block.columns.values()
        for line in block.lines[np.flatnonzero(pc.equal(text, BROKEN))[:1]].tolist():
            is_open = data.split(b"\n", line)[-1][:MAX_LINE_BYTES].count(b'"') % 2
            problem = f"never closed within {_LIMIT}" if is_open else "misplaced or never closed"
            raise QuoteError(f"a quote is {problem}", line)
        widths = pc.add(pc.count_substring(fields, "\0"), 1)
        filled = pc.add(pc.count_substring(pc.utf8_rtrim(fields, PADDING + "\0"), "\0"), 1)
        fits = pc.and_(pc.greater_equal(widths, width), pc.less_equal(filled, width))
        if (misfits := pc.invert(pc.or_(fits, is_comment))).true_count:
            block.refuse(
                misfits, text, "{} " + self.misfit(widths.filter(misfits)[0].as_py(), width)
            )
        if is_comment.true_count:
            is_marked = pc.match_substring_regex(text, self.marked_id)
            block.note(
                "row-like comment", text, pc.and_(is_marked, pc.and_(fits, pc.greater(filled, 1)))
            )
            block.drop(is_comment)
        lists = pc.split_pattern(block.columns["fields"], "\0")
        picked = {role: pc.list_element(lists, at) for role, at in columns.items()}
        block.columns = {role: pc.utf8_trim(column, PADDING) for role, column in picked.items()}
        return block

    def misfit(self, count: int, width: int) -> str:
        hint = "; a field that holds the separator needs quotes" * (count > width)
        has = f"has {count} field{'s' * (count != 1)}"
        return f"{has}, where the other rows have {width}, separated by {self}{hint}"

    def _is_regular(self, data: bytes) -> bool:
        """Whether Arrow's CSV reader will do. It knows no comments, and forgives broken quotes."""
        if self.sep == SPACES and b"\t" in data:
            return False
        if not any(character.encode() in data for character in '"' + self.marks):
            return True
        whole = pa.array([data], pa.string())
        comments = pc.match_substring_regex(whole, rf"(?m)^[{PADDING}]*{self.mark}|[ \t]#\s")
        return not comments.true_count and bool(matching(whole, self.simply_quoted).true_count)

    def _read_csv(self, data: bytes, width: int, columns: Mapping[str, int]) -> Block | None:
        """Return None if a field is empty, which may be an empty row or a run of spaces."""
        names = list(map(str, range(width)))
        used = names if self.sep == SPACES else [names[at] for at in columns.values()]
        types = dict.fromkeys(used, pa.string())
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=MAX_LINE_BYTES // 2, column_names=names),
            csv.ParseOptions(delimiter=self.sep, ignore_empty_lines=False),
            csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types)),
        )
        found = {name: table[name].combine_chunks() for name in used}
        if any(c.encode()[:1] in data for c in PADDING if c != self.sep or b'"' in data):
            found = {name: pc.utf8_trim(column, PADDING) for name, column in found.items()}
        if not all(pc.min(pc.binary_length(column)).as_py() for column in found.values()):
            return None
        return Block({role: found[names[at]] for role, at in columns.items()}, range(len(table)))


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
