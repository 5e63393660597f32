"""Checks that this process has a GPU, CuPy and the library, without starting the library."""

from __future__ import annotations

import os
import re
import socket
from pathlib import Path
from typing import Any

import psutil

from ccl_session._advice import Advice, AdviceText
from ccl_session.backends.ccl import cuda_driver
from ccl_session.backends.ccl.binding import Library
from ccl_session.backends.ccl.discovery import load_library
from ccl_session.backends.ccl.environment import (
    check_environment,
    interface_filter,
    uses_blocking_collectives,
)
from ccl_session.backends.ccl.vendors import VENDORS, Vendor
from ccl_session.backends.protocol import BackendOptions, ProbeResult
from ccl_session.errors import BackendUnavailableError

_DRIVER_FILES = {"nccl": "/dev/nvidiactl", "rccl": "/dev/kfd"}
#: Older versions hold the GIL while they wait to record or free an event, so no thread could abort
#: the call that they wait for. They also cannot ``repeat`` by an array of counts, which the graph
#: algorithms need.
_OLDEST_CUPY = (14, 1)
#: Before this version, NCCL identifies a GPU by its host and PCI address, which MIG slices share.
_FIRST_MIG_AWARE_VERSION = 23007


class NoGpuError(BackendUnavailableError):
    """There is no GPU of this vendor, so ``backend="auto"`` loses nothing by skipping it."""


def _describe_library(backend: str, options: BackendOptions) -> str:
    try:
        library = load_library(backend, options.library)
    except BackendUnavailableError:
        return ""
    return f" (it has {library.vendor.name} {library.version_text} at {library.path})"


def _import_cupy(backend: str, vendor: Vendor, options: BackendOptions) -> Any:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    seems_present = os.path.exists(_DRIVER_FILES[backend]) and not hidden
    kind = BackendUnavailableError if seems_present else NoGpuError
    try:
        import cupy
    except ImportError as error:
        raise kind(f"CuPy cannot be imported ({error}); {vendor.advice}") from None
    if bool(cupy.cuda.runtime.is_hip) != vendor.is_hip:
        other = next(name for name, other in VENDORS.items() if other is not vendor)
        raise NoGpuError(
            AdviceText(
                f"CuPy is built for {VENDORS[other].maker} GPUs"
                f"{_describe_library(other, options)}, and {vendor.name} is for {vendor.maker}'s",
                Advice("; use {}", "backend", other),
                ". All members need GPUs of one maker",
            )
        )
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("it counts none")
    except RuntimeError as error:
        raise kind(f"CuPy finds no GPU ({error}); check the driver and visible devices") from None
    if tuple(map(int, re.findall(r"\d+", cupy.__version__)[:2])) < _OLDEST_CUPY:
        raise BackendUnavailableError(
            f"CuPy is at version {cupy.__version__}, and 14.1 or later is needed; {vendor.advice}"
        )
    return cupy


def _check_ucx(vendor: Vendor, options: BackendOptions) -> None:
    """Raise unless UCX has a module for this GPU. It would treat GPU pointers as host memory."""
    from ccl_session.backends.host.ucx import probe_ucx

    probe_ucx(options)
    loaded = [Path(region.path) for region in psutil.Process().memory_maps()]
    folders = [path.parent / "ucx" for path in loaded if path.name.startswith("libuct.")]
    if "UCX_MODULE_DIR" in os.environ:
        folders.append(Path(os.environ["UCX_MODULE_DIR"]))
    module = f"libuct_{vendor.ucx_module}.so"
    if folders and not any(any(folder.glob(f"{module}*")) for folder in folders):
        raise BackendUnavailableError(
            f"comms_p2p=True needs a UCX that supports {vendor.maker} GPUs, and {folders[0]} has "
            f"no {module}; use a UCX built --with-{vendor.ucx_module}, or leave comms_p2p off"
        )


def _pci_address(library: Library, bus_id: str) -> str:
    if library.vendor.is_hip or library.version >= _FIRST_MIG_AWARE_VERSION:
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id")
    host = f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"
    return f"{os.environ.get('NCCL_HOSTID', host)} {bus_id}"


def probe_gpu(backend: str, options: BackendOptions) -> ProbeResult:
    vendor = VENDORS[backend]
    cupy = _import_cupy(backend, vendor, options)
    library = load_library(backend, options.library)
    check_environment(vendor, options)
    if options.comms_p2p:
        _check_ucx(vendor, options)
    device = cupy.cuda.Device()
    properties = cupy.cuda.runtime.getDeviceProperties(device.id)
    host = socket.gethostname()
    uuid = (not vendor.is_hip and cuda_driver.device_uuid(device.id)) or properties.get("uuid")
    return ProbeResult(
        version=library.version_text,
        path=library.path,
        interface=(interface_filter(vendor, options) or "").removeprefix("=") or None,
        device=f"{properties['name'].decode()} ({vendor.architecture(properties)}) "
        f"at {device.pci_bus_id}",
        # Containers on one host have different host names, but see the same UUID.
        device_id=f"{device.pci_bus_id} {uuid.hex() if uuid else host}",
        pci_address=_pci_address(library, device.pci_bus_id),
        blocking_collectives=uses_blocking_collectives(library, options),
        process=f"{host} {options.ip} {os.getpid()}",
    )
