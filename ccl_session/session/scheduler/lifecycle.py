"""The operations that form a session, mend it, free part of its state, and end it."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from time import monotonic

from ccl_session.errors import CommsTimeoutError, WorkerLostError
from ccl_session.session.dask_internals import present_workers
from ccl_session.session.failure import Failure
from ccl_session.session.link import Link
from ccl_session.session.messages import Header, View
from ccl_session.session.scheduler import selection
from ccl_session.session.scheduler.building import build, rebuild_if_needed
from ccl_session.session.scheduler.operation import Operation
from ccl_session.session.scheduler.state import Session, State

#: How long recovery waits for a worker's answer, and for one that was silent before.
_ANSWER_SECONDS, _SILENT_ANSWER_SECONDS = 10.0, 0.5
_RECOVERY_FAILED = "the session's recovery failed; call recover() again"


class Formation(Operation):
    """``init`` if the session has no view yet, else ``recover``. All or nothing."""

    def __init__(
        self,
        state: State,
        session: Session,
        client: Link,
        header: Header,
        requested: Sequence[object] | None,
        generation: int,
    ) -> None:
        super().__init__(state, session, client, header)
        self._requested = requested
        self._generation = generation
        self._candidates: set[str] = set()
        self._is_building = False
        session.recoveries.add(self.outcome)
        self.outcome.add_done_callback(session.recoveries.discard)

    def needs_links(self) -> Iterable[str]:
        return self.pending if self.outcome.done() else self._candidates

    async def work(self) -> tuple[View, list[str]]:
        session, settings = self.session, self.session.settings
        self.set_deadline(self.timeout, f"earlier jobs still run after timeout={self.timeout:g} s")
        if session.silent & self.state.stuck_workers().keys():
            self._clear_the_way()  # Those jobs would only wait for a member that is to be left.
        await self.let_earlier_work_end()
        self.set_deadline(None)
        self.workers = await self._gather_workers()
        names = present_workers(self.state.scheduler)
        names = {worker: names.get(worker, worker) for worker in self.workers}
        shape = settings.grid(len(self.workers))

        seconds = settings.init_timeout
        self.set_deadline(seconds, f"the session was not formed within init_timeout={seconds:g} s")
        self.show_progress("checking workers", 0, None)
        self._candidates = set(self.workers)
        await asyncio.gather(*map(self._link_or_lose, self.workers))
        await self.take_turn()
        old = session.view
        backend, findings, warnings = await selection.choose_backend(
            self, old.backend if old else settings.backend
        )
        chosen = self._requested is not None or session.on_chosen_workers
        if not chosen:
            self.workers = selection.in_default_order(names, findings)
        generation = old.generation + 1 if old else self._generation
        in_order = tuple(findings[worker] for worker in self.workers)
        view = View(generation, backend, shape, tuple(self.workers), in_order)

        self.show_progress("connecting", 0, None)
        self._is_building = session.is_moving = True
        for worker in session.workers:
            self.state.tell(worker, "close", session.id)
        await build(self, view)
        session.breakage, session.on_chosen_workers, session.is_moving = None, chosen, False
        session.publish(view)
        self._clear_the_way()
        return view, warnings

    def _clear_the_way(self) -> None:
        for operation in self.state.operations_of(self.session):
            operation.give_way()

    async def _gather_workers(self) -> list[str]:
        settings = self.session.settings
        wanted = settings.n_workers if self._requested is None else len(self._requested)
        deadline = monotonic() + settings.init_timeout
        may_wait = settings.n_workers is not None
        while True:
            try:
                workers = await self._available(wanted)
            except LookupError as error:
                if not may_wait or monotonic() > deadline:
                    raise ValueError(str(error)) from None
                workers = []
            if not may_wait or len(workers) == wanted:
                break
            if monotonic() > deadline:
                raise CommsTimeoutError(
                    f"only {len(workers)} of n_workers={wanted} workers were there after "
                    f"init_timeout={settings.init_timeout:g} s; start more, or wait longer"
                )
            self.show_progress("waiting for workers", len(workers), wanted)
            await asyncio.sleep(0.05)
        if not workers:
            raise ValueError(
                "the cluster has no workers for this session; start some, list them in workers=, "
                "or pass n_workers= to wait for them"
            )
        return workers

    async def _available(self, wanted: int | None) -> list[str]:
        session, names = self.session, present_workers(self.state.scheduler)
        if self._requested is not None:
            return selection.resolve(self._requested, names)
        if session.view is None:
            return selection.in_default_order(names)[:wanted]
        members = [worker for worker in session.workers if worker in names]
        if session.on_chosen_workers:
            return (await self._answering(members))[:wanted]
        others = selection.in_default_order({w: names[w] for w in names.keys() - members})
        answering = (await self._answering(members))[:wanted]
        while others and (wanted is None or len(answering) < wanted):
            more = len(others) if wanted is None else wanted - len(answering)
            answering += await self._answering(others[:more])
            del others[:more]
        return selection.in_default_order({worker: names[worker] for worker in answering})

    async def _answering(self, workers: list[str]) -> list[str]:
        self._candidates.update(workers)
        silent, patience = self.session.silent, min(self.timeout, _ANSWER_SECONDS)

        async def answers(worker: str) -> bool:
            try:
                async with asyncio.timeout(
                    _SILENT_ANSWER_SECONDS if worker in silent else patience
                ):
                    await (await self.state.link(worker)).ask("ping")
            except OSError:
                silent.add(worker)
                return False
            return True

        verdicts = await asyncio.gather(*map(answers, workers))
        return [worker for worker, verdict in zip(workers, verdicts, strict=True) if verdict]

    async def _link_or_lose(self, worker: str) -> None:
        try:
            await self.state.link(worker)
        except OSError:
            self.lose(worker)

    def _on_failure(self, failure: Failure) -> None:
        session = self.session
        if self._is_building:
            session.is_moving = False
            for worker in self.workers:
                self.state.tell(worker, "close", session.id)
        if session.view is None:
            self.state.close(session)
        elif self._is_building and session.view.state != "closed":
            session.breakage = Failure.of(WorkerLostError(_RECOVERY_FAILED))
            session.publish(state="broken")


class Repair(Operation):
    """Rebuilds the communicators after a failure, as calls from outside jobs cannot ask for it."""

    def __init__(self, state: State, session: Session) -> None:
        header = Header(session.id, uuid.uuid4().hex, -1, session.settings.timeout)
        super().__init__(state, session, session.owner, header)

    async def work(self) -> None:
        self.workers = self.session.workers
        view = self.session.usable_view()
        await self.take_turn()
        await rebuild_if_needed(self, self.session.usable_view(view.generation))

    def give_way(self) -> None:
        self.fail(Failure.cancellation())


class Release(Operation):
    """Drops a key behind the thread's earlier jobs. No worker waits for another."""

    def __init__(
        self, state: State, session: Session, client: Link, header: Header, pickled_key: bytes
    ) -> None:
        super().__init__(state, session, client, header)
        self._pickled_key = pickled_key

    async def work(self) -> None:
        await self.lane.granted.wait()
        turns = self.state.turns
        places = {worker: turns.request([worker]) for worker in self.session.workers}
        turns.leave(self.lane)

        async def release(worker: str) -> None:
            await places[worker].granted.wait()
            self.state.tell(worker, "release", self.session.id, self._pickled_key)
            turns.leave(places[worker])

        try:
            await asyncio.gather(*map(release, places))
        finally:
            for place in places.values():
                turns.leave(place)


class Destruction(Operation):
    async def work(self) -> None:
        state, session = self.state, self.session
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timeout):
                await self.let_earlier_work_end()
        promises = state.close(session, spare=self)
        deadline = monotonic() + min(self.timeout, session.settings.init_timeout)
        # A rank that goes on computing in a failed job frees the session when it returns.
        while monotonic() < deadline:
            excused = {*state.stuck_workers(), *session.silent}
            waiting = [
                p for worker, p in promises.items() if not p.done() and worker not in excused
            ]
            if not waiting:
                break
            await asyncio.wait(waiting, timeout=0.1)

    def needs_links(self) -> Iterable[str]:
        return self.session.workers

    def _on_failure(self, failure: Failure) -> None:
        self.state.close(self.session)
