"""The backends by name. Each is imported only when it is asked for."""

from __future__ import annotations

from ccl_session.backends.protocol import Fabric, Findings, Site
from ccl_session.backends.work import Alarm

GPU_BACKENDS = ("nccl", "rccl")
#: In the order that ``backend="auto"`` tries them.
BACKENDS = (*GPU_BACKENDS, "ucx", "tcp")


def survey(backend: str, site: Site) -> Findings:
    """Checks that this process can run the backend, and leaves nothing behind."""
    if backend in GPU_BACKENDS:
        from ccl_session.backends.ccl.survey import survey_gpu

        return survey_gpu(backend, site)
    if backend == "ucx":
        from ccl_session.backends.host.ucx import survey_ucx

        return survey_ucx(site)
    return Findings(version="TLS" if site.tls else "", interface=site.interface)


def open_fabric(backend: str, site: Site, rank: int, size: int, alarm: Alarm) -> Fabric:
    if backend in GPU_BACKENDS:
        from ccl_session.backends.ccl.fabric import CclFabric

        return CclFabric(backend, site, rank, size, alarm)

    from ccl_session.backends.host.fabric import HostFabric

    if backend == "ucx":
        from ccl_session.backends.host.ucx import UcxTransport

        return HostFabric(UcxTransport(site, rank, size, alarm), site.shared_memory)

    from ccl_session.backends.host.tcp import TcpTransport

    return HostFabric(TcpTransport(site, rank, size, alarm), site.shared_memory)


def make_unique_id(backend: str, site: Site) -> bytes:
    """Opens a listener that lives until the ID is used, so call it once the members are checked."""
    from ccl_session.backends.ccl.discovery import load_library
    from ccl_session.backends.ccl.environment import apply_environment

    library = load_library(backend, site.library)
    apply_environment(library.vendor, site)
    return library.unique_id()
