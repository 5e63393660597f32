"""A client's one link to the scheduler, used from any thread."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from threading import RLock
from time import monotonic
from typing import Any, ClassVar, Protocol

from distributed import Client

from ccl_session.backends import make_unique_id
from ccl_session.errors import BackendUnavailableError, CommsTimeoutError, SessionClosedError
from ccl_session.session import dask_internals
from ccl_session.session.backend_options import backend_options
from ccl_session.session.client.progress_bars import ProgressBars
from ccl_session.session.failure import Failure, FailureError
from ccl_session.session.link import Link
from ccl_session.session.messages import LINK_HANDLER, View
from ccl_session.session.scheduler.plugin import SessionSchedulerPlugin
from ccl_session.session.settings import Settings
from ccl_session.version import __version__

#: A busy scheduler is no dead one, however short the session's timeout.
_LEAST_PATIENCE = 10.0


def disconnected() -> SessionClosedError:
    return SessionClosedError(
        "the client has closed or lost its scheduler, which ends its sessions"
    )


class Watcher(Protocol):
    view: View | None
    traffic: dict[int, Any]

    def update(self, view: View | None) -> None:
        """None means that the scheduler is out of reach."""


class Connection:
    _all: ClassVar[weakref.WeakKeyDictionary[Client, Connection]] = weakref.WeakKeyDictionary()
    _all_lock = RLock()

    @classmethod
    def of(cls, client: Client) -> Connection:
        with cls._all_lock:
            connection = cls._all.get(client)
            if connection is None or connection.closed:
                connection = cls._all[client] = cls(client)
            return connection

    def __init__(self, client: Client) -> None:
        self.closed = False
        self.watchers: weakref.WeakValueDictionary[str, Watcher] = weakref.WeakValueDictionary()
        self.bars = ProgressBars()
        self._client = weakref.ref(client)
        self._link: Link | None = None
        self._address = ""
        self._backlog: list[Callable[[], None]] = []
        #: When each open request was made, and how long a silence it bears.
        self._open: dict[Future[Any], tuple[float, float]] = {}
        self._tasks: set[asyncio.Future[Any]] = set()
        self._is_opening = False

    @property
    def is_alive(self) -> bool:
        client = self._client()
        return not self.closed and client is not None and client.status not in ("closing", "closed")

    def tell(self, op: str, *args: object) -> None:
        """Takes no lock and raises nothing, so a finalizer may call it."""
        self._on_loop(self._send, None, 0.0, op, args)

    def ask(self, patience: float, op: str, *args: object) -> Future[Any]:
        """``patience`` is how long the scheduler may be silent, not how long it may take."""
        future: Future[Any] = Future()
        if not self._on_loop(self._send, future, patience, op, args):
            future.set_exception(disconnected())
        return future

    def spawn(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Future[Any]:
        """Runs a coroutine on the client's loop."""
        future: Future[Any] = Future()

        def start() -> None:
            task = self._keep(work())
            task.add_done_callback(partial(_pass_on, future))
            future.add_done_callback(lambda _: future.cancelled() and self._on_loop(task.cancel))

        if not self._on_loop(start):
            future.set_exception(disconnected())
        return future

    def on_view(self, session_id: str, view: View) -> None:
        if (watcher := self.watchers.get(session_id)) is not None:
            watcher.update(view)

    def on_lost(self, session_id: str, rank: int) -> None:
        if (watcher := self.watchers.get(session_id)) is not None and watcher.view is not None:
            watcher.update(watcher.view.without(rank))

    def on_traffic(self, session_id: str, totals: dict[int, Any]) -> None:
        if (watcher := self.watchers.get(session_id)) is not None:
            watcher.traffic.update(totals)

    def on_progress(self, operation_id: str, stage: str | None, done: float, total: Any) -> None:
        self.bars.update(operation_id, stage, done, total)

    async def on_make_id(self, backend: str, settings: Settings) -> bytes:
        return await asyncio.to_thread(
            make_unique_id, backend, backend_options(self._address, settings)
        )

    def _on_loop(self, callback: Callable[..., object], *args: object) -> bool:
        client = self._client()
        if client is None or not self.is_alive:
            return False
        try:
            dask_internals.call_on_loop(client, callback, *args)
        except RuntimeError:
            return False
        return True

    def _keep(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _send(self, future: Future[Any] | None, patience: float, op: str, args: Any) -> None:
        if future is not None:
            if self.closed:
                return _settle(future.set_exception, disconnected())
            self._open[future] = monotonic(), max(patience, _LEAST_PATIENCE)
        if self._link is None:
            self._backlog.append(partial(self._send, future, patience, op, args))
            if not self._is_opening:
                self._is_opening = True
                self._keep(self._serve())
                self._watch_silence()
        elif future is None:
            self._link.tell(op, *args)
        else:
            try:
                self._link.ask(op, *args).add_done_callback(partial(self._on_answer, future))
            except Exception as error:
                del self._open[future]
                _settle(future.set_exception, error)

    def _on_answer(self, future: Future[Any], answer: asyncio.Future[Any]) -> None:
        self._open.pop(future, None)
        error = answer.exception()
        if error is None:
            _settle(future.set_result, answer.result())
        else:
            _settle(
                future.set_exception, error if isinstance(error, FailureError) else disconnected()
            )

    async def _serve(self) -> None:
        error: Exception = disconnected()
        try:
            link = await self._connect()
            serving = self._keep(link.serve())
            if (version := await link.ask("ping")) != __version__:
                link.close()
                raise BackendUnavailableError(
                    f"the scheduler has ccl-session {version} and the client {__version__}; "
                    "install one version everywhere"
                )
            self._link = link
            for send in self._backlog:
                send()
            self._backlog.clear()
            await serving
        except BackendUnavailableError as refusal:
            error = refusal
        except OSError:
            pass
        finally:
            self.closed = True
            for future in list(self._open):
                _settle(future.set_exception, error)
            for watcher in list(self.watchers.values()):
                watcher.update(None)

    async def _connect(self) -> Link:
        client = self._client()
        if client is None:
            raise ConnectionError
        try:
            await client.register_plugin(SessionSchedulerPlugin())
        except OSError:
            raise
        except Exception as error:
            raise BackendUnavailableError(
                f"the scheduler cannot run ccl_session ({error!r}); install ccl-session "
                f"{__version__} there. It needs no GPU library"
            ) from error
        comm = await dask_internals.connect_to_scheduler(client)
        self._address = comm.local_address
        await dask_internals.upgrade(comm, LINK_HANDLER, client=client.id)
        return Link(comm, self)

    def _watch_silence(self) -> None:
        if not self.is_alive:
            return
        asyncio.get_running_loop().call_later(1, self._watch_silence)
        now, heard = monotonic(), self._link.last_heard if self._link else 0.0
        for future, (since, patience) in list(self._open.items()):
            if now - max(since, heard) > patience:
                del self._open[future]
                silence = CommsTimeoutError(f"the scheduler has not answered for {patience:g} s")
                _settle(future.set_exception, silence)
        if self._open and self._link is not None:
            self._link.ask("ping")


def _settle(setter: Callable[[Any], None], value: object) -> None:
    with suppress(InvalidStateError):  # The caller has cancelled.
        setter(value)


def _pass_on(future: Future[Any], task: asyncio.Task[Any]) -> None:
    if task.cancelled():
        _settle(future.set_exception, FailureError(Failure.cancellation()))
    elif (error := task.exception()) is not None:
        _settle(future.set_exception, error)
    else:
        _settle(future.set_result, task.result())
