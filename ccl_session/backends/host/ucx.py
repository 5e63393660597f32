"""The UCX transport, and the only module that touches UCXX's semi-private synchronous layer."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ccl_session.backends.host.transport import NAP_SECONDS, Transport
from ccl_session.backends.pacing import yield_core
from ccl_session.backends.protocol import Alarm, Array, Findings, LinkBrokenError, Site
from ccl_session.errors import BackendUnavailableError

_CLOSE_NANOSECONDS = 200_000_000
_QUICK_POLLS = range(32)
_DEFAULTS = {
    # Only endpoints with error handling survive a peer's death. Without these two settings they
    # use neither shared memory nor the single copy between processes.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_CMA_MEMORY_INVALIDATE": "y",
    # UCXX sets variables of which UCX then warns, on standard output.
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


def survey_ucx(site: Site) -> Findings:
    ucxx = _import_ucxx()
    return Findings(ucxx.__ucx_version__, str(Path(ucxx.__file__).parent), site.interface)


def _config(site: Site) -> dict[str, str]:
    if site.interface is None or ("UCX_NET_DEVICES" in os.environ and not site.interface_is_chosen):
        return {}
    # RDMA ports are not IP interfaces, and naming only the interface would switch them off.
    ports = Path("/sys/class/infiniband").glob("*/ports/*")
    rdma = [f"{port.parent.parent.name}:{port.name}" for port in ports]
    return {"NET_DEVICES": ",".join([site.interface, *rdma])}


class _Transfer:
    __slots__ = ("_live", "_peer", "data", "request")

    def __init__(self, request: Any, data: Array, peer: int, live: set[_Transfer]) -> None:
        self.request = request
        self.data = data
        self._peer = peer
        self._live = live
        live.add(self)

    def poll(self) -> bool:
        if not self.request.completed:
            return False
        self._live.discard(self)
        try:
            self.request.check_error()
        except Exception as error:
            raise LinkBrokenError(f"UCX failed with rank {self._peer}: {error}") from error
        return True


class UcxTransport(Transport):
    _delays_submission = False

    def __init__(self, site: Site, rank: int, size: int, alarm: Alarm) -> None:
        super().__init__(rank, size, alarm)
        ucxx = _import_ucxx()
        self._api = api = ucxx._lib.libucxx
        self._array, self._tag = ucxx._lib.arr.Array, api.UCXXTag
        context = api.UCXContext(_config(site), (api.Feature.TAG, api.Feature.WAKEUP))
        self._worker = api.UCXWorker(context, enable_delayed_submission=self._delays_submission)
        self._worker.init_blocking_progress_mode()
        self._endpoints: dict[int, Any] = {}
        # UCX matches on the tag alone, so the sender is mixed into it.
        self._salts = [(rank * 0x9E3779B97F4A7C15) % 2**64 for rank in range(size)]
        #: UCX holds bare pointers, so the buffers of unfinished transfers are kept alive here.
        self.live: set[_Transfer] = set()

    def address(self) -> bytes:
        return bytes(self._worker.address)

    def connect(self, addresses: Mapping[int, bytes], secret: bytes) -> None:
        for peer, data in sorted(addresses.items()):
            try:
                address = self._api.UCXAddress.create_from_buffer(data)
                endpoint = self._worker.create_endpoint_from_worker_address(address, True)
            except self._api.UCXError as error:
                raise LinkBrokenError(f"UCX cannot reach rank {peer}: {error}") from error
            self._endpoints[peer] = endpoint

    def isend(self, peer: int, tag: int, data: Array) -> _Transfer:
        return _Transfer(self._send(peer, tag, data), data, peer, self.live)

    def irecv(self, peer: int, tag: int, data: Array) -> _Transfer:
        self._endpoint(peer)  # for its handling of the peer's death
        request = self._worker.tag_recv(self._array(data), self._tag(tag ^ self._salts[peer]))
        return _Transfer(request, data, peer, self.live)

    def swap(self, tag: int, dest: int, outgoing: Array, source: int, incoming: Array) -> None:
        """Most answers come within microseconds, and then need none of a transfer's upkeep."""
        worker, salts = self._worker, self._salts
        if source not in self._endpoints:
            return super().swap(tag, dest, outgoing, source, incoming)
        send = self._send(dest, tag, outgoing)
        receive = worker.tag_recv(self._array(incoming), self._tag(tag ^ salts[source]))
        for _ in _QUICK_POLLS:
            worker.progress_once()
            if receive.completed and send.completed:
                if not (receive.status or send.status):
                    return
                break
            yield_core()
        live = self.live
        self.wait(
            [_Transfer(send, outgoing, dest, live), _Transfer(receive, incoming, source, live)]
        )

    def progress(self) -> bool:
        moved: bool = self._worker.progress_once()
        return moved

    def sleep(self, idle_seconds: float) -> None:
        self._worker.progress_worker_event(int(NAP_SECONDS * 1000))

    def close(self) -> None:
        if self._worker is None:
            return
        for endpoint in self._endpoints.values():
            with suppress(self._api.UCXError):
                endpoint.close_blocking(_CLOSE_NANOSECONDS, 1)
        self._worker.cancel_inflight_requests(_CLOSE_NANOSECONDS, 1)
        # A request keeps the worker alive, and a traceback may keep the transfer.
        for transfer in self.live:
            transfer.request = None
        self._endpoints, self._worker = {}, None
        self.live.clear()

    def _endpoint(self, peer: int) -> Any:
        if peer not in self._endpoints:
            self.connect({peer: self.addresses[peer]}, b"")
        return self._endpoints[peer]

    def _send(self, peer: int, tag: int, data: Array) -> Any:
        self.bytes_sent += data.nbytes
        salted = self._tag(tag ^ self._salts[self.rank])
        endpoint = self._endpoint(peer)
        try:
            return endpoint.tag_send(self._array(data), salted)
        except self._api.UCXError as error:
            raise LinkBrokenError(f"UCX failed with rank {peer}: {error}") from error


class LentUcx(UcxTransport):
    """For C++ code, which counts on a thread of UCXX to move its messages: RAFT hangs without."""

    _delays_submission = True

    def start(self, on_thread_start: Callable[[], object]) -> None:
        self._worker.set_progress_thread_start_callback(on_thread_start)
        self._worker.start_progress_thread(polling_mode=False, epoll_timeout=1)
        # The thread needs Python's lock to begin, and RAFT holds that lock while it waits.
        transfers = [post(self.rank, 0, np.zeros(1, np.uint8)) for post in (self.irecv, self.isend)]
        while not all(transfer.poll() for transfer in transfers):
            self.alarm.check()
            time.sleep(0.001)

    def pointers(self) -> tuple[int, list[int]]:
        return self._worker.ucxx_ptr, [self._endpoints[peer].ucxx_ptr for peer in range(self.size)]

    def close(self) -> None:
        if self._worker is not None:
            self._worker.stop_progress_thread()
        super().close()
