"""The backends by name. Each is imported only when it is asked for."""

from __future__ import annotations

from ccl_session.backends.protocol import BackendOptions, Fabric, ProbeResult
from ccl_session.backends.work import AbortSignal

GPU_BACKENDS = ("nccl", "rccl")
#: In the order that ``backend="auto"`` tries them.
BACKENDS = (*GPU_BACKENDS, "ucx", "tcp")


def probe(backend: str, options: BackendOptions) -> ProbeResult:
    """Check that this process can run the backend, without creating any resource."""
    if backend in GPU_BACKENDS:
        from ccl_session.backends.ccl.probe import probe_gpu

        return probe_gpu(backend, options)
    if backend == "ucx":
        from ccl_session.backends.host.ucx import probe_ucx

        return probe_ucx(options)
    if backend == "tcp":
        return ProbeResult(version="TLS" if options.tls else "", interface=options.interface)
    raise NotImplementedError(f"backend {backend!r} has no probe")


def open_fabric(
    backend: str, options: BackendOptions, rank: int, size: int, abort_signal: AbortSignal
) -> Fabric:
    """Create one rank's fabric, which is not connected yet."""
    if backend in GPU_BACKENDS:
        from ccl_session.backends.ccl.fabric import CclFabric

        return CclFabric(backend, options, rank, size, abort_signal)

    from ccl_session.backends.host.fabric import HostFabric

    if backend == "ucx":
        from ccl_session.backends.host.ucx import UcxTransport

        return HostFabric(UcxTransport(options, rank, size, abort_signal), options.shared_memory)

    if backend == "tcp":
        from ccl_session.backends.host.tcp import TcpTransport

        return HostFabric(TcpTransport(options, rank, size, abort_signal), options.shared_memory)

    raise NotImplementedError(f"backend {backend!r} has no fabric")


def make_unique_id(backend: str, options: BackendOptions) -> bytes:
    """Return a new ``ncclUniqueId``.

    The library opens a listener that lives until the ID is used, so call this only after the
    members have been checked.
    """
    from ccl_session.backends.ccl.discovery import load_library
    from ccl_session.backends.ccl.environment import apply_environment

    library = load_library(backend, options.library)
    apply_environment(library.vendor, options)
    return library.unique_id()
