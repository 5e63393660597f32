"""Checks that this process has a GPU, CuPy and the library, without starting the library."""

from __future__ import annotations

import os
import socket
from typing import Any

from ccl_session.backends.ccl.discovery import load_library
from ccl_session.backends.ccl.environment import check_environment, interface_filter
from ccl_session.backends.ccl.vendors import VENDORS, Vendor
from ccl_session.backends.protocol import Findings, Site
from ccl_session.errors import BackendUnavailableError

_DRIVER_FILES = {"nccl": "/dev/nvidiactl", "rccl": "/dev/kfd"}


class NoGpuError(BackendUnavailableError):
    """There is no GPU of this vendor, so nothing is lost by passing the backend over."""


def _describe_library(backend: str, site: Site) -> str:
    try:
        library = load_library(backend, site.library)
    except BackendUnavailableError:
        return ""
    return f" (it has {library.vendor.name} {library.version_text} at {library.path})"


def _import_cupy(backend: str, vendor: Vendor, site: Site) -> Any:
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
            f"CuPy is built for {VENDORS[other].maker} GPUs{_describe_library(other, site)}, "
            f"and {vendor.name} is for {vendor.maker}'s; use backend={other!r}. "
            "All members need GPUs of one maker"
        )
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("it counts none")
    except RuntimeError as error:
        raise kind(f"CuPy finds no GPU ({error}); check the driver and visible devices") from None
    return cupy


def survey_gpu(backend: str, site: Site) -> Findings:
    vendor = VENDORS[backend]
    cupy = _import_cupy(backend, vendor, site)
    library = load_library(backend, site.library)
    check_environment(site)
    if site.comms_p2p:
        from ccl_session.backends.host.ucx import survey_ucx

        survey_ucx(site)
    device = cupy.cuda.Device()
    properties = cupy.cuda.runtime.getDeviceProperties(device.id)
    host = socket.gethostname()
    uuid = properties.get("uuid")
    return Findings(
        version=library.version_text,
        path=library.path,
        interface=(interface_filter(site) or "").removeprefix("=") or None,
        device=f"{properties['name'].decode()} ({vendor.architecture(properties)}) "
        f"at {device.pci_bus_id}",
        # Containers on one host have different names, but see one UUID.
        device_id=f"{device.pci_bus_id} {uuid.hex() if uuid else host}",
        process=f"{host} {site.ip} {os.getpid()}",
    )
