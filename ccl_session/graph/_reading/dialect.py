"""The grammar of a text file: its comments, separators and quotes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ccl_session.graph._reading.encoding import MAX_LINE_BYTES
from ccl_session.graph._reading.flaws import Flaw, OpenQuote, shown

# With the no-break spaces of pasted text, and the Ctrl-Z that ends DOS files.
PADDING = " \t\v\f\x1a\xa0\u2007\u202f\u3000"
SPACES = " "
_QUOTED = r'"((?:[^"]++|"")*+)"'


@dataclass(frozen=True)
class Dialect:
    """``sep`` is one character; ``SPACES`` stands for any run of spaces and tabs.

    Patterns that are plain strings are for both Python and Arrow.
    """

    sep: str
    comment_marks: str

    def __str__(self) -> str:
        return {SPACES: "spaces", "\t": "tabs"}.get(self.sep, repr(self.sep))

    @property
    def sep_class(self) -> str:
        return r" \t" if self.sep == SPACES else escaped(self.sep)

    @property
    def edge_padding(self) -> str:
        """What may be cut from the ends of a line without losing an empty field."""
        return PADDING if self.sep == SPACES else PADDING.replace(self.sep, "")

    @property
    def trailing_comment(self) -> str | None:
        """Matches a line that ends in a comment. Its group 1 is the rest."""
        if "#" not in self.comment_marks:
            return None
        if self.sep == SPACES:
            return r'^([^ \t"]+[ \t]+[^"]*?[^ \t"])[ \t]+#(?:[ \t].*)?$'
        # Between other separators, "Flat # 5" is an ID.
        return rf"^([-0-9 ]+[{self.sep_class}][-+.,0-9eE {self.sep_class}]*[0-9]) +#(?: .*)?$"

    @property
    def attributes(self) -> str:
        """Matches the dictionary that NetworkX writes after an edge."""
        return rf"[{self.sep_class}]+\{{(?:'.*)?\}}$"

    @cached_property
    def _gap(self) -> str:
        return "" if self.sep == SPACES else f"[{escaped(self.edge_padding)}]*+"

    @cached_property
    def _field_pattern(self) -> str:
        """Group 1 is a quoted field. Group 2 is a bare one, such as ``"Heroes"_(album)``."""
        sep, gap = self.sep_class, self._gap
        bare = rf'(?:"[^"{sep}\n]*+"|(?!"))[^{sep}\n]*+'
        return rf"{gap}(?:{_QUOTED}{gap}(?![^{sep}\n])|({bare}))"

    @cached_property
    def _field(self) -> re.Pattern[str]:
        run = "+" if self.sep == SPACES else ""
        return re.compile(rf"{self._field_pattern}([{self.sep_class}]{run})?")

    @cached_property
    def _records(self) -> re.Pattern[str]:
        # Without groups, which some versions of Python mishandle in a possessive repeat.
        field = re.sub(r"\((?!\?)", "(?:", self._field_pattern)
        comment = rf"[ \t]*+[{escaped(self.comment_marks)}].*\n|" if self.comment_marks else ""
        return re.compile(rf'(?:[^"\n]*+\n|{comment}{field}(?:[{self.sep_class}]{field})*+\n)*+')

    def is_comment(self, line: str) -> bool:
        return line.lstrip(self.edge_padding).startswith(tuple(self.comment_marks))

    def has_attributes(self, line: str) -> bool:
        line = line.rstrip()
        start = re.search(rf"[{self.sep_class}]\{{(?:'|\}}$)", line)
        return start is not None and line.endswith("}")

    def split(self, record: str) -> list[str] | None:
        """The trimmed fields, or ``None`` if a quoted one does not end properly."""
        record = record.strip(self.edge_padding)
        fields, position = [], 0
        while match := self._field.match(record, position):
            quoted, bare, separator = match.groups()
            fields.append((bare if quoted is None else quoted.replace('""', '"')).strip(PADDING))
            if not separator:
                return fields
            position = match.end()
        return None

    def read_record(self, lines: Sequence[str], first: int) -> tuple[list[str], int]:
        """The fields of the record that begins on line ``first``, and its last line."""
        record, last = lines[first], first
        size = len(record)
        while (fields := self.split(record)) is None:
            if self.split(record + '"') is None:
                raise Flaw(f"a quote is misplaced or never closed in {shown(lines[first])}", first)
            while True:
                last += 1
                if last == len(lines):
                    raise OpenQuote(f"a quote is never closed in {shown(lines[first])}", first)
                size += len(lines[last]) + 1
                if size > MAX_LINE_BYTES:
                    raise Flaw(
                        f"a quote in {shown(lines[first])} is not closed within the limit of "
                        f"{MAX_LINE_BYTES:,} bytes",
                        first,
                    )
                if '"' in lines[last].replace('""', ""):
                    break
            record = "\n".join(lines[first : last + 1])
        return fields, last

    def whole_records(self, data: bytes) -> int:
        """How many of these bytes precede the first record that does not end among them."""
        text = data.decode(errors="surrogateescape")
        match = self._records.match(text)
        return len(match[0].encode(errors="surrogateescape")) if match else 0


def escaped(characters: str) -> str:
    return "".join(rf"\x{ord(c):02x}" if c.isascii() else c for c in characters)
