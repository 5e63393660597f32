"""One worker's rank in one session."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import time
from types import TracebackType
from typing import Any

import numpy as np
from distributed import Worker

from ccl_session.backends import GPU_BACKENDS, open_fabric
from ccl_session.backends.bootstrap import PeerInfo
from ccl_session.backends.work import clock
from ccl_session.collectives.context import Context, JobAbortedError
from ccl_session.collectives.flight_recorder import source_of
from ccl_session.collectives.handle import Handle
from ccl_session.collectives.rank_state import RankState
from ccl_session.collectives.state import RecoveredState
from ccl_session.collectives.threads import JobThreads
from ccl_session.errors import CommsError
from ccl_session.session import messages, payload, rows
from ccl_session.session.backend_options import backend_options
from ccl_session.session.dask_internals import (
    is_dask_thread,
    memory_limit,
    shown_as_task,
    thread_count,
)
from ccl_session.session.failure import Failure, FailureKind
from ccl_session.session.holdings import Holdings
from ccl_session.session.logs import log_event
from ccl_session.session.messages import (
    FromWorker,
    RankJob,
    RankResult,
    RankSpec,
    Stored,
    TimedCall,
)
from ccl_session.session.pickled import Pickled
from ccl_session.session.worker import memory
from ccl_session.session.worker.attempt import Attempt
from ccl_session.session.worker.blas import limit_threads
from ccl_session.session.worker.checkpoints import RankCheckpoints, Replicas
from ccl_session.session.worker.progress import ProgressSender

#: The member whose job the calling thread is running.
running_member: ContextVar[Member | None] = ContextVar("running_member", default=None)

#: What ``Member.run`` returns in place of a result.
FAILED = object()


class Member:
    """One worker's rank in one session.

    It owns the rank's ``Context``, ``Handle`` and Shards. The methods are grouped by the thread
    that calls them. ``notify`` sends a message to the scheduler, from any thread.
    """

    def __init__(
        self,
        worker: Worker,
        session_id: str,
        spec: RankSpec,
        notify: Callable[[FromWorker], None],
        replicas: Replicas,
    ) -> None:
        self.session_id = session_id
        self.spec = spec
        self.context = Context(
            spec.backend,
            spec.settings.check and spec.backend in GPU_BACKENDS,
            self._report_failure,
            partial(is_dask_thread, worker),
        )
        self.handle: Handle | None = None
        self.shards: dict[str, rows.Rows] = {}
        #: The attempt that is queued for the job thread or running in it.
        self.attempt: Attempt | None = None
        #: The number of the attempt whose calls the flight recorder holds.
        self.recorded_attempt: int | None = None
        #: The ID of the running job, or of the last one.
        self.job_id = ""
        self._worker = worker
        self._notify = notify
        self._replicas = replicas
        self._jobs_run = 0
        #: The keys of ``Handle.state`` as the scheduler knows them, and what it has yet to be told.
        self._state_keys: set[Any] = set()
        self._new_state_keys: frozenset[str] | None = None
        self._account = memory.MemoryAccount()
        self._reported_holdings = self._account.holdings
        #: Communicators created and bytes sent by the fabrics that have been closed.
        self._earlier_counts = 0, 0

    # In the job thread

    def prepare(self) -> PeerInfo:
        """Replace the fabric, and return what the other ranks need to connect to the new one."""
        context, spec = self.context, self.spec
        with context.threads.exclusive():
            self._close_fabric()
            options = backend_options(self._worker.address, spec.settings, self._worker)
            size = math.prod(spec.shape)
            context.replace_fabric(partial(open_fabric, spec.backend, options, spec.rank, size))
            return context.fabric.peer_info()

    def connect(self, message: messages.Connect) -> None:
        """Build the world, row and column communicators on the prepared fabric."""
        context, spec = self.context, self.spec
        with context.threads.exclusive():
            self._restart_record(message.attempt)
            with context.connecting():
                world = context.fabric.connect(message.bootstrap_info)
                if self.handle is None:
                    mesh, streams = spec.settings.mesh, spec.settings.streams_per_handle
                    self.handle = Handle(context, world, spec.shape, mesh, spec.generation, streams)
                    if spec.lost_keys:
                        self.handle.state = RecoveredState(spec.lost_keys)
                else:
                    self.handle._rebind(world)
        log_event(spec.settings, f"{self._worker.address} is connected as {self.handle!r}")

    def run(self, job: RankJob, inputs: Mapping[Any, Any]) -> Any:
        """Run a job. Return ``FAILED``, or its result: as it is, ``Pickled`` or ``Stored``."""
        context, handle = self.context, self.handle
        assert handle is not None
        token = running_member.set(self)
        with context.threads.exclusive(), shown_as_task(self._worker, job.key):
            try:
                self.job_id = job.job_id
                self._restart_record(job.attempt)
                self._jobs_run += job.is_counted
                if job.show_progress:
                    handle._on_progress = ProgressSender(job.attempt, self._notify)
                if isinstance(handle.state, RecoveredState):
                    handle.state.is_strict = self.spec.is_automatic or job.is_retry
                handle.checkpoint._store = RankCheckpoints(
                    self._replicas, job, handle.rank, handle.size
                )
                context.abort_signal.check()
                place = handle.shape, handle.rank
                function, args, kwargs = payload.unpack(
                    job.shared_payload, job.rank_payload, place, inputs, self._read_only_rows
                )
                with limit_threads(thread_count(self._worker)):
                    result = context.run_job(partial(function, handle, *args, **kwargs))
                if job.result_key is not None:
                    return self._replicas.put(job.result_key, _pickle_result(result))
                return _pickle_result(result) if job.returns_results else result
            except BaseException as error:
                if context.abort_signal.error is None:
                    error.with_traceback(_from_job_function(error.__traceback__))
                    self._report_failure(error, raised_by_job=True)
                context.clean_up_failed_job()
                return FAILED
            finally:
                handle._on_progress = handle.checkpoint._store = None
                running_member.reset(token)
                self._note_state_keys(handle.state)
                self._report_holdings()

    def require_room(self, host_bytes: int, gpu_bytes: int) -> None:
        """Raise ``MemoryError`` unless the rank has room for this much more data."""
        holdings, xp = self._account.holdings, self.context.fabric.xp
        memory.require_host_room(self._worker, host_bytes, "placing the data", holdings)
        if xp is not np and gpu_bytes:
            # Shards go to the GPU at their first use.
            pieces = (piece for part in self.shards.values() for piece in rows.pieces_of(part))
            waiting = sum(piece.nbytes for piece in pieces if rows.is_numeric_array(piece))
            memory.require_gpu_room(xp, gpu_bytes + waiting, holdings)

    def release(self, pickled_key: bytes) -> None:
        with suppress(Exception):  # A key that cannot be read here was never stored here.
            key = pickle.loads(pickled_key)
            self.shards.pop(key, None)
            if self.handle is not None:
                if isinstance(self.handle.state, RecoveredState):
                    self.handle.state.forget_loss(key)
                self.handle.state.pop(key, None)
                self._state_keys.discard(key)
        self._report_holdings()

    def close(self) -> None:
        with self.context.threads.exclusive():
            self.shards.clear()
            if self.handle is not None:
                self.handle.state.clear()
            self._close_fabric()

    # On the event loop

    def end_job(self, ok: bool, value: Pickled | Stored | None) -> RankResult:
        """Make the rank idle again if it can be, and describe the job for the scheduler."""
        context = self.context
        context.end_job()
        digests = context.recorder.digests()
        traffic = context.recorder.totals() if digests else None
        pickled, stored = (None, value) if isinstance(value, Stored) else (value, None)
        state_keys, self._new_state_keys = self._new_state_keys, None
        is_broken = context.state is not RankState.IDLE
        return RankResult(ok, is_broken, digests, pickled, traffic, stored, state_keys)

    def abort_job(self) -> None:
        """End this rank's waits, because the attempt has failed on another rank."""
        self.context.abort(JobAbortedError("the job failed on another rank"))

    def abort_communicators(self) -> None:
        """Abort the communicators, whether or not a call is under way."""
        self.context.mark_broken()
        self.abort_job()
        if (fabric := self.context.open_fabric) is not None:
            fabric.abort()

    def stats(self) -> dict[str, Any]:
        communicators, bytes_sent = self._counts()
        return {
            "rank": self.spec.rank,
            "worker": self._worker.address,
            "communicators_created": communicators,
            "rebuilds": self.handle.rebuilds if self.handle else 0,
            "jobs": self._jobs_run,
            "bytes_sent": bytes_sent,
            "calls": self.context.recorder.traffic(),
            "memory": {
                "process": memory.process_memory(),
                "limit": memory_limit(self._worker),
                "replicas": self._replicas.nbytes(),
                **self._measure(fully=True)._asdict(),
            },
        }

    def timeline(self) -> list[TimedCall]:
        now = clock()
        to_wall_clock = time() - now
        return [
            TimedCall(
                call.signature.name,
                call.signature.end[0].comm,
                call.started + to_wall_clock,
                (call.finished or now) - call.started,
                {"call": call.signature.terms, "bytes": call.nbytes, "source": source_of(call)},
            )
            for call in self.context.recorder.recent()
        ]

    def _note_state_keys(self, state: dict[Any, Any]) -> None:
        with suppress(Exception):  # A key's repr, or a leftover thread, must not fail the job.
            if state.keys() != self._state_keys:
                self._state_keys = set(state)
                self._new_state_keys = frozenset(map(repr, self._state_keys))
                if isinstance(state, RecoveredState):
                    state.lost_keys -= self._new_state_keys

    def _measure(self, fully: bool = False) -> Holdings:
        return self._account.update(self.shards, self.handle.state if self.handle else {}, fully)

    def _report_holdings(self) -> None:
        if (holdings := self._measure()) != self._reported_holdings:
            self._reported_holdings, spec = holdings, self.spec
            self._notify(
                messages.HoldingsChanged(self.session_id, spec.generation, spec.rank, holdings)
            )

    def _report_failure(self, error: BaseException, raised_by_job: bool = False) -> None:
        """Tell the scheduler at once, from whichever thread found the failure."""
        attempt = self.attempt
        if self.context.state is RankState.CLOSED:
            return
        if attempt is None:
            self._notify(messages.RebuildNeeded(self.session_id))
            return
        where = f"Raised on rank {self.spec.rank}, worker {self._worker.address}."
        failure = Failure.of(error, where)
        kind = FailureKind.RAISED if raised_by_job else failure.kind
        begun = self.context.recorder.collectives_begun() if raised_by_job else None
        self._notify(messages.AttemptFailed(attempt.number, kind, failure, begun))

    def _restart_record(self, attempt: int) -> None:
        self.context.restart_record(f"{self.session_id} {attempt}")
        self.recorded_attempt = attempt

    def _read_only_rows(self, key: str) -> rows.Rows:
        if key not in self.shards:
            raise CommsError("these Shards are no longer on the workers; distribute the data again")
        part, xp = self.shards[key], self.context.fabric.xp
        if isinstance(part, list):
            self.shards[key] = part = [rows.to_device(xp, piece) for piece in part]
            return list(map(rows.read_only_view, part))
        self.shards[key] = part = rows.to_device(xp, part)
        return rows.read_only_view(part)

    def _counts(self) -> tuple[int, int]:
        """Return the communicators created and the bytes sent, over all rebuilds."""
        fabric, (communicators, bytes_sent) = self.context.open_fabric, self._earlier_counts
        if fabric is not None:
            communicators += fabric.groups_created
            bytes_sent += fabric.tagged_p2p.bytes_sent if fabric.tagged_p2p else 0
        return communicators, bytes_sent

    def _close_fabric(self) -> None:
        self._earlier_counts = self._counts()
        self.context.close_fabric()


def running_job() -> str:
    """Return the ID of the job that the calling thread runs, or an empty string."""
    member = running_member.get()
    return "" if member is None else member.job_id


def _from_job_function(frames: TracebackType | None) -> TracebackType | None:
    """Drop our frames above the job's function, if the error came from that function."""
    entry = frames
    while entry is not None:
        if entry.tb_frame.f_code is JobThreads.run_job.__code__:
            return entry.tb_next
        entry = entry.tb_next
    return frames


def _pickle_result(result: object) -> Pickled:
    try:
        return Pickled.of(result, copy=False)
    except Exception as error:
        error.add_note(f"The job's result, of type {type(result).__name__}, cannot be pickled.")
        raise
