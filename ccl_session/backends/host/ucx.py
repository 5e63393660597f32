"""The UCX transport, and the only module that touches UCXX's semi-private synchronous layer."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ccl_session.backends.host.transport import Transport
from ccl_session.backends.host.ucp import UcpLink
from ccl_session.backends.protocol import BackendOptions, LinkBrokenError, ProbeResult
from ccl_session.backends.work import AbortSignal
from ccl_session.errors import BackendUnavailableError

_CLOSE_NANOSECONDS = 200_000_000
_QUIET_ROUNDS = 64
_DEFAULTS = {
    # Only endpoints with error handling survive a peer's death. Without these two settings they
    # use neither shared memory nor the single copy between processes.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_CMA_MEMORY_INVALIDATE": "y",
    # If a peer goes during a blocking connect, UCX frees the endpoint that it then returns.
    "UCX_TCP_CONN_NB": "y",
    # UCXX sets variables about which UCX would warn on standard output.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}


def _import_ucxx() -> Any:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        import ucxx
        import ucxx._lib.arr
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            f"UCXX cannot be imported ({error}); install ccl-session[ucx-cu13] or [ucx-cu12]"
        ) from error
    return ucxx


def probe_ucx(options: BackendOptions) -> ProbeResult:
    ucxx = _import_ucxx()
    return ProbeResult(ucxx.__ucx_version__, str(Path(ucxx.__file__).parent), options.interface)


def _config(options: BackendOptions) -> dict[str, str]:
    config = {} if options.shared_memory or "UCX_TLS" in os.environ else {"TLS": "^sm"}
    if not options.comms_p2p and os.environ.get("UCX_RNDV_THRESH") == "8192":
        config["RNDV_THRESH"] = "auto"  # UCXX sets that value, which is meant for GPU memory.
    if options.interface is None or (
        "UCX_NET_DEVICES" in os.environ and not options.interface_is_chosen
    ):
        return config
    # RDMA ports are not IP interfaces. Listing only the interface would disable them.
    ports = Path("/sys/class/infiniband").glob("*/ports/*")
    rdma = [f"{port.parent.parent.name}:{port.name}" for port in ports]
    return config | {"NET_DEVICES": ",".join([options.interface, *rdma])}


class _UcxxWorker:
    """A UCXX worker and its endpoints."""

    def __init__(self, options: BackendOptions, delays_submission: bool) -> None:
        self.api = api = _import_ucxx()._lib.libucxx
        context = api.UCXContext(_config(options), (api.Feature.TAG, api.Feature.WAKEUP))
        self.worker = api.UCXWorker(context, enable_delayed_submission=delays_submission)
        self.endpoints: dict[int, Any] = {}

    def address(self) -> bytes:
        return bytes(self.worker.address)

    def connect(self, addresses: Mapping[int, bytes], secret: bytes = b"") -> None:
        for peer, data in sorted(addresses.items()):
            try:
                address = self.api.UCXAddress.create_from_buffer(data)
                endpoint = self.worker.create_endpoint_from_worker_address(address, True)
            except self.api.UCXError as error:
                raise LinkBrokenError(f"UCX cannot reach rank {peer}: {error}") from error
            self.endpoints[peer] = endpoint

    def close(self) -> None:
        if self.worker is None:
            return
        self._settle()
        for endpoint in self.endpoints.values():
            with suppress(self.api.UCXError):
                endpoint.close_blocking(_CLOSE_NANOSECONDS, 1)
        self.worker.cancel_inflight_requests(_CLOSE_NANOSECONDS, 1)
        self._settle()
        self.endpoints, self.worker = {}, None

    def _settle(self) -> None:
        """Progress until idle. UCX double-frees if it is closed while it handles a failure."""
        deadline, idle_rounds = time.monotonic_ns() + _CLOSE_NANOSECONDS, 0
        while idle_rounds < _QUIET_ROUNDS and time.monotonic_ns() < deadline:
            idle_rounds = 0 if self.worker.progress_once() else idle_rounds + 1


class UcxTransport(Transport):
    """Owns a UCXX worker and its endpoints, which the engine drives through UCX's C interface."""

    def __init__(
        self, options: BackendOptions, rank: int, size: int, abort_signal: AbortSignal
    ) -> None:
        self._ucxx = _UcxxWorker(options, delays_submission=False)
        # Symbols are looked up in a library's dependencies too, so this finds the UCX in use.
        library = ctypes.CDLL(self._ucxx.api.__file__)
        self._link = UcpLink(library, self._ucxx.worker.handle, rank, size)
        super().__init__(rank, size, abort_signal)

    def address(self) -> bytes:
        return self._ucxx.address()

    def connect(self, addresses: Mapping[int, bytes], secret: bytes) -> None:
        with self.engine:
            new = {p: address for p, address in addresses.items() if p not in self._ucxx.endpoints}
            self._ucxx.connect(new)
            for peer in new:
                self._link.add_endpoint(peer, self._ucxx.endpoints[peer].handle)
        self.add_links(dict.fromkeys(addresses, self._link))

    def connect_later(self, peer: int) -> None:
        self.connect({peer: self.addresses[peer]}, b"")

    def close(self) -> None:
        self.engine.close()
        self._ucxx.close()  # Until this returns, UCX may write to unfinished transfers' buffers.
        super().close()


class ExportedUcxWorker(_UcxxWorker):
    """A worker for external C++ code. It has a UCXX progress thread, without which RAFT hangs."""

    def __init__(
        self, options: BackendOptions, rank: int, size: int, abort_signal: AbortSignal
    ) -> None:
        super().__init__(options, delays_submission=True)
        self.worker.init_blocking_progress_mode()
        self._rank, self._size, self._abort_signal = rank, size, abort_signal

    def start(self, on_thread_start: Callable[[], object]) -> None:
        self.worker.set_progress_thread_start_callback(on_thread_start)
        self.worker.start_progress_thread(polling_mode=False, epoll_timeout=1)
        # The thread needs the GIL to start, and RAFT holds the GIL while it waits. So wait here for
        # a message to this rank itself, which shows that the thread is running.
        array, tag = _import_ucxx()._lib.arr.Array, self.api.UCXXTag(0)
        self._probes = [array(np.zeros(1, np.uint8)) for _ in range(2)]
        posts = self.worker.tag_recv, self.endpoints[self._rank].tag_send
        requests = [post(probe, tag) for post, probe in zip(posts, self._probes, strict=True)]
        while not all(request.completed for request in requests):
            self._abort_signal.check()
            time.sleep(0.001)

    def pointers(self) -> tuple[int, list[int]]:
        return self.worker.ucxx_ptr, [self.endpoints[peer].ucxx_ptr for peer in range(self._size)]

    def close(self) -> None:
        if self.worker is not None:
            self.worker.stop_progress_thread()
        super().close()
