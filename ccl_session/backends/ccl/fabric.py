"""The GPU backend, for NCCL and RCCL alike."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from ccl_session.backends.bootstrap import BootstrapInfo, PeerInfo
from ccl_session.backends.ccl import cuda_driver
from ccl_session.backends.ccl.binding import UNIQUE_ID_BYTES
from ccl_session.backends.ccl.discovery import load_library
from ccl_session.backends.ccl.driver import Driver
from ccl_session.backends.ccl.environment import apply_environment, uses_blocking_collectives
from ccl_session.backends.ccl.group import CclGroup
from ccl_session.backends.ccl.kernels import FIRST_FP8, OPS, CclKernel, ccl_kernel
from ccl_session.backends.ccl.resources import GpuResources
from ccl_session.backends.ccl.vendors import Fp8Family, Fp8Support
from ccl_session.backends.host.fabric import HostFabric
from ccl_session.backends.host.tcp import TcpTransport
from ccl_session.backends.protocol import Array, BackendOptions, Fabric, Group
from ccl_session.backends.work import AbortSignal, CallHeader
from ccl_session.errors import SessionClosedError

if TYPE_CHECKING:
    from ccl_session.backends.host.ucx import ExportedUcxWorker, UcxTransport

_WATCH_SECONDS = 0.02
#: How long ``close`` waits for an abort, which normally takes about a second. An abort that waits
#: for a frozen rank on its host is left running.
_ABORT_SECONDS = 15
#: Passed as the header of the backend's own calls, which are not recorded.
_NO_CALL: Any = None


class CclFabric(Fabric):
    """The fabric of NCCL and RCCL.

    It owns the driver, the streams, the host channel, any UCX workers, and a watchdog thread. The
    watchdog reaps completed calls, and sets the abort signal if the library reports an asynchronous
    error. The host channel is a TCP fabric, for what the library cannot carry: messages of unknown
    size or sender, and the IDs of communicators that only their members create.
    """

    tagged_p2p: UcxTransport | None

    def __init__(
        self, backend: str, options: BackendOptions, rank: int, size: int, abort_signal: AbortSignal
    ) -> None:
        super().__init__(rank, size, abort_signal)
        library = load_library(backend, options.library)
        apply_environment(library.vendor, options)
        self.xp = cupy
        self.driver = Driver(library, cupy, abort_signal)
        self.driver.device.use()
        self._host = HostFabric(TcpTransport(options, rank, size, abort_signal))
        self.host_channel = self._host.transport
        self._resources = GpuResources(
            self.driver, cupy, self._host, uses_blocking_collectives(library, options)
        )
        self.fp8 = Fp8Support()
        if options.comms_p2p:  # UCX needs the GPU context that the allocations above created.
            from ccl_session.backends.host.ucx import UcxTransport

            self.tagged_p2p = UcxTransport(options, rank, size, abort_signal)
            self.tagged_p2p.engine.on_thread_start = self.driver.device.use
        self._in_flight = self.driver.launcher.in_flight
        self._options = options
        self._exported_ucx: ExportedUcxWorker | None = None
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="ccl-session-gpu", daemon=True)
        self._watcher.start()

    @property
    def groups_created(self) -> int:
        return self._resources.groups_created

    def peer_info(self) -> PeerInfo:
        properties = cupy.cuda.runtime.getDeviceProperties(self.driver.device.id)
        architecture = self.driver.library.vendor.architecture(properties)
        address = self.tagged_p2p.address() if self.tagged_p2p else b""
        return PeerInfo(address, architecture, self._host.transport.address())

    def connect(self, bootstrap_info: BootstrapInfo) -> Group:
        self._host.connect(bootstrap_info.for_host_channel())
        if self.tagged_p2p is not None:
            # With many ranks, connecting needs host collectives to gather all addresses.
            HostFabric(self.tagged_p2p).connect(bootstrap_info)
        comm = self.driver.create(self.size, self.rank, bootstrap_info.secret)
        world = CclGroup(self._resources, range(self.size), self.rank, comm)
        library = self.driver.library
        self.fp8 = library.vendor.fp8_support(library.version, bootstrap_info.architectures)
        if self.fp8.needs_probe:
            self.fp8 = Fp8Support(self._probe_fp8(world))
        return world

    def create_group(self, call: CallHeader, ranks: Sequence[int]) -> Group:
        self._resources.wait_for_device()
        host = self._host.group_of(ranks)
        # An ID that is never used leaks its listener, so make it only once all ranks are here.
        host.barrier().run(call, None, None)
        made = None if host.rank else np.frombuffer(self.driver.library.unique_id(), np.uint8)
        unique_id = np.empty(UNIQUE_ID_BYTES, np.uint8)
        host.broadcast(UNIQUE_ID_BYTES, 0).run(call, made, unique_id)
        comm = self.driver.create(host.size, host.rank, unique_id.tobytes())
        return CclGroup(self._resources, ranks, self.rank, comm)

    def kernel(self, op: str, dtype: np.dtype[Any], size: int, factor: Array) -> CclKernel | None:
        return ccl_kernel(op, dtype, size, factor, self.fp8)

    def export_ucx(self, allgather: Callable[[bytes], list[bytes]]) -> tuple[int, list[int]] | None:
        if self.tagged_p2p is None:
            return None
        if self._exported_ucx is None:
            from ccl_session.backends.host.ucx import ExportedUcxWorker

            worker = ExportedUcxWorker(self._options, self.rank, self.size, self.abort_signal)
            try:
                worker.connect(dict(enumerate(allgather(worker.address()))), b"")
                worker.start(self.driver.device.use)
            except BaseException:
                worker.close()
                raise
            self._exported_ucx = worker
        return self._exported_ucx.pointers()

    def in_flight(self) -> tuple[list[Any], float]:
        return self._in_flight.snapshot()

    def wait_for_stream(self) -> None:
        self._resources.streams.synchronize()

    def finish(self) -> None:
        self.driver.device.use()
        cupy.cuda.Stream.null.use()
        order = self.driver.launcher.order
        order.acquire()  # Wait until all started calls have been launched.
        order.release()
        self._resources.wait_for_device()
        self._resources.streams.allocator.reclaim()
        self.driver.check_async_errors()
        self._resources.handle_exported = False

    @property
    def is_lent(self) -> bool:
        return self._resources.handle_exported or self._resources.blocking_handle_exported

    def longest_lent_call(self) -> float:
        return self.driver.longest_lent_call()

    def interrupt(self) -> bool:
        if self.is_lent or self.driver.has_open_calls:
            self.abort()
        return self._host.interrupt() or self.driver.is_stopped

    def abort(self) -> None:
        if self.is_lent and self.driver.library.has("ncclCommRevoke"):
            self.driver.revoke()
        else:
            self.driver.abort()

    def close(self) -> None:
        # Always abort: ncclCommDestroy would wait for the other ranks, which may be gone.
        self.abort_signal.set(SessionClosedError("these communicators have been closed"))
        self._closing.set()
        aborter = self.driver.abort()
        aborter.join(_ABORT_SECONDS)
        self._watcher.join(_ABORT_SECONDS)
        self._in_flight.clear()
        self._resources.streams.allocator.reclaim()
        for transport in (self._host, self.tagged_p2p, self._exported_ucx):
            if transport is not None:
                transport.close()
        if not aborter.is_alive():  # Otherwise freeing would wait for a stuck kernel.
            cupy.get_default_memory_pool().free_all_blocks()
            self._resources.streams.release(cupy)

    def _probe_fp8(self, world: CclGroup) -> Fp8Family | None:
        """Detect the library's fp8 family by a product of 0x40, which is 2 in OCP and 1 in FNUZ."""
        if self.size == 1:
            return None
        import ml_dtypes  # It takes a second to import.

        data = cupy.asarray(np.full(16, 0x40, np.uint8))
        world.allreduce(16, CclKernel(FIRST_FP8, OPS["prod"], 1)).run(_NO_CALL, data, data)
        self._resources.wait_for_device()
        answer = data.get()
        for family in Fp8Family:
            dtype = getattr(ml_dtypes, family.value[0])
            term = float(np.array(0x40, np.uint8).view(dtype))
            product = min(term ** min(self.size, 64), float(ml_dtypes.finfo(dtype).max))
            if (answer == np.array(product, dtype).view(np.uint8)).all():
                return family
        return None

    def _watch(self) -> None:
        self.driver.device.use()
        cuda_driver.ignore_captures()
        while not self._closing.wait(_WATCH_SECONDS):
            try:
                self._in_flight.reap()
                # Polling joins the library's finished work, so it would race with calls that
                # external code makes on an exported handle.
                if self._in_flight and not self._resources.handle_exported:
                    self.driver.check_async_errors()
            except Exception as error:
                self.abort_signal.set(error)
                # The worker's event loop does this too, but it may be blocked on the GPU.
                self.interrupt()
