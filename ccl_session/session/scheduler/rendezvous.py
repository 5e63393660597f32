"""Forms a session, for ``init`` and ``recover``: finds its workers and connects them."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from ccl_session._advice import Advice, AdviceText
from ccl_session.errors import CommsTimeoutError, WorkerLostError
from ccl_session.session import messages
from ccl_session.session.dask_internals import present_workers
from ccl_session.session.failure import Failure
from ccl_session.session.messages import RequestHeader, SessionInfo
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.scheduler import worker_order
from ccl_session.session.scheduler.backend_choice import choose_backend
from ccl_session.session.scheduler.building import build
from ccl_session.session.scheduler.operation import Coordinator, Operation
from ccl_session.session.scheduler.session_state import SessionState
from ccl_session.session.scheduler.teardown import close_session

#: How long a recovery waits for a worker's answer, and for one that was unresponsive before.
_PING_SECONDS, _UNRESPONSIVE_PING_SECONDS = 10.0, 0.5
_RECOVERY_FAILED = "the session's recovery failed; call recover() again"
_NO_WORKERS = AdviceText(
    "the cluster has no workers for this session; start some",
    Advice(", list them in {}", "workers"),
    Advice(", or pass {} to wait for them", "n_workers"),
)


class Rendezvous(Operation):
    """Gives a session its members and communicators, or leaves nothing behind on them.

    ``requested`` are the workers that the user listed, if any. ``first_generation`` counts only for
    ``init``, as a recovery takes the one after the session's last. The result is a list of
    warnings for the user. It is used on the scheduler's loop.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        session: SessionState,
        client: RpcConnection,
        header: RequestHeader,
        requested: Sequence[Hashable] | None,
        first_generation: int = 0,
        is_automatic: bool = False,
    ) -> None:
        super().__init__(coordinator, session, client, header)
        self._requested = requested
        self._first_generation = first_generation
        self._is_automatic = is_automatic
        self._candidates: set[str] = set()
        self._is_building = False
        session.rendezvous.add(self.outcome)
        self.outcome.add_done_callback(session.rendezvous.discard)

    def needed_workers(self) -> Iterable[str]:
        return self.pending if self.outcome.done() else self._candidates

    async def work(self) -> list[str]:
        session, settings = self.session, self.session.settings
        self.set_deadline(self.timeout, f"earlier jobs still run after timeout={self.timeout:g} s")
        if session.unresponsive & self.coordinator.stuck_workers().keys():
            # The queued jobs would only wait for a member that is about to be left out.
            self._cancel_obsolete_operations()
        await self.wait_for_earlier_operations()
        self.set_deadline(None)
        self.workers = await self._wait_for_workers()
        names = present_workers(self.coordinator.scheduler)
        names = {worker: names.get(worker, worker) for worker in self.workers}
        shape = settings.grid(len(self.workers))

        seconds = settings.init_timeout
        self.set_deadline(seconds, f"the session was not formed within init_timeout={seconds:g} s")
        self.show_progress("checking workers", 0, None)
        self._candidates = set(self.workers)
        await asyncio.gather(*map(self._connect_to, self.workers))
        await self.reserve_workers()
        old = session.info
        backend, probes, warnings = await choose_backend(
            self, old.backend if old else settings.backend
        )
        are_listed = self._requested is not None or session.has_listed_workers
        if not are_listed:
            self.workers = worker_order.in_default_order(names, probes)
        generation = old.generation + 1 if old else self._first_generation
        probes_by_rank = tuple(probes[worker] for worker in self.workers)
        info = SessionInfo(generation, backend, shape, tuple(self.workers), probes_by_rank)

        self.show_progress("connecting", 0, None)
        self._is_building = session.is_replacing_members = True
        session.lose_state(self._is_automatic)
        self.coordinator.connections.tell(session.workers, messages.CloseSession(session.id))
        await build(self, info)
        session.error, session.is_replacing_members = None, False
        session.has_listed_workers = are_listed
        session.holdings, session.causes = {}, {}
        session.publish(info)
        self._cancel_obsolete_operations()
        return warnings

    def _cancel_obsolete_operations(self) -> None:
        for operation in self.coordinator.operations_of(self.session):
            operation.on_session_recovered()

    async def _wait_for_workers(self) -> list[str]:
        """Return the future members, after waiting for as many as the settings ask for."""
        settings, clock = self.session.settings, self.coordinator.clock
        deadline = clock.now() + settings.init_timeout
        while True:
            most, least = self._bounds()
            is_late = clock.now() > deadline or least is None
            try:
                workers = await self._available_workers(most)
            except LookupError as error:
                if is_late:
                    raise ValueError(str(error)) from None
                workers = []
            count = len(workers)
            is_enough = count >= (least or 1)
            if is_enough and self._can_stop_waiting(count):
                return workers
            if is_late:
                if is_enough:
                    return workers  # If they do not fill the grid, that error is next.
                raise self._too_few(count, least)
            self.show_progress("waiting for workers", count, most or least)
            await asyncio.sleep(0.05)

    def _bounds(self) -> tuple[int | None, int | None]:
        """Return the most workers to take, and the fewest to wait for. None is no limit or wait."""
        settings = self.session.settings
        least = settings.min_workers or settings.n_workers
        if self._requested is not None:
            return len(self._requested), least and len(self._requested)
        if not self._is_automatic:
            return settings.n_workers, least
        limits = settings.n_workers, self.coordinator.results.most_ranks(self.session.id)
        most = min(filter(None, limits), default=None)
        return most, min(least or 1, most or least or 1)

    def _can_stop_waiting(self, count: int) -> bool:
        """Return whether to go on with this many workers now, though more may come."""
        session, (most, least) = self.session, self._bounds()
        if least is None or (session.has_listed_workers and self._requested is None):
            return True
        if self._requested is None and session.settings.n_workers is None:
            return session.settings.fits(count)
        return count == most

    def _too_few(self, count: int, least: int | None) -> Exception:
        settings = self.session.settings
        if least is None or not (settings.min_workers or settings.n_workers):
            return ValueError(_NO_WORKERS)
        setting = "n_workers" if settings.min_workers is None else "min_workers"
        return CommsTimeoutError(
            f"only {count} of {setting}={least} workers were there after "
            f"init_timeout={settings.init_timeout:g} s; start more, or wait longer"
        )

    async def _available_workers(self, wanted: int | None) -> list[str]:
        """Return up to ``wanted`` workers. A recovery prefers the members that still answer."""
        session, names = self.session, present_workers(self.coordinator.scheduler)
        if self._requested is not None:
            return worker_order.resolve(self._requested, names)
        if session.info is None:
            return worker_order.in_default_order(names)[:wanted]
        members = [worker for worker in session.workers if worker in names]
        responsive = (await self._responsive(members))[:wanted]
        if session.has_listed_workers:
            return responsive
        others = worker_order.in_default_order({w: names[w] for w in names.keys() - members})
        while others and (wanted is None or len(responsive) < wanted):
            more = len(others) if wanted is None else wanted - len(responsive)
            responsive += await self._responsive(others[:more])
            del others[:more]
        return worker_order.in_default_order({worker: names[worker] for worker in responsive})

    async def _responsive(self, workers: list[str]) -> list[str]:
        self._candidates.update(workers)
        answered = await asyncio.gather(*map(self._answers_ping, workers))
        return [worker for worker, ok in zip(workers, answered, strict=True) if ok]

    async def _answers_ping(self, worker: str) -> bool:
        was_unresponsive = worker in self.session.unresponsive
        seconds = (
            _UNRESPONSIVE_PING_SECONDS if was_unresponsive else min(self.timeout, _PING_SECONDS)
        )
        try:
            async with asyncio.timeout(seconds):
                connection = await self.coordinator.connections.connect(worker)
                await connection.ask(messages.Ping())
        except OSError:
            self.session.unresponsive.add(worker)
            return False
        return True

    async def _connect_to(self, worker: str) -> None:
        try:
            await self.coordinator.connections.connect(worker)
        except OSError:
            self.on_worker_lost(worker)

    def _on_failure(self, failure: Failure) -> None:
        session = self.session
        if self._is_building:
            session.is_replacing_members = False
            self.coordinator.connections.tell(self.workers, messages.CloseSession(session.id))
        if session.info is None:
            close_session(self.coordinator, session)
        elif self._is_building and session.info.status != "closed":
            session.error = Failure.of(WorkerLostError(_RECOVERY_FAILED))
            session.publish(replace(session.info, status="broken"))
