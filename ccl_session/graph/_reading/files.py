"""Finding, opening, unpacking and decoding files. All of it runs on the workers."""

from __future__ import annotations

import codecs
import glob
import io
import lzma
import os
import re
import socket
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc

from ccl_session.graph._reading.errors import ParseError

MAX_LINE_BYTES = 1 << 20
#: A decoder's error handler. Bad bytes become NUL, which ``as_utf8`` reports with its line.
_AS_NUL = "ccl_session.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", getattr(error, "end", 0)))
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<zip>PK\x03\x04)"
)
_DAMAGE = EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile


def find(patterns: Sequence[str], client_directory: str) -> list[str]:
    """List the files that paths, folders and globs stand for, each once."""
    paths: list[str] = []
    for pattern in patterns:
        if not (found := _expand(pattern, client_directory) or _expand(pattern, os.getcwd())):
            host = socket.gethostname()
            raise FileNotFoundError(f"no file matches {pattern!r} on {host}, where a worker looked")
        paths += found
    return list(dict.fromkeys(paths))


def _expand(pattern: str, directory: str) -> list[str]:
    system, name = _locate(pattern)
    wildcard, is_url, paths = name, "://" in pattern, []
    if not is_url:
        wildcard = os.path.abspath(Path(glob.escape(directory), os.path.expanduser(name)))
        name = os.path.abspath(Path(directory, os.path.expanduser(name)))
    for match in [name] if system.exists(name) else sorted(system.glob(wildcard)):
        if _is_hidden(Path(name).name) or not _is_hidden(Path(match).name):
            inside = sorted(system.find(match)) if system.isdir(match) else [match]
            paths += [path for path in inside if not _is_hidden(path.removeprefix(match))]
    return [system.unstrip_protocol(path) if is_url else path for path in paths]


def _is_hidden(path: str) -> bool:
    """Whether it is a marker or a checksum that a writer left, such as ``_SUCCESS``."""
    return any(part.startswith((".", "_")) for part in path.split("/"))


def _locate(path: str) -> Any:
    # fsspec would take "::" in a local name for a chain of protocols.
    return fsspec.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)


@contextmanager
def open_file(path: str) -> Iterator[tuple[IO[bytes], int, str | None]]:
    """Give the unpacked content, the size as stored, and the compression."""
    system, name = _locate(path)
    if "://" not in path and Path(path).is_fifo():  # Opening it would wait for a writer.
        raise ParseError("this is a pipe, which cannot be read twice; save it to a file", None)
    if not system.exists(name):
        host = socket.gethostname()
        raise FileNotFoundError(f"{path} is not there on {host}; every worker must see the file")
    with system.open(name, "rb") as stream:
        magic, size = _COMPRESSION.match(stream.read(16)), stream.seek(0, os.SEEK_END)
        compression = magic.lastgroup if magic else None
        stream.seek(0)
        try:
            yield _unpacked(stream, compression), size, compression
        except _DAMAGE as error:
            if not compression:
                raise
            cause = f"the {compression} data is damaged or cut off: {error}"
            raise ParseError(cause, None) from None


def _unpacked(stream: IO[bytes], compression: str | None) -> Any:
    if compression == "zstd":  # fsspec needs another package for it.
        return pa.CompressedInputStream(stream, "zstd")
    if compression != "zip":
        codec = "bz2" if compression == "bzip2" else compression
        return fsspec.compression.compr[codec](stream, mode="rb")
    archive = zipfile.ZipFile(stream)  # fsspec would take the first of several members.
    names = [name for name in archive.namelist() if name[-1:] != "/" and not _is_hidden(name)]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise ParseError("this is a workbook or a document; save the edges as CSV", None)
    if len(names) != 1:
        raise ParseError(f"the zip archive holds {len(names)} files; unpack the edges first", None)
    return archive.open(names[0])


def choose_encoding(lead: bytes, given: str | None) -> str | None:
    """Name a file's encoding from its beginning, or return None if only its blocks can tell."""
    found = "utf-8" if lead.isascii() and b"\0" not in lead else _detect_encoding(lead)
    if found not in ("utf-8", "cp1252"):  # A byte-order mark overrides the given name.
        return found.removesuffix("-sig")
    name = given and codecs.lookup(given).name.removesuffix("-sig")
    return f"{name}-le" if name in ("utf-16", "utf-32") else name  # Python needs a byte order.


def _detect_encoding(data: bytes) -> str:
    """Choose among Unicode's encodings and Windows-1252."""
    import chardet  # It is slow to load, and most files are ASCII.

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data))
    return codecs.lookup(found["encoding"] or "utf-8").name


def pieces(stream: IO[bytes], encoding: str | None, size: int, skip: int = 0) -> Iterator[bytes]:
    """Skip lines, then yield about ``size`` bytes at a time that end with a line, as UTF-8.

    Without an encoding, or with UTF-8, the bytes pass through as they are.
    """
    errors = "surrogateescape" if encoding in (None, "utf-8") else _AS_NUL
    with io.TextIOWrapper(stream, encoding or "utf-8", errors, newline="") as text:
        for _ in range(skip):
            text.readline()
        while piece := text.read(size) + text.readline(MAX_LINE_BYTES + 2):
            yield piece.encode(errors=errors)


def as_utf8(data: bytes, encoding: str | None, comment_marks: str) -> tuple[bytes, str | None]:
    """Make pieces into valid UTF-8 whose lines end in line feeds. Also name a detected encoding."""
    if b"\r" in data:
        unix = pc.replace_substring(as_string(data), "\r\n", "\n")
        data = bytes(unix[0].as_buffer()).replace(b"\r", b"\n")
    if data and not data.endswith(b"\n"):
        data += b"\n"
    _refuse_long_lines(data)
    detected = None
    if not data.isascii():
        if codecs.BOM_UTF8[:1] in data:  # Joined files have it in the middle, too.
            data = data.replace(codecs.BOM_UTF8, b"")
        try:
            as_string(data).validate(full=True)
        except pa.ArrowInvalid:
            detected = None if encoding else _detect_encoding(data)
            data = _transcode(data, detected or "utf-8")
    marks, name = tuple(mark.encode() for mark in comment_marks), encoding or detected
    for number, line in enumerate(data.split(b"\n") if b"\0" in data else ()):
        if b"\0" in line and not line.startswith(marks):
            cause = f"a NUL, or bytes that are not {name}" if name else "a NUL byte"
            advice = "encoding= if it is text in another encoding"
            raise ParseError(f"{cause}: the file is damaged, or is not text", number, advice)
    return data, detected


def _transcode(data: bytes, encoding: str) -> bytes:
    """Decode only the lines that need it, as joined files may have others in UTF-8."""

    def decode(line: re.Match[str]) -> str:
        return line[0].encode(errors="surrogateescape").decode(encoding, _AS_NUL)

    text = data.decode(errors="surrogateescape")
    return re.sub("(?m)^.*[\udc80-\udcff].*", decode, text).encode()


def as_string(data: bytes) -> pa.Array:
    """Wrap a block as one string without a copy, for Arrow's functions, which are faster."""
    offsets = pa.array([0, len(data)], pa.int64()).buffers()[1]
    return pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(data))


def _refuse_long_lines(data: bytes) -> None:
    start = 0
    while start + MAX_LINE_BYTES < len(data):
        if (end := data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)) < 0:
            cause = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
            raise ParseError(cause, data.count(b"\n", 0, start))
        start = end + 1
