"""The search for the library: at the configured path, in wheels, in conda, or on the system."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from ccl_session.backends.ccl.binding import Library
from ccl_session.backends.ccl.vendors import VENDORS, Vendor
from ccl_session.errors import BackendUnavailableError


def _files_in(folders: list[Path], vendor: Vendor) -> list[str]:
    files = (folder / name for folder in folders for name in vendor.sonames)
    return [str(file) for file in files if file.is_file()]


def _loaded(vendor: Vendor) -> list[str]:
    if sys.platform != "linux":
        return []
    paths = (region.path for region in psutil.Process().memory_maps())
    return [path for path in paths if Path(path).name.startswith(vendor.sonames)]


def _candidates(vendor: Vendor) -> Iterator[str]:
    wheels = [
        folder
        for entry in sys.path
        for pattern in vendor.wheel_folders
        for folder in Path(entry).glob(pattern)
    ]
    yield from _files_in(wheels, vendor)
    roots = [sys.prefix, *filter(None, map(os.environ.get, vendor.root_variables))]
    yield from _files_in([Path(root, "lib") for root in roots], vendor)
    yield from vendor.sonames  # Bare names, which the system's loader resolves.
    system = [Path(root, lib) for root in vendor.system_roots for lib in ("lib", "lib64")]
    yield from _files_in(system, vendor)


@functools.cache
def load_library(backend: str, setting: str | None = None) -> Library:
    vendor = VENDORS[backend]
    if setting is not None:
        in_folder = _files_in([Path(setting)], vendor)
        try:
            return Library(vendor, in_folder[0] if in_folder else setting)
        except OSError as error:
            raise BackendUnavailableError(
                f"the setting ccl-session.library is {setting!r}, which cannot be used: {error}. "
                f"Point it at {vendor.sonames[0]}, or unset it and {vendor.advice}"
            ) from None
    problems = []
    for path in _candidates(vendor):
        try:
            library = Library(vendor, path)
        except OSError as error:
            problems.append(str(error))
        else:
            if not os.path.isabs(path):
                library.path = next(iter(_loaded(vendor)), path)
            return library
    raise BackendUnavailableError(
        f"no usable {vendor.name} library was found ({problems[0]}); {vendor.advice}, "
        f"or set ccl-session.library to the path of {vendor.sonames[0]}"
    )
