"""One worker's rank in one session. These methods run in the job thread, unless they say not."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import time
from typing import Any

import cloudpickle
from distributed import Worker

from ccl_session.backends import open_fabric
from ccl_session.backends.bootstrap import BootstrapInfo, PeerInfo
from ccl_session.backends.work import clock
from ccl_session.collectives.context import Context, JobAbortedError
from ccl_session.collectives.flight_recorder import source_of
from ccl_session.collectives.handle import Handle
from ccl_session.errors import CommsError
from ccl_session.session import payload, rows
from ccl_session.session.backend_options import backend_options
from ccl_session.session.dask_internals import is_dask_thread, thread_count
from ccl_session.session.logs import announce
from ccl_session.session.messages import Order, Seat
from ccl_session.session.worker.blas import limit_threads

#: The member whose job this thread is running.
running_member: ContextVar[Member | None] = ContextVar("running_member", default=None)

FAILED = object()


class Member:
    def __init__(
        self, worker: Worker, seat: Seat, on_fault: Callable[[BaseException, bool], None]
    ) -> None:
        """``on_fault`` is called from any thread, and told whether the job itself raised."""
        self.seat = seat
        self.context = Context(
            seat.backend,
            seat.settings.check and seat.backend in ("nccl", "rccl"),
            lambda error: on_fault(error, False),
            lambda: is_dask_thread(worker),
        )
        self.handle: Handle | None = None
        self.shards: dict[str, rows.Rows] = {}
        #: The step that the context's record belongs to.
        self.recording: str | None = None
        self._worker = worker
        self._on_fault = on_fault
        self._jobs = self._groups_before = self._bytes_before = 0

    def prepare(self) -> PeerInfo:
        """Drops the old connections, and returns what others need to connect anew."""
        context, seat = self.context, self.seat
        with context.threads.exclusive():
            self._close_fabric()
            options = backend_options(self._worker.address, seat.settings, self._worker)
            abort_signal = context.new_abort_signal()
            context.attach(
                open_fabric(seat.backend, options, seat.rank, math.prod(seat.shape), abort_signal)
            )
            return context.fabric.peer_info()

    def connect(self, step: str, bootstrap_info: BootstrapInfo) -> None:
        context, seat = self.context, self.seat
        with context.threads.exclusive(), context.recorder.uncounted():
            self._begin(step)
            context.abort_signal.check()
            world = context.fabric.connect(bootstrap_info)
            if self.handle is None:
                streams = seat.settings.streams_per_handle
                self.handle = Handle(context, world, seat.shape, seat.generation, streams)
            else:
                self.handle._rebind(world)
            context.finish()
        announce(seat.settings, f"{self._worker.address} is connected as {self.handle!r}")

    def run(
        self,
        step: str,
        order: Order,
        inputs: Mapping[Any, Any],
        on_progress: Callable[[float, float | None], None] | None,
    ) -> Any:
        """The result, pickled if it goes to the client, or ``FAILED``."""
        context, handle = self.context, self.handle
        assert handle is not None
        token = running_member.set(self)
        with context.threads.exclusive():
            try:
                self._begin(step)
                self._jobs += order.counted
                handle._on_progress = on_progress
                context.abort_signal.check()
                function, args, kwargs = payload.unpack(order.shared, order.own, inputs, self._lend)
                with limit_threads(thread_count(self._worker)):
                    result = context.threads.run_job(partial(function, handle, *args, **kwargs))
                context.threads.wait_for_calls()
                context.returned = True
                context.finish()
                context.abort_signal.check()
                return _pickle_result(result) if order.returns else result
            except BaseException as error:
                self._wind_down(error)
                return FAILED
            finally:
                handle._on_progress = None
                running_member.reset(token)

    def release(self, pickled_key: bytes) -> None:
        with suppress(Exception):  # A key that cannot be read here was never stored here.
            key = pickle.loads(pickled_key)
            self.shards.pop(key, None)
            if self.handle is not None:
                self.handle.state.pop(key, None)

    def close(self) -> None:
        with self.context.threads.exclusive():
            self.shards.clear()
            if self.handle is not None:
                self.handle.state.clear()
            self._close_fabric()

    def stop(self, reason: BaseException | None = None) -> None:
        """Ends this rank's waits. From any thread."""
        self.context.abort_signal.set(reason or JobAbortedError("the job failed on another rank"))
        self.context.interrupt()

    def abort(self) -> None:
        """Gives up the communicators, whether or not a call is under way. From any thread."""
        self.context.interrupted = True
        self.stop()
        if (fabric := self.context.opened) is not None:
            fabric.abort()

    def stats(self) -> dict[str, Any]:
        """From any thread."""
        groups, sent = self._counts()
        return {
            "rank": self.seat.rank,
            "worker": self._worker.address,
            "communicators_created": groups,
            "rebuilds": self.handle.rebuilds if self.handle else 0,
            "jobs": self._jobs,
            "bytes_sent": sent,
            "calls": self.context.recorder.traffic(),
        }

    def timeline(self) -> list[tuple[str, str, float, float, dict[str, Any]]]:
        """Name, communicator, wall-clock start, seconds and details of recent calls. Any thread."""
        now = clock()
        offset = time() - now
        return [
            (
                call.signature.name,
                call.signature.end[0].comm,
                call.started + offset,
                (call.finished or now) - call.started,
                {"call": call.signature.terms, "bytes": call.nbytes, "source": source_of(call)},
            )
            for call in self.context.recorder.recent()
        ]

    def _begin(self, step: str) -> None:
        self.context.returned = False
        self.context.recorder.restart(step)
        self.recording = step

    def _wind_down(self, error: BaseException) -> None:
        context = self.context
        context.threads.disown_leftovers()
        if context.abort_signal.error is None:
            self._on_fault(error, True)
        else:
            context.interrupt()
        if context.has_open_calls:
            context.interrupted = True
        try:
            context.fabric.finish()
        except Exception:
            context.interrupted = context.interrupted or context.abort_signal.error is None

    def _lend(self, key: str) -> rows.Rows:
        if key not in self.shards:
            raise CommsError("these Shards are no longer on the workers; distribute the data again")
        self.shards[key] = rows.to_device(self.context.fabric.xp, self.shards[key])
        return rows.lend(self.shards[key])

    def _counts(self) -> tuple[int, int]:
        fabric = self.context.opened
        groups = fabric.groups_created if fabric else 0
        sent = fabric.transport.bytes_sent if fabric and fabric.transport else 0
        return self._groups_before + groups, self._bytes_before + sent

    def _close_fabric(self) -> None:
        self._groups_before, self._bytes_before = self._counts()
        self.context.close_fabric()


def _pickle_result(result: object) -> bytes:
    try:
        data: bytes = cloudpickle.dumps(result, protocol=5)
    except Exception as error:
        error.add_note(f"The job's result, of type {type(result).__name__}, cannot be pickled.")
        raise
    return data
