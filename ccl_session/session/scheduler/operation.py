"""Anything that takes a turn on workers: its order, its deadlines, and its one outcome."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

from ccl_session.errors import CommsError
from ccl_session.session.failure import Failure, FailureError, Fault
from ccl_session.session.link import Link, LinkClosedError
from ccl_session.session.messages import Header
from ccl_session.session.scheduler import inquiry
from ccl_session.session.scheduler.state import Session, State, loss
from ccl_session.session.scheduler.turns import Turn

#: A broken connection is usually a dying worker, of which the scheduler hears within this time.
_LOSS_SECONDS = 2.0


class Operation(ABC):
    def __init__(self, state: State, session: Session, client: Link, header: Header) -> None:
        self.state, self.session, self.client = state, session, client
        self.id, self.timeout = header.id, header.timeout
        self.header = header
        #: In rank order. The loss of any of them fails the operation.
        self.workers: list[str] = []
        #: The workers that have yet to answer a step.
        self.pending: set[str] = set()
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.failure: Failure | None = None
        self.failed_at = 0.0
        self.turn: Turn | None = None
        self.lane = state.turns.request([(session.id, client, header.lane)])
        self._since = monotonic()
        self._deadline: tuple[float, str] | None = None
        self._explaining = False
        self._side_tasks: set[asyncio.Task[Any]] = set()
        self._task = asyncio.create_task(self.work())
        self._task.add_done_callback(self._on_work_done)
        state.operations[self.id] = self

    @abstractmethod
    async def work(self) -> Any: ...

    def needs_links(self) -> Iterable[str]:
        return self.pending if self.outcome.done() else self.workers

    def is_under_way(self) -> bool:
        """Whether it will end without anything more from outside the session."""
        return self.turn is not None and not self.outcome.done()

    def fail(self, error: BaseException | Failure, calls_begun: int | None = None) -> None:
        """The first failure is the outcome. Workers stay taken until each has answered."""
        if self.outcome.done():
            return
        if isinstance(error, CommsError | ValueError):
            error.__traceback__ = None  # Its message is all; the scheduler's frames would distract.
        self.failure = error if isinstance(error, Failure) else Failure.of(error)
        self.failed_at = monotonic()
        self.outcome.set_exception(FailureError(self.failure))
        self.outcome.exception()
        self._task.cancel()
        for worker in self.pending:
            self.state.tell(worker, "abort", self.id, calls_begun)
        self._on_failure(self.failure)

    def lose(self, worker: str) -> None:
        self.fail(loss(self.workers, [self.workers.index(worker)], "try again"))

    def give_way(self) -> None:  # noqa: B027
        """A recovery makes what has not begun on the old communicators pointless."""

    def report_fault(self, fault: Fault, failure: Failure, calls_begun: int | None) -> None:
        if fault is Fault.RAISED:
            self.fail(failure, calls_begun)
        elif fault is Fault.DISCONNECTED:
            self._aside(self._fail_unless_explained(failure))
        elif fault is Fault.TIMED_OUT:
            self.time_out(f"a call did not complete within timeout={self.timeout:g} s")
        else:
            self._explain(inquiry.explain_mismatch(self, failure.text))

    def time_out(self, reason: str, absent: Collection[str] = ()) -> None:
        if not (self._explaining or self.outcome.done()):
            self._explain(inquiry.explain_timeout(self, reason, absent))

    def tick(self, now: float, stuck: Mapping[str, float]) -> None:
        if self._deadline is not None and now > self._deadline[0]:
            self.time_out(self._deadline[1])
        elif self.turn is not None and stuck and not self.turn.granted.is_set():
            expired = [
                worker
                for worker in self.workers
                if worker in stuck and now - max(stuck[worker], self._since) > self.timeout
            ]
            if expired:
                reason = f"an earlier job failed, but still runs after timeout={self.timeout:g} s"
                self.time_out(reason, expired)

    def show_progress(self, label: str | None, done: float, total: float | None) -> None:
        if self.header.show_progress:
            self.client.tell("progress", self.id, label, done, total)

    def set_deadline(self, seconds: float | None, reason: str = "") -> None:
        self._deadline = None if seconds is None else (monotonic() + seconds, reason)

    async def take_turn(self) -> None:
        # In the session's queue too, as a recovery may share no worker with the jobs around it.
        self.turn = self.state.turns.request([self.session, *self.workers])
        self.state.turns.leave(self.lane)
        self._since = monotonic()
        await self.turn.granted.wait()

    async def let_earlier_work_end(self) -> None:
        await self.lane.granted.wait()
        earlier = self.state.operations_of(self.session)
        earlier = earlier[: earlier.index(self)]
        while any(operation.is_under_way() for operation in earlier):
            await asyncio.sleep(0.002)

    async def step(self, op: str, arguments: Mapping[str, Sequence[object]]) -> list[Any]:
        """Has these workers' job threads do something, and returns all their answers."""
        self._since = monotonic()
        answers = []
        for worker, args in arguments.items():
            answer = self.state.links[worker].ask(op, self.id, *args)
            answer.add_done_callback(partial(self._on_answer, worker))
            self.pending.add(worker)
            answers.append(answer)
        await asyncio.wait(answers)
        if any(answer.exception() for answer in answers):
            await self.until_failed()
        return [answer.result() for answer in answers]

    async def until_failed(self) -> None:
        """For when the failure is certain, and its explanation is on its way."""
        await asyncio.sleep(2 * _LOSS_SECONDS + inquiry.ANSWER_SECONDS)
        raise CommsError("a rank failed, and the cause did not reach the scheduler")

    def _on_failure(self, failure: Failure) -> None:  # noqa: B027
        pass

    def _on_result(self, worker: str, result: Any) -> None:  # noqa: B027
        pass

    def _on_answer(self, worker: str, answer: asyncio.Future[Any]) -> None:
        self.pending.discard(worker)
        error = answer.exception()
        if error is None:
            self._on_result(worker, answer.result())
        elif isinstance(error, LinkClosedError):
            self.lose(worker)
        else:
            failure = Failure.of(error)
            self.report_fault(failure.fault, failure, None)
        if self._task.done():
            if self.turn is not None:
                self.state.turns.leave_one(self.turn, worker)
            self._forget_if_answered()

    def _on_work_done(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            self.fail(Failure.cancellation())
        elif (error := task.exception()) is not None:
            self.fail(error)
        elif not self.outcome.done():
            self.outcome.set_result(task.result())
        for side_task in self._side_tasks:
            side_task.cancel()
        self.state.turns.leave(self.lane)
        if self.turn is not None:
            self.state.turns.leave(self.turn, keep=self.pending)
        self._forget_if_answered()

    def _forget_if_answered(self) -> None:
        if not self.pending:
            self.state.operations.pop(self.id, None)

    def _aside(self, work: Coroutine[Any, Any, None]) -> None:
        if self.outcome.done():
            work.close()
            return
        task = asyncio.create_task(work)
        self._side_tasks.add(task)
        task.add_done_callback(self._side_tasks.discard)

    def _explain(self, explanation: Coroutine[Any, Any, BaseException | Failure]) -> None:
        if self._explaining or self.outcome.done():
            explanation.close()
            return
        self._explaining = True
        task = asyncio.create_task(explanation)
        task.add_done_callback(self._on_explained)
        self._side_tasks.add(task)

    def _on_explained(self, task: asyncio.Task[BaseException | Failure]) -> None:
        if not task.cancelled():
            self.fail(task.exception() or task.result())

    async def _fail_unless_explained(self, failure: Failure) -> None:
        await asyncio.sleep(_LOSS_SECONDS)
        self.fail(failure)
