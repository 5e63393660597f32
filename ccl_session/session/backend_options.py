"""Gathers what a backend needs from a session's settings and a Dask process's address."""

from __future__ import annotations

import dask
from distributed import Worker
from distributed.comm import get_address_host

from ccl_session.backends.network import locate
from ccl_session.backends.protocol import BackendOptions
from ccl_session.session.settings import Settings


def is_encrypted(address: str) -> bool:
    return address.startswith(("tls://", "wss://"))


def host_of(address: str) -> str:
    return "127.0.0.1" if address.startswith("inproc://") else get_address_host(address)


def backend_options(
    address: str, settings: Settings, worker: Worker | None = None
) -> BackendOptions:
    """Return the options of a worker, or without one, of a process that only makes the ID."""
    ip, interface = locate(host_of(address), settings.interface)
    tls = None
    if worker is not None and is_encrypted(address):
        accept = worker.security.get_listen_args("worker")["ssl_context"]
        tls = accept, worker.security.get_connection_args("worker")["ssl_context"]
    return BackendOptions(
        ip=ip,
        interface=interface,
        interface_is_chosen=settings.interface is not None,
        share_gpu=settings.share_gpu and worker is not None,
        comms_p2p=settings.comms_p2p,
        shared_memory=settings.shared_memory,
        blocking_collectives=settings.blocking_collectives,
        library=settings.library or dask.config.get("ccl-session.library"),
        tls=tls,
    )
