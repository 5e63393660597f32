"""A job: wait for its inputs and its turn, run it on every rank, and compare their records."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any

from ccl_session.backends import GPU_BACKENDS
from ccl_session.collectives.diagnosis import digests_agree
from ccl_session.collectives.snapshots import STALL_SECONDS
from ccl_session.errors import CommsError
from ccl_session.session import dask_internals
from ccl_session.session.failure import Failure, Fault
from ccl_session.session.link import Link
from ccl_session.session.logs import logger
from ccl_session.session.messages import JOB_IN_JOB, Header, JobSpec, Order, Report
from ccl_session.session.scheduler import inquiry
from ccl_session.session.scheduler.building import rebuild_if_needed
from ccl_session.session.scheduler.lifecycle import Repair
from ccl_session.session.scheduler.operation import Operation
from ccl_session.session.scheduler.state import RECOVERED, Session, State

_RECORDS_DIFFER = (
    "the ranks did not make the same calls. The first difference is too long ago to be shown; "
    "with check=True it is found where it happens"
)


class Job(Operation):
    def __init__(
        self, state: State, session: Session, client: Link, header: Header, spec: JobSpec
    ) -> None:
        super().__init__(state, session, client, header)
        self.workers = session.workers
        self.keys = spec.keys or []
        self._keys_by_worker = {w: [key] for w, key in zip(self.workers, self.keys, strict=False)}
        self._name, self._generation = spec.name, spec.generation
        #: If it overtook them, it could hold them up until their deadline.
        self._recoveries = set(session.recoveries)
        self._spec: JobSpec | None = spec
        #: Whether all ranks have succeeded. Each rank's task waits for it.
        self._verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._ready: set[str] = set()
        self._all_ready = asyncio.Event()
        self._due_since: float | None = None
        self._started = 0.0
        self._reports: dict[str, Report] = {}
        self._suspect = False
        self._has_stalled = False
        self._is_interrupted = self._has_aborted = False
        self._next_inquiry = self._next_input_check = 0.0
        self._last_ping = monotonic()
        #: From when on a member's silence counts.
        self._listening_since = math.inf
        self._is_asking_silent = False

    async def work(self) -> list[bytes | None] | None:
        spec, self._spec = self._spec, None
        assert spec is not None
        self.session.usable_view(spec.generation)
        if (parent := self.state.operations.get(spec.parent)) is not None and parent.pending:
            raise CommsError(JOB_IN_JOB)
        await self.lane.granted.wait()
        if self.keys:
            await self._all_ready.wait()
        if self._recoveries:
            await asyncio.wait(self._recoveries)
        await self.take_turn()
        await rebuild_if_needed(self, self.session.usable_view(spec.generation))

        self._started = self._listening_since = monotonic()
        if spec.job_timeout is not None:
            reason = f"job {spec.name!r} did not end within job_timeout={spec.job_timeout:g} s"
            self.set_deadline(spec.job_timeout, reason)
        orders = {w: (self.session.id, self._order(spec, r)) for r, w in enumerate(self.workers)}
        reports: list[Report] = await self.step("run", orders)
        if not all(report.ok for report in reports):
            await self.until_failed()
        if not digests_agree(report.digests for report in reports):
            raise await inquiry.explain_mismatch(self, _RECORDS_DIFFER)
        self.session.silent.clear()
        if totals := {rank: r.totals for rank, r in enumerate(reports) if r.totals}:
            self.client.tell("traffic", self.session.id, totals)
        dask_internals.mark_spent(self.state.scheduler, self.keys)
        self._verdict.set_result(True)
        self._reports.clear()
        return [report.result for report in reports] if spec.returns else None

    def offer(self, worker: str) -> asyncio.Future[bool]:
        """The worker's task has its inputs."""
        self.fail_tasks(self._keys_by_worker.get(worker))
        self._ready.add(worker)
        if len(self._ready) == len(self.workers):
            self._all_ready.set()
        return self._verdict

    def fail_tasks(self, keys: list[str] | None = None) -> None:
        """Repeatable, as the tasks may reach the scheduler after the job has failed."""
        if self.failure is not None:
            dask_internals.mark_spent(self.state.scheduler, keys or self.keys)
            dask_internals.fail_tasks(self.state.scheduler, keys or self.keys, self.failure)

    def note_stall(self) -> None:
        self._suspect = self._has_stalled = True
        self._look_into_stall(monotonic())

    def report_fault(self, fault: Fault, failure: Failure, calls_begun: int | None) -> None:
        """NCCL may fail on calls that differ before they stall, and the difference says more."""
        view = self.session.view
        on_gpu = bool(self._started) and view is not None and view.backend in GPU_BACKENDS
        if on_gpu and fault is Fault.RAISED and calls_begun is None:  # Not by the job's own code.
            self._explain(self._mismatch_or(failure))
            return
        if on_gpu and fault is Fault.DISCONNECTED:
            self._aside(self._fail_on_mismatch())
        super().report_fault(fault, failure, calls_begun)

    def note_interruption(self) -> None:
        """A rank's call was cut short. The others go on until the failure has been explained."""
        self._is_interrupted = True
        if self.failure is not None:
            self._judge_damage()

    def lose(self, worker: str) -> None:
        if self.session.breakage is not None:
            self.fail(self.session.breakage)
        super().lose(worker)

    def give_way(self) -> None:
        if not self._started:
            self.fail(CommsError(RECOVERED))

    def is_under_way(self) -> bool:
        is_due = self.lane.granted.is_set() and not self._waits_for_inputs()
        return not self.outcome.done() and (self.turn is not None or is_due)

    def tick(self, now: float, stuck: Mapping[str, float]) -> None:
        super().tick(now, stuck)
        if self._started:
            self._look_into_stall(now)
            self._time_out_if_silent(self.pending, now)
        elif self.turn is None and self.lane.granted.is_set() and not self.session.recoveries:
            self._due_since = None if self._waits_for_inputs() else self._due_since or now
            self._ping_members(now)  # One of them may be computing an input.
            if self._due_since is None:
                self._time_out_if_silent(self.workers, now)
            elif now - self._due_since > self.timeout:
                reason = (
                    f"the job's inputs are ready, but after timeout={self.timeout:g} s not every "
                    "worker has started its task. A worker starts none while it is busy or paused, "
                    "or until the inputs have reached it"
                )
                self.time_out(reason, set(self.workers) - self._ready)
            else:
                self._look_into_late_tasks(now, now - self._due_since)

    def _order(self, spec: JobSpec, rank: int) -> Order:
        own = None if spec.own is None else spec.own[rank]
        shows = self.header.show_progress and rank == 0
        return Order(self.timeout, spec.shared, own, spec.returns, spec.counted, shows)

    def _waits_for_inputs(self) -> bool:
        return any(dask_internals.waits_for_inputs(self.state.scheduler, key) for key in self.keys)

    def _ping_members(self, now: float) -> None:
        if now - self._last_ping > self.timeout / 4:
            self._last_ping = now
            self._listening_since = min(self._listening_since, now)
            for worker in self.workers:
                self.state.ask(worker, "ping")

    def _time_out_if_silent(self, workers: Iterable[str], now: float) -> None:
        links, long_ago = self.state.links, now - self.timeout
        silent = [w for w in workers if w in links and links[w].last_heard < long_ago]
        if silent and self._listening_since < long_ago and not self._is_asking_silent:
            self._is_asking_silent = True
            self._aside(self._ask_once_more(silent))

    async def _ask_once_more(self, suspects: list[str]) -> None:
        """It may be the scheduler that has paused, with their messages still unread."""
        answers = await self.state.poll(suspects, inquiry.ANSWER_SECONDS, "ping")
        self._is_asking_silent = False
        if silent := [worker for worker in suspects if worker not in answers]:
            self.time_out(f"a member has been silent for timeout={self.timeout:g} s", silent)

    def _look_into_late_tasks(self, now: float, waited: float) -> None:
        if waited > STALL_SECONDS and now >= self._next_input_check:
            self._next_input_check = now + min(0.1 * waited, 10)
            for worker in self._keys_by_worker.keys() - self._ready:
                self._aside(self._fail_on_bad_input(worker))

    async def _fail_on_bad_input(self, worker: str) -> None:
        question = "check_inputs", self.session.id, *self._keys_by_worker[worker]
        answers = await self.state.poll([worker], inquiry.ANSWER_SECONDS, *question)
        if (failure := answers.get(worker)) is not None:
            self.fail(failure)

    def _look_into_stall(self, now: float) -> None:
        if self._suspect and now >= self._next_inquiry:
            # Waiting for a slower rank is normal, so an older job is asked less often.
            self._next_inquiry = now + min(0.1 * (now - self._started), 10)
            self._suspect = False
            self._aside(self._fail_on_mismatch())

    async def _fail_on_mismatch(self) -> None:
        if (mismatch := await inquiry.find_mismatch(self)) is not None:
            self.fail(mismatch)

    async def _mismatch_or(self, failure: Failure) -> BaseException | Failure:
        return await inquiry.find_mismatch(self) or failure

    def _on_result(self, worker: str, result: Any) -> None:
        if isinstance(result, Report):
            self._reports[worker] = result
            self._is_interrupted |= result.interrupted
            self._suspect |= self._has_stalled and bool(self.pending)
            if self.failure is not None:
                self._judge_damage()

    def _on_failure(self, failure: Failure) -> None:
        logger.info("job %r of session %s failed: %s", self._name, self.session.id, failure.text)
        self._spec = None
        self.fail_tasks()
        if not self._verdict.done():
            self._verdict.set_result(False)
        if self._started:
            self._judge_damage()

    def _judge_damage(self) -> None:
        """The communicators are kept only if every rank ended cleanly after the same calls."""
        if self.session.view is None or self.session.view.generation != self._generation:
            return
        self.session.needs_rebuild = True
        if self._is_interrupted and not (self._has_aborted or self.session.is_moving):
            self._has_aborted = True
            self.state.abort_communicators(self.session, self.session.view)
        if len(self._reports) == len(self.workers):
            reports, self._reports = self._reports.values(), {}
            agree = digests_agree(report.digests for report in reports)
            self.session.needs_rebuild = not agree or self._is_interrupted
            if self.session.needs_rebuild:
                Repair(self.state, self.session)
