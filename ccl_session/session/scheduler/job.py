"""A job: wait for its inputs and its workers, run it on every rank, and compare their records."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

from ccl_session.backends import GPU_BACKENDS
from ccl_session.collectives.diagnosis import digests_agree
from ccl_session.collectives.snapshots import STALL_SECONDS
from ccl_session.errors import CollectiveMismatchError, CommsError
from ccl_session.session import dask_internals, messages
from ccl_session.session.failure import Failure, FailureKind, RemoteError, SessionRecoveredError
from ccl_session.session.logs import logger
from ccl_session.session.messages import JOB_IN_JOB, JobSpec, RankJob, RankResult, RetrySpec
from ccl_session.session.pickled import Pickled
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.scheduler.building import Rebuild, abort_communicators, rebuild_if_needed
from ccl_session.session.scheduler.checkpoints import CheckpointWriter
from ccl_session.session.scheduler.inputs import stranded_error
from ccl_session.session.scheduler.operation import ANSWER_SECONDS, Coordinator, Operation
from ccl_session.session.scheduler.session_state import RECOVERED, SessionState

_RECORDS_DIFFER = (
    "the ranks did not make the same calls. The first difference is too long ago to be shown; "
    "with check=True it is found where it happens"
)


class Job(Operation):
    """One call of ``run`` or ``submit``. Used on the scheduler's loop.

    It owns the pickled job until that has been sent to the workers, and then drops it. So the
    scheduler cannot run a job again: a retry comes from the client, as a new ``Job``.

    If it has inputs that are futures, or leaves its results on the workers, it also has one Dask
    task for each rank. Those tasks only carry data: the job itself runs in the job threads.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        session: SessionState,
        client: RpcConnection,
        request: messages.SubmitJob,
    ) -> None:
        super().__init__(coordinator, session, client, request.header)
        spec = request.spec
        self.workers = session.workers
        self.task_keys = spec.task_keys or []
        self._task_key_of = dict(zip(self.workers, self.task_keys, strict=False))
        self._name, self._generation = spec.name, spec.generation
        #: Dropped as soon as possible, because its payload may be large.
        self._spec: JobSpec | None = spec
        #: Earlier calls of ``init`` and ``recover``. The job waits, so as not to block them.
        self._earlier_rendezvous = set(session.rendezvous)

        # Before the start
        self._workers_with_inputs: set[str] = set()
        self._all_have_inputs = asyncio.Event()
        #: Since when Dask has had all inputs, so that only the tasks' start is missing.
        self._runnable_since: float | None = None
        self._submitted_at = coordinator.clock.now()
        self._next_input_check = 0.0

        # While it runs
        self._retry = spec.retry or RetrySpec(self.id, is_retry=False, can_retry=False)
        self._checkpoints = CheckpointWriter(
            coordinator.replicas, session, self._retry.checkpoint, self.timeout
        )
        #: The keys of the results that have been kept as replicas so far.
        self._kept: list[str] = []
        self._started_at: float | None = None
        self._results: dict[str, RankResult] = {}
        #: Whether all ranks have succeeded. Each rank's task waits for this.
        self._succeeded: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._has_stalled = self._needs_mismatch_check = False
        self._next_mismatch_check = 0.0
        #: Whether a worker is lost, and the job is about to fail with the cause of that.
        self._is_explaining_loss = False
        self._has_broken_rank = self._has_aborted_communicators = False

        # Noticing a frozen worker
        self._last_ping = self.coordinator.clock.now()
        #: From when on the workers are expected to be heard from.
        self._listening_since = math.inf
        self._is_pinging_silent_workers = False

    async def work(self) -> list[Pickled | None] | None:
        spec, self._spec = self._spec, None
        assert spec is not None
        self.session.require_live(spec.generation)
        for part in (spec.shared_payload, *(spec.rank_payloads or ())):
            part.require_received("the scheduler", "the job's arguments")
        parent = self.coordinator.operations.get(spec.parent_job)
        if parent is not None and parent.pending:
            raise CommsError(JOB_IN_JOB)
        await self.submitter_reservation.granted.wait()
        if self.task_keys:
            await self._all_have_inputs.wait()
        if self._earlier_rendezvous:
            await asyncio.wait(self._earlier_rendezvous)
        await self.reserve_workers()
        await rebuild_if_needed(self, self.session.require_live(spec.generation))

        self.begin_attempt()
        self._started_at = self._listening_since = self.coordinator.clock.now()
        if spec.job_timeout is not None:
            reason = f"job {spec.name!r} did not end within job_timeout={spec.job_timeout:g} s"
            self.set_deadline(spec.job_timeout, reason)
        results = await self.ask_all(dict(zip(self.workers, self._rank_jobs(spec), strict=True)))
        if not all(result.ok for result in results):
            await self.wait_for_failure()
        if not digests_agree(result.digests for result in results):
            raise await self.find_mismatch() or CollectiveMismatchError(_RECORDS_DIFFER)

        for value in filter(None, (result.pickled_value for result in results)):
            value.require_received("the scheduler", "the job's result; use submit")

        if spec.results_id is not None:
            await self._complete_kept_results(spec.results_id)

        self._checkpoints.close(keep_latest=False)
        self._record_state_keys()
        self.session.unresponsive.clear()
        if traffic := {rank: r.traffic for rank, r in enumerate(results) if r.traffic}:
            self.client.tell(messages.TrafficChanged(self.session.id, traffic))
        dask_internals.mark_job_ended(self.coordinator.scheduler, self.task_keys)
        empty = (k for k, r in zip(self.task_keys, results, strict=False) if not r.task_has_value)
        dask_internals.mark_empty(self.coordinator.scheduler, empty)
        self._succeeded.set_result(True)
        self._results.clear()
        return [result.pickled_value for result in results] if spec.returns_results else None

    def on_inputs_ready(self, worker: str) -> asyncio.Future[bool]:
        """Note that a worker's task has its inputs, and return whether the job will succeed."""
        self.fail_tasks([self._task_key_of[worker]] if worker in self._task_key_of else None)
        self._workers_with_inputs.add(worker)
        if len(self._workers_with_inputs) == len(self.workers):
            self._all_have_inputs.set()
        return self._succeeded

    def save_checkpoint(self, worker: str, request: messages.SaveCheckpoint) -> object:
        return self._checkpoints.save(worker, request)

    def fail_tasks(self, keys: list[str] | None = None) -> None:
        """Give a failed job's error to its tasks, which may reach the scheduler after it failed."""
        if self.failure is not None:
            scheduler, keys = self.coordinator.scheduler, keys or self.task_keys
            dask_internals.mark_job_ended(scheduler, keys)
            dask_internals.fail_tasks(scheduler, keys, self.failure)

    def on_update(self, update: messages.AttemptUpdate) -> None:
        match update:
            case messages.AttemptStalled():
                self._needs_mismatch_check = self._has_stalled = True
                self._check_for_mismatch(self.coordinator.clock.now())
            case messages.CallInterrupted():
                # The other ranks go on until the cause is known, so as to keep the evidence.
                self._has_broken_rank = True
                if self.failure is not None:
                    self._decide_on_rebuild()
            case _:
                super().on_update(update)

    def on_rank_failed(
        self, kind: FailureKind, failure: Failure, collectives_begun: int | None
    ) -> None:
        if self._is_explaining_loss:
            return
        # NCCL may fail on calls that differ before they stall, and the difference says more.
        info = self.session.info
        if self._started_at is not None and info is not None and info.backend in GPU_BACKENDS:
            is_from_job_code = collectives_begun is not None
            if kind is FailureKind.RAISED and not is_from_job_code:
                self._fail_after(self.mismatch_or(failure))
                return
            if kind is FailureKind.DISCONNECTED:
                self._in_background(self._fail_on_mismatch())
        super().on_rank_failed(kind, failure, collectives_begun)

    def on_worker_lost(self, worker: str) -> None:
        cause, reservation = self.session.causes.get(worker), self.worker_reservation
        has_workers = reservation is not None and reservation.granted.is_set()
        is_rebuilding = has_workers and self._started_at is None
        if cause is not None and not cause.done() and not is_rebuilding:
            self._is_explaining_loss = True
            cause.add_done_callback(lambda _: self.on_worker_lost(worker))
        elif self.session.error is not None:
            self.fail(self.session.error)
        else:
            super().on_worker_lost(worker)

    def on_session_recovered(self) -> None:
        if self._started_at is None:
            self.fail(SessionRecoveredError(RECOVERED))

    def is_under_way(self) -> bool:
        is_runnable = self.submitter_reservation.granted.is_set() and not self._waits_for_inputs()
        return not self.outcome.done() and (self.worker_reservation is not None or is_runnable)

    def tick(self, now: float, stuck_workers: Mapping[str, float]) -> None:
        super().tick(now, stuck_workers)
        if self._started_at is not None:
            self._check_for_mismatch(now)
            self._time_out_if_silent(self.pending, now)
        elif (
            self.worker_reservation is None
            and self.submitter_reservation.granted.is_set()
            and not self.session.rendezvous
        ):
            self._watch_inputs(now)

    def _rank_jobs(self, spec: JobSpec) -> Iterator[RankJob]:
        checkpoint, result_keys = self._checkpoints.latest(), None
        if spec.results_id is not None:
            if (expectation := self.coordinator.results.expected.get(spec.results_id)) is None:
                raise RemoteError(Failure.cancellation())
            result_keys = expectation.keys
        for rank in range(len(self.workers)):
            yield RankJob(
                self.session.id,
                self.attempt,
                self.id,
                messages.rank_key(spec.name, self.id, rank),
                self.timeout,
                spec.shared_payload,
                None if spec.rank_payloads is None else spec.rank_payloads[rank],
                spec.returns_results,
                spec.is_counted,
                show_progress=self.header.show_progress and rank == 0,
                result_key=None if result_keys is None else result_keys[rank],
                checkpoint=checkpoint,
                is_retry=self._retry.is_retry,
                can_retry=self._retry.can_retry,
            )

    # Waiting for the inputs

    def _waits_for_inputs(self) -> bool:
        scheduler = self.coordinator.scheduler
        return any(dask_internals.waits_for_inputs(scheduler, key) for key in self.task_keys)

    def _watch_inputs(self, now: float) -> None:
        """Computing the inputs may take any time, but bringing them to the ranks may not."""
        self._ping_workers(now)  # One that is frozen may be computing an input.
        memory, waited = self.coordinator.memory, now - self._submitted_at
        error = memory.pause_error(self.workers, waited, self.timeout) or stranded_error(
            self.coordinator.scheduler, self.task_keys, waited, self.timeout
        )
        if error:
            self.fail(error)
            return
        if self._waits_for_inputs():
            self._runnable_since = None
            self._time_out_if_silent(self.workers, now)
            return
        self._runnable_since = self._runnable_since or now
        waited, late = now - self._runnable_since, set(self.workers) - self._workers_with_inputs
        if waited > self.timeout:
            reason = (
                f"the job's inputs are ready, but after timeout={self.timeout:g} s not every "
                "worker has started its task. A worker starts none while it is busy or paused, "
                "or until the inputs have reached it"
            )
            self.time_out(reason + memory.describe_paused(late), late)
        elif waited > STALL_SECONDS and now >= self._next_input_check:
            self._next_input_check = now + min(0.1 * waited, 10)
            for worker in late & self._task_key_of.keys():
                self._in_background(self._fail_on_bad_input(worker))

    async def _fail_on_bad_input(self, worker: str) -> None:
        question = messages.CheckInputs(self.session.id, self._task_key_of[worker])
        replies = await self.coordinator.connections.poll([worker], question, ANSWER_SECONDS)
        if (failure := replies.get(worker)) is not None:
            self.fail(failure)

    # Noticing a frozen worker

    def _ping_workers(self, now: float) -> None:
        if now - self._last_ping > self.timeout / 4:
            self._last_ping = now
            self._listening_since = min(self._listening_since, now)
            self.coordinator.connections.ask(self.workers, messages.Ping())

    def _time_out_if_silent(self, workers: Iterable[str], now: float) -> None:
        if now - self._listening_since <= self.timeout or self._is_pinging_silent_workers:
            return
        connections, long_ago = self.coordinator.connections.by_worker, monotonic() - self.timeout
        silent = [w for w in workers if w in connections and connections[w].last_heard < long_ago]
        if silent:
            self._is_pinging_silent_workers = True
            self._in_background(self._ping_once_more(silent))

    async def _ping_once_more(self, workers: list[str]) -> None:
        """Ask again, as it may be the scheduler that has paused, with their messages unread."""
        replies = await self.coordinator.connections.poll(workers, messages.Ping(), ANSWER_SECONDS)
        self._is_pinging_silent_workers = False
        if silent := [worker for worker in workers if worker not in replies]:
            self.time_out(f"a member has been silent for timeout={self.timeout:g} s", silent)

    # Finding a mismatch before the deadline

    def _check_for_mismatch(self, now: float) -> None:
        if self._needs_mismatch_check and now >= self._next_mismatch_check:
            # Waiting for a slower rank is normal, so an older job is checked less often.
            self._next_mismatch_check = now + min(0.1 * (now - (self._started_at or now)), 10)
            self._needs_mismatch_check = False
            self._in_background(self._fail_on_mismatch())

    async def _fail_on_mismatch(self) -> None:
        if (mismatch := await self.find_mismatch()) is not None:
            self.fail(mismatch)

    # Ending

    def _on_result(self, worker: str, result: Any) -> None:
        if isinstance(result, RankResult):
            self._results[worker] = result
            if self.failure is not None:
                self.coordinator.replicas.discard(result.stored, worker)
                self._record_state_keys()
            elif result.stored is not None:
                self.coordinator.replicas.add(result.stored, worker, self.timeout)
                self._kept.append(result.stored.key)
            self._has_broken_rank |= result.is_broken
            # A rank that has returned may be the one that a stalled rank waits for.
            self._needs_mismatch_check |= self._has_stalled and bool(self.pending)
            if self.failure is not None:
                self._decide_on_rebuild()

    def _on_failure(self, failure: Failure) -> None:
        logger.info("job %r of session %s failed: %s", self._name, self.session.id, failure.text)
        self._spec = None
        is_loss = failure.kind is FailureKind.SESSION_CHANGED
        self._checkpoints.close(keep_latest=is_loss and self._retry.can_retry)
        for key in self._kept:
            self.coordinator.replicas.drop(key)
        self._record_state_keys()
        self.fail_tasks()
        if not self._succeeded.done():
            self._succeeded.set_result(False)
        if self._started_at is not None:
            self._decide_on_rebuild()

    async def _complete_kept_results(self, results_id: str) -> None:
        replicas, results = self.coordinator.replicas, self.coordinator.results
        self.set_deadline(None)
        try:
            for key in self._kept:
                await replicas.wait_until_safe(key)
        finally:
            # A copy that has failed is then only a symptom.
            if self._is_explaining_loss and self.failure is None:
                await self.wait_for_failure()
        if results_id not in results.expected:
            raise RemoteError(Failure.cancellation())
        results.complete(results_id, self.workers, self.coordinator.clock.now())
        self._kept = []

    def _record_state_keys(self) -> None:
        """Tell the session what the job left in ``state``, unless a retry may store that again."""
        info, is_loss = self.session.info, self.failure is not None and self.session.error
        if info is not None and info.generation == self._generation and not is_loss:
            for worker, result in self._results.items():
                if result.state_keys is not None:
                    self.session.record_state_keys(worker, result.state_keys)

    def _decide_on_rebuild(self) -> None:
        """Keep the communicators only if every rank ended cleanly after the same calls."""
        session = self.session
        if session.info is None or session.info.generation != self._generation:
            return
        session.needs_rebuild = True
        if self._has_broken_rank and not (
            self._has_aborted_communicators or session.is_replacing_members
        ):
            self._has_aborted_communicators = True
            abort_communicators(self.coordinator, session.id, session.info)
        if len(self._results) == len(self.workers):
            results, self._results = self._results.values(), {}
            agree = digests_agree(result.digests for result in results)
            session.needs_rebuild = self._has_broken_rank or not agree
            if session.needs_rebuild:
                Rebuild(self.coordinator, session)
