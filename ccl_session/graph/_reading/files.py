"""Finding files and opening them, whatever their compression. All of it runs on workers."""

from __future__ import annotations

import bz2
import glob
import gzip
import lzma
import os
import re
import socket
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
import pyarrow as pa

from ccl_session.graph._reading.flaws import Flaw

CHANGED = "the file has changed since it was first read; call read_edges again for its new content"

_LEAD_BYTES = 1 << 16
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK\x03\x04",
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError)


@dataclass(frozen=True)
class File:
    """A file as it was first seen. Opening it fails if its size or its beginning is another."""

    path: str
    size: int
    lead_digest: int
    compression: str | None

    @classmethod
    def at(cls, path: str) -> File:
        with _open(path) as stream:
            return cls._of(path, stream)

    @classmethod
    def _of(cls, path: str, stream: IO[bytes]) -> File:
        lead = stream.read(_LEAD_BYTES)
        size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        kinds = (kind for kind, magic in _COMPRESSIONS.items() if re.match(magic, lead))
        return cls(path, size, zlib.crc32(lead), next(kinds, None))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _open(self.path) as stream:
            if self._of(self.path, stream) != self:
                raise Flaw(CHANGED)
            if self.compression is None:
                yield stream
                return
            try:
                with _decompressed(stream, self.compression) as content:
                    yield content
            except _DAMAGE as error:
                raise Flaw(f"the {self.compression} data is damaged or cut off: {error}") from None


def _open(path: str) -> Any:
    system, name = _locate(path)
    if "://" not in path and Path(path).is_fifo():  # Opening it would wait for a writer.
        raise Flaw("this is a pipe, which cannot be read twice; save the edges to a file")
    try:
        return system.open(name, "rb")
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} is not there on {socket.gethostname()}; every worker must see the file"
        ) from None


def _locate(path: str) -> tuple[Any, str]:
    # fsspec would take "::" in a local name for a chain of protocols.
    system, name = fsspec.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)
    return system, name


def _decompressed(stream: IO[bytes], compression: str) -> Any:
    if compression == "zip":
        return _only_member(zipfile.ZipFile(stream))
    if compression == "zstd":
        return pa.CompressedInputStream(stream, "zstd")
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return openers[compression](stream)


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        raise Flaw("this is a workbook or a document; save the edges as CSV")
    members = [m for m in archive.infolist() if not m.is_dir() and not _is_hidden(m.filename)]
    if len(members) != 1:
        raise Flaw(f"the zip archive holds {len(members)} files; unpack the one with the edges")
    if members[0].flag_bits & 1:
        raise Flaw("the zip archive is encrypted; unpack it first")
    return archive.open(members[0])


def find(patterns: Sequence[str], client_directory: str) -> list[str]:
    """The files that paths, folders and globs stand for, each once."""
    paths: list[str] = []
    for pattern in patterns:
        if "://" in pattern:
            found = _expand(pattern)
        else:
            local = os.path.expanduser(pattern)
            found = _expand(local, client_directory) or _expand(local, os.getcwd())
        if not found:
            raise FileNotFoundError(
                f"no file matches {pattern!r} on {socket.gethostname()}, where a worker looked"
            )
        paths += found
    return list(dict.fromkeys(paths))


def _expand(pattern: str, directory: str | None = None) -> list[str]:
    system, name = _locate(pattern)
    wildcard = name
    if directory is not None:
        wildcard = os.path.abspath(os.path.join(glob.escape(directory), name))
        name = os.path.abspath(os.path.join(directory, name))
    if system.exists(name):  # Brackets in a real name are no pattern.
        matches = [name]
    else:
        wants_hidden = _is_hidden(os.path.basename(name))
        matches = [
            match
            for match in sorted(system.glob(wildcard))
            if wants_hidden or not _is_hidden(os.path.basename(match))
        ]
    paths = []
    for match in matches:
        if system.isdir(match):
            inside = sorted(system.find(match))
            paths += [path for path in inside if not _is_hidden(path.removeprefix(match))]
        else:
            paths.append(match)
    return [system.unstrip_protocol(path) if directory is None else path for path in paths]


def _is_hidden(path: str) -> bool:
    """Markers and checksums that writers leave beside the data, such as ``_SUCCESS``."""
    return any(part.startswith((".", "_")) for part in path.split("/"))
