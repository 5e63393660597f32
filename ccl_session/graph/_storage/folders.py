"""Where saves are, and how a new one replaces the others without a rename or an overwrite.

Each save has a new folder under the user's path::

    save-000002-5f1c0a9e77b3/
        vertices/part-00000.parquet ...
        edges/part-00000.parquet ...
        graph.json

The graph at a path is the save with the highest name that has a whole manifest. A save removes
only lower ones, and only once its own manifest is written, so a whole save is there at all times.
"""

from __future__ import annotations

import os
import re
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ccl_session._common.validation import type_name
from ccl_session.graph._storage.manifest import Manifest, NewerFormatError, Part

MANIFEST = "graph.json"
_SAVE = re.compile(r"save-([0-9]{6,})-[0-9a-f]{12}")
_PART = re.compile(r"part-[0-9]{5,}\.parquet")


def part_path(table: str, number: int) -> str:
    return f"{table}/part-{number:05}.parquet"


@dataclass(frozen=True)
class Location:
    """A URL, or an absolute path. The client makes it, and the workers open it."""

    url: str
    options: dict[str, Any] = field(repr=False)  # They may hold credentials.

    @classmethod
    def of(cls, path: Any, options: Any) -> Location:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type_name(options)}")
        url = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(url, str):
            raise TypeError(f"path must be a string or a path, not {type_name(path)}")
        if not url:
            raise ValueError("path must not be empty")
        url = url if "://" in url else os.path.abspath(os.path.expanduser(url))
        return cls(url, dict(options or {}))

    def url_of(self, name: str) -> str:
        return f"{self.url.removesuffix('/')}/{name}"

    def open(self) -> Folder:
        if "://" in self.url:
            system, path = fsspec.core.url_to_fs(self.url, **self.options)
        else:  # fsspec would take "::" in a local name for a chain of protocols.
            system, path = fsspec.filesystem("file", **self.options), self.url
        system.invalidate_cache()  # Other processes write here too.
        return Folder(system, path.rstrip("/"), self.url.removesuffix("/"))


@dataclass(frozen=True)
class Folder:
    """The user's path, or one save in it."""

    system: Any
    path: str
    url: str  # For messages.

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.system, f"{self.path}/{name}", f"{self.url}/{name}")

    def names(self) -> list[str]:
        self.system.invalidate_cache()
        try:
            entries = self.system.ls(self.path or "/", detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [entry.rstrip("/").rpartition("/")[2] for entry in entries]

    def saves(self) -> list[str]:
        """List the names of the saves, whole or not, from the earliest to the latest."""
        found = filter(None, map(_SAVE.fullmatch, self.names()))
        return [name for _, name in sorted((int(match[1]), match[0]) for match in found)]

    def manifest(self) -> Manifest | None:
        try:
            data = self.system.cat_file(f"{self.path}/{MANIFEST}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Manifest.from_json(data, self.url)

    def latest_save(self) -> tuple[str, Manifest]:
        """Find the latest whole save. Its name is empty if this is a save's own folder."""
        saves = self.saves()
        for name in reversed(saves):
            if manifest := (self / name).manifest():
                return name, manifest
        if not saves and (manifest := self.manifest()):
            return "", manifest
        if saves or _SAVE.fullmatch(self.path.rpartition("/")[2]):
            raise FileNotFoundError(f"no save in {self.url} is whole: {MANIFEST} is missing or cut")
        host = socket.gethostname()
        raise FileNotFoundError(f"a worker on {host} finds no saved graph in {self.url}")

    def name_new_save(self) -> str:
        if self.system.isfile(self.path) and not self.system.isdir(self.path):
            raise NotADirectoryError(f"{self.url} is a file, but a graph is saved in a folder")
        if _SAVE.fullmatch(self.path.rpartition("/")[2]):
            raise ValueError(f"{self.url} is one save's own folder; save to the folder above it")
        saves = self.saves()
        for name in saves:
            try:
                (self / name).manifest()
            except NewerFormatError:  # This release may not know which files it has.
                raise
            except ValueError:
                continue
        number = int(saves[-1].split("-")[1]) + 1 if saves else 1
        return f"save-{number:06}-{uuid.uuid4().hex[:12]}"

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        path = f"{self.path}/{name}"
        with suppress(OSError):  # Object stores have no folders, and may refuse to make one.
            self.system.makedirs(path.rpartition("/")[0], exist_ok=True)
        with self.system.open(path, "wb") as file:
            yield file
            if isinstance(self.system, LocalFileSystem):  # On the disk before the old save goes.
                file.flush()
                os.fsync(file.fileno())

    def check(self, part: Part) -> None:
        """Raise unless this worker sees the whole file."""
        try:
            size = self.system.size(f"{self.path}/{part.path}")
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.url}/{part.path} is not there on {socket.gethostname()}; every worker must "
                "see all files of a saved graph"
            ) from None
        if size not in (part.size, None):
            raise ValueError(
                f"{self.url}/{part.path} is damaged: it has {size:,} bytes, not {part.size:,}"
            )

    def remove_save(self) -> None:
        """Remove this save's files, the manifest first, and no file that a save doesn't write."""
        if MANIFEST in self.names():
            self.system.rm_file(f"{self.path}/{MANIFEST}")
        tables = self / "vertices", self / "edges"
        for table in tables:
            for name in filter(_PART.fullmatch, table.names()):
                with suppress(FileNotFoundError):
                    self.system.rm_file(f"{table.path}/{name}")
        for folder in *tables, self:
            if not folder.names() and self.system.isdir(folder.path):
                with suppress(OSError, NotImplementedError):
                    self.system.rmdir(folder.path)
