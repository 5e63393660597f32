"""From a file's bytes to UTF-8 lines that end in a line feed."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import IO

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading.flaws import Flaw, shown

MAX_LINE_BYTES = 1 << 20

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Other code pages are valid Windows-1252 too, but as such they don't look like Western text.
_NOT_WESTERN = re.compile(
    rb"""
      [\x81\x83\x8d\x8f\x90\x9d]                      # unassigned, or Japanese
    | [\xa1-\xff]{4}                                  # four accents in a row
    | (?<![A-Za-z])[\xc0-\xff][\xa1-\xff]{2}(?![A-Za-z])  # a word of three
    | [\x82\x86-\x89\x8b][\x80-\xff]                  # Japanese
    | [\xa1-\xbf][\xc0-\xff][\xa1-\xff]               # Chinese, Korean
    | [A-Za-z][\xa3\xa5\xb3\xb9\xbe\xbf][a-z] | \xa3[a-z\xf3]  # Central European
    | [\xc2\xc3][\x80-\xbf]                           # damaged UTF-8
    """,
    re.VERBOSE,
)
# A decoder that runs ahead of the line count marks bad bytes, for the line's reader to report.
_AS_NUL = "ccl_session.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", getattr(error, "end", 0)))


def detect(lead: bytes, given: str | None) -> str | None:
    """The codec's name, or ``None`` for UTF-8 that may turn out to be Windows-1252."""
    for mark, name in _MARKS.items():
        if lead.startswith(mark):
            return name
    name_given = codecs.lookup(given).name.removesuffix("-sig") if given else None
    if name_given not in (None, "utf-16", "utf-32"):
        return name_given
    if name_given == "utf-32":
        return "utf-32-be" if lead.startswith(b"\0") else "utf-32-le"
    even, odd = lead[0::2].count(0), lead[1::2].count(0)
    if name_given or (max(even, odd) > len(lead) / 8 and min(even, odd) < max(even, odd) / 8):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def is_native(encoding: str | None) -> bool:
    """Whether the file can be cut at any line break without decoding what precedes it."""
    return encoding in (None, "utf-8")


def whole_lines(stream: IO[bytes], encoding: str | None, size: int) -> Iterator[bytes]:
    """Pieces of about ``size`` bytes that end with a line, transcoded if they are not native."""
    decoder = None
    if encoding and not is_native(encoding):
        decoder = codecs.getincrementaldecoder(encoding)(_AS_NUL)
    rest = b""
    while True:
        raw = stream.read(size)
        data = rest + (decoder.decode(raw, not raw).encode() if decoder else raw)
        if not raw or len(rest) > MAX_LINE_BYTES + 1:  # The reader refuses the latter.
            if data:
                yield data
            return
        # A last carriage return may be half of a line break.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        rest = data[end:]
        if end:
            yield data[:end]


def with_line_feeds(data: bytes) -> bytes:
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data.isascii():  # Joined files have marks in the middle, too.
        data = data.replace(codecs.BOM_UTF8, b"")
    return data if data.endswith(b"\n") or not data else data + b"\n"


def checked_utf8(data: bytes, encoding: str | None, comment_marks: str) -> bytes:
    """Takes the result of ``with_line_feeds``."""
    if (nul := data.find(b"\0")) >= 0:
        cause = "a NUL byte" if is_native(encoding) else f"a NUL, or bytes that are not {encoding}"
        raise Flaw(f"{cause}: the file is damaged, or is not text", data.count(b"\n", 0, nul))
    _refuse_long_lines(data)
    if data.isascii():
        return data
    try:
        data.decode()
    except UnicodeDecodeError:
        marks = tuple(mark.encode() for mark in comment_marks)
        lines = data.split(b"\n")
        for number, line in enumerate(lines):
            try:
                line.decode()
            except UnicodeDecodeError:
                lines[number] = line.decode("cp1252", "replace").encode()
                if (encoding or _NOT_WESTERN.search(line)) and not line.startswith(marks):
                    raise Flaw(
                        AdviceText(
                            f"{shown(line.decode(errors='replace'))} is not UTF-8"
                            f"{'' if encoding else ' and does not look like Windows-1252'}",
                            Advice("; name the file's encoding, as in {}", "encoding", "cp1251"),
                        ),
                        number,
                    ) from None
        return b"\n".join(lines)
    return data


def _refuse_long_lines(data: bytes) -> None:
    start = 0
    while start + MAX_LINE_BYTES < len(data):
        end = data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            raise Flaw(
                f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes",
                data.count(b"\n", 0, start),
            )
        start = end + 1
