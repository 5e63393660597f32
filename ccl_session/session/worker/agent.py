"""A worker's end of its connection to the scheduler."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, assert_never

from distributed import Worker
from distributed.comm import Comm

from ccl_session.backends import make_unique_id, probe
from ccl_session.backends.bootstrap import PeerInfo
from ccl_session.backends.ccl.probe import NoGpuError
from ccl_session.backends.protocol import BackendOptions, ProbeResult
from ccl_session.collectives.context import JobAbortedError
from ccl_session.errors import BackendUnavailableError, SessionClosedError
from ccl_session.session import messages
from ccl_session.session.backend_options import backend_options
from ccl_session.session.dask_internals import settle_failed_fetches
from ccl_session.session.failure import Failure
from ccl_session.session.messages import ProbeRefusal, RankActivity, RankJob, RankResult
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.settings import Settings
from ccl_session.session.worker.attempt import Attempt
from ccl_session.session.worker.job_thread import JobThread
from ccl_session.session.worker.member import FAILED, Member
from ccl_session.session.worker.replicas import ReplicaClient, ReplicaStore
from ccl_session.session.worker.signals import InterruptGuard
from ccl_session.session.worker.watchdog import Watchdog

_T = TypeVar("_T")


@dataclass
class TaskData:
    """Where a job's Dask task leaves its inputs, and finds its result."""

    inputs: dict[Any, Any] = field(default_factory=dict)
    result: Any = None


class WorkerAgent:
    """Handles the scheduler's messages on the worker's event loop, which it never blocks.

    It owns the connection, the watchdog, the worker's replicas, and its ``Member`` in each
    session. Whatever may take long goes to the job thread.
    """

    def __init__(
        self, worker: Worker, comm: Comm, thread: JobThread, interrupts: InterruptGuard
    ) -> None:
        self.connection = RpcConnection(comm, self._handle)
        #: By session ID.
        self.members: dict[str, Member] = {}
        self.store = ReplicaStore()
        #: By job ID.
        self.task_data: dict[str, TaskData] = {}
        self._worker = worker
        self._thread = thread
        self._interrupts = interrupts
        self._loop = asyncio.get_running_loop()
        #: Members of closed sessions that the job thread has yet to free.
        self._closing: set[Member] = set()
        self._watchdog = Watchdog(
            lambda: [*self.members.values(), *self._closing], self.connection.tell
        )

    async def serve(self) -> None:
        """Serve until the connection ends. No session can go on then, so all are closed."""
        self._watchdog.start()
        try:
            await self.connection.serve()
        finally:
            self._watchdog.stop()
            self.store.by_key.clear()
            for member in list(self.members.values()):
                self._close(member)

    def _handle(self, message: messages.ToWorker) -> object:
        match message:
            case messages.Ping():
                return None
            case messages.Probe(backend, settings):
                self._interrupts.install()
                return self._thread.submit(lambda: self._probe(backend, settings))
            case messages.MakeUniqueId(backend, settings):
                return self._thread.submit(lambda: make_unique_id(backend, self._options(settings)))
            case messages.Prepare():
                return self._prepare(message)
            case messages.CopyReplica(key, nbytes):
                return self.store.copy_here(self._worker, key, nbytes)
            case messages.DropReplica(key):
                self.store.by_key.pop(key, None)
                return None
            case messages.GetActivity(session_id, attempt):
                member = self.members.get(session_id)
                has_begun = member is not None and member.recorded_attempt == attempt
                snapshot = member.context.snapshot() if member and has_begun else None
                return RankActivity(snapshot, self._thread.stack())
        if (member := self.members.get(message.session_id)) is not None:
            return self._handle_for_member(member, message)
        if isinstance(message, messages.Connect | RankJob | messages.GetStats):
            raise SessionClosedError(f"worker {self._worker.address} has left the session")
        return None

    def _handle_for_member(self, member: Member, message: messages.ToMember) -> object:
        match message:
            case RankJob():
                return self._run_job(member, message)
            case messages.Connect(attempt=number):
                return self._start(member, Attempt(number), partial(member.connect, message))
            case messages.AbortAttempt(attempt=number, collectives_begun=begun):
                # The attempt may have ended while the message was on its way.
                if member.attempt is not None and member.attempt.number == number:
                    self._watchdog.abort_attempt(member, member.attempt, begun)
            case messages.AbortCommunicators():
                member.abort_communicators()
            case messages.FailSession(failure=failure):
                member.context.abort(failure.unpack())
            case messages.ReleaseKey(pickled_key=key):
                self._thread.submit(partial(member.release, key))
            case messages.CloseSession():
                return self._close(member)
            case messages.CheckInputs(task_key=key):
                return self._check_inputs(member, key)
            case messages.GetStats():
                return member.stats()
            case messages.GetTimeline():
                return member.timeline()
            case _:
                assert_never(message)
        return None

    def _options(self, settings: Settings) -> BackendOptions:
        return backend_options(self._worker.address, settings, self._worker)

    def _probe(self, backend: str, settings: Settings) -> ProbeResult | ProbeRefusal:
        try:
            return probe(backend, self._options(settings))
        except BackendUnavailableError as error:
            # Not str(error), which would drop the advice of an AdviceText.
            return ProbeRefusal(error.args[0], has_gpu=not isinstance(error, NoGpuError))

    def _prepare(self, message: messages.Prepare) -> asyncio.Future[PeerInfo]:
        self._interrupts.install()
        session_id = message.session_id
        if (member := self.members.get(session_id)) is None:
            replicas = ReplicaClient(self._worker, self.store, self.connection)
            notify = self._tell_from_any_thread
            member = Member(self._worker, session_id, message.spec, notify, replicas)
            self.members[session_id] = member
        else:
            member.context.abort(JobAbortedError("the session's communicators are being rebuilt"))
        return self._start(member, Attempt(message.attempt), member.prepare)

    def _run_job(self, member: Member, job: RankJob) -> asyncio.Future[RankResult]:
        data = self.task_data.get(job.job_id) or TaskData()
        is_for_task = not job.returns_results and job.result_key is None
        reply: asyncio.Future[RankResult] = self._loop.create_future()

        def conclude(done: asyncio.Future[Any]) -> None:
            if done.exception() is not None:
                member.context.mark_broken()
            result: Any = FAILED if done.exception() else done.result()
            ok = result is not FAILED
            data.result = result if is_for_task else None
            ended = member.end_job(ok, result if ok and not is_for_task else None)
            reply.set_result(ended._replace(task_has_value=data.result is not None))

        member.context.reserve_for_job()
        work = partial(member.run, job, data.inputs)
        self._start(member, Attempt(job.attempt, job.timeout), work).add_done_callback(conclude)
        return reply

    def _start(
        self, member: Member, attempt: Attempt, work: Callable[[], _T]
    ) -> asyncio.Future[_T]:
        """Have the job thread do the work, with the member in this attempt until it is done."""

        def end(_: object) -> None:
            if member.attempt is attempt:
                member.attempt = None

        member.attempt = attempt
        done = self._thread.submit(work)
        done.add_done_callback(end)
        return done

    def _check_inputs(self, member: Member, task_key: str) -> Failure | None:
        errors = settle_failed_fetches(self._worker, task_key)
        if not errors:
            return None
        rank, keys = member.spec.rank, " or ".join(map(repr, errors))
        where = f"Raised as Dask sent input {keys} to rank {rank}, worker {self._worker.address}."
        return Failure.of(next(iter(errors.values())), where)

    def _close(self, member: Member) -> asyncio.Future[None]:
        del self.members[member.session_id]
        member.context.mark_closed()
        if not self.members:
            self._interrupts.restore()
        self._closing.add(member)
        closed = self._thread.submit(member.close)
        closed.add_done_callback(lambda _: self._closing.discard(member))
        return closed

    def _tell_from_any_thread(self, message: messages.FromWorker) -> None:
        with suppress(RuntimeError):  # The worker's loop has closed.
            self._loop.call_soon_threadsafe(self.connection.tell, message)
