"""A process's tie to one session, and the way its requests are made and waited for."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import threading
import uuid
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, ClassVar, TypeAlias, TypeVar

from distributed import Client, get_client, get_worker

from ccl_session.backends.protocol import ProbeResult
from ccl_session.errors import CommsError, SessionClosedError
from ccl_session.session.client.connection import Connection, disconnected
from ccl_session.session.dask_internals import give_up_slot
from ccl_session.session.failure import FailureError
from ccl_session.session.messages import JOB_IN_JOB, Header, View
from ccl_session.session.settings import Settings
from ccl_session.session.worker.plugin import running_job

_T = TypeVar("_T")
#: A procedure that yields what it waits for, so that one text serves both kinds of client.
Steps: TypeAlias = Generator["Future[Any]", Any, _T]

_lanes = itertools.count()
_this_thread = threading.local()


class Tie:
    _all: ClassVar[weakref.WeakValueDictionary[str, Tie]] = weakref.WeakValueDictionary()

    def __init__(self, session_id: str, settings: Settings, client: Client | str) -> None:
        """A tie that arrived by pickle has the scheduler's address, and connects at first use."""
        self.session_id = session_id
        self.settings = settings
        self.view: View | None = None
        #: By rank and communicator, as of the last job that this process gave.
        self.traffic: dict[int, Any] = {}
        self._client = client
        self._connection: Connection | None = None
        self._is_watching = not isinstance(client, str)
        Tie._all[session_id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        client = self._client
        address = client if isinstance(client, str) else getattr(client.scheduler, "address", "")
        view = self.view and asdict(self.view)
        return _find_tie, (self.session_id, asdict(self.settings), address, view)

    @property
    def client(self) -> Client:
        if isinstance(self._client, str):
            try:
                get_worker()
            except ValueError:
                self._client = get_client(self._client)
            else:
                self._client = get_client()
        return self._client

    @property
    def connection(self) -> Connection:
        return self._connection or self.reconnect()

    @property
    def state(self) -> str:
        if self.view is None:
            return "new"
        connection = self._connection
        return "closed" if connection is not None and not connection.is_alive else self.view.state

    def reconnect(self) -> Connection:
        self._connection = Connection.of(self.client)
        self._connection.watchers[self.session_id] = self
        return self._connection

    def update(self, view: View | None) -> None:
        self.view = view or (self.view and replace(self.view, state="closed"))

    def formed_view(self) -> View:
        if self.view is None:
            raise SessionClosedError("the session has not started; call init() first")
        return self.view

    def open_view(self) -> View:
        """The view, for an operation that is about to be asked for."""
        view = self.formed_view()
        self.refuse_inside_job()
        if self._connection is not None and not self._connection.is_alive:
            raise disconnected()
        if view.state == "closed":
            raise SessionClosedError("the session has been destroyed; call init() for a new one")
        if not self._is_watching:
            self._is_watching = True
            answer = self.connection.ask(self.settings.timeout, "watch", self.session_id)
            if not self.client.asynchronous:
                self.update(self.drive(wait_for(answer)))
        return self.formed_view()

    def refuse_inside_job(self) -> None:
        if running_job():
            raise CommsError(JOB_IN_JOB)

    def header(self, timeout: float | None = None, show_progress: bool = False) -> Header:
        if not hasattr(_this_thread, "lane"):
            _this_thread.lane = next(_lanes)
        timeout = timeout or self.settings.timeout
        return Header(self.session_id, uuid.uuid4().hex, _this_thread.lane, timeout, show_progress)

    def notify(self, op: str, *args: object) -> None:
        """Asks for an operation without waiting. Safe in a finalizer."""
        message: tuple[Any, ...] = op, self.header(), *args
        if self._connection is not None:
            self._connection.tell(*message)
        elif self.view is not None:
            # A copy that has not been used yet. Connecting would block.
            run = contextvars.copy_context().run
            threading.Thread(
                target=run, args=(self._connect_and_tell, message), daemon=True
            ).start()

    def _connect_and_tell(self, message: tuple[Any, ...]) -> None:
        with suppress(Exception):  # If the cluster is gone, so is what was to be dropped.
            self.connection.tell(*message)

    def request(
        self,
        name: str,
        op: str,
        header: Header,
        *args: object,
        meanwhile: Callable[[], object] | None = None,
    ) -> Steps[Any]:
        """Asks for an operation, and calls it off if the caller is interrupted or cancelled."""
        connection = self.connection
        if header.show_progress:
            connection.bars.expect(header.id, name)
        try:
            answer = connection.ask(header.timeout, op, header, *args)
            if meanwhile is not None:
                meanwhile()
            return (yield answer)
        except BaseException:
            connection.tell("cancel", header.id)
            raise
        finally:
            connection.bars.close(header.id)

    def drive(self, steps: Steps[_T]) -> Any:
        """The procedure's result, or with an asynchronous client a coroutine for it."""
        self.refuse_inside_job()
        return self._await(steps) if self.client.asynchronous else self._block(steps)

    def _block(self, steps: Steps[_T]) -> _T:
        give_up_slot()
        try:
            future = next(steps)
            while True:
                try:
                    self._wait(future)
                except BaseException as error:
                    future.cancel()
                    future = steps.throw(error)
                else:
                    future = _resume(steps, future)
        except StopIteration as stop:
            result: _T = stop.value
            return result
        except FailureError as failed:
            failure = failed.failure
        raise failure.unpack()

    def _wait(self, future: Future[Any]) -> None:
        done = threading.Lock()
        done.acquire()
        future.add_done_callback(lambda _: done.release())
        while not done.acquire(timeout=0.25):
            if not self.connection.is_alive and not future.done():
                raise disconnected()

    async def _await(self, steps: Steps[_T]) -> _T:
        try:
            future = next(steps)
            while True:
                waiter = asyncio.wrap_future(future)
                try:
                    await asyncio.wait([waiter])
                except BaseException as error:
                    waiter.cancel()
                    future = steps.throw(error)
                else:
                    waiter.exception()
                    future = _resume(steps, future)
        except StopIteration as stop:
            result: _T = stop.value
            return result
        except FailureError as failed:
            failure = failed.failure
        raise failure.unpack()


def wait_for(future: Future[_T]) -> Steps[_T]:
    result: _T = yield future
    return result


def _resume(steps: Steps[Any], future: Future[Any]) -> Future[Any]:
    error = future.exception()
    if error is None:
        return steps.send(future.result())
    return steps.throw(error)


def _find_tie(session_id: str, settings: dict[str, Any], address: str, view: Any) -> Tie:
    """Stored searches and pipelines hold this name and these plain values, so both must last."""
    tie = Tie._all.get(session_id) or Tie(session_id, Settings.resolve(**settings), address)
    if view is not None and (tie.view is None or tie.view.generation < view["generation"]):
        findings = tuple(ProbeResult(**member) for member in view["findings"])
        tie.view, tie._is_watching = View(**view | {"findings": findings}), False
    return tie
