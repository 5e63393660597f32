"""A client's one connection to the scheduler plugin, used from any thread."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Coroutine, MutableMapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from threading import RLock
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, assert_never

from distributed import Client

from ccl_session.backends import make_unique_id
from ccl_session.errors import BackendUnavailableError, CommsTimeoutError, SessionClosedError
from ccl_session.session import dask_internals, messages
from ccl_session.session.backend_options import backend_options
from ccl_session.session.client.progress_bars import ProgressBars
from ccl_session.session.clock import LoopClock
from ccl_session.session.failure import Failure, RemoteError
from ccl_session.session.handshake import request_connection
from ccl_session.session.holdings import Holdings
from ccl_session.session.messages import SessionInfo, Traffic
from ccl_session.session.rpc import Reply, Rpc, RpcConnection
from ccl_session.session.scheduler.plugin import SessionSchedulerPlugin
from ccl_session.version import __version__

_T = TypeVar("_T")
#: A busy scheduler may be silent for this long, however short the session's timeout is.
_LEAST_SILENCE_SECONDS = 10.0


def disconnected_error() -> SessionClosedError:
    return SessionClosedError(
        "the client has closed or lost its scheduler, which ends its sessions"
    )


class SchedulerSilentError(CommsTimeoutError):
    """The scheduler is frozen or cut off, so it will not fail a job's tasks either."""


class Subscriber(Protocol):
    """A ``SessionProxy``, which is told of its session's changes."""

    info: SessionInfo | None
    traffic: dict[int, Traffic]
    holdings: dict[int, Holdings]

    def mark_closed(self) -> None: ...


class _OpenRequest(NamedTuple):
    sent_at: float
    longest_silence: float


class SchedulerConnection:
    """Owns the ``RpcConnection`` and the progress bars that all sessions of a Dask client share.

    Any thread may call the public methods, which hand their work to the client's event loop. The
    first message opens the connection.
    """

    _by_client: ClassVar[MutableMapping[Client, SchedulerConnection]] = weakref.WeakKeyDictionary()
    _by_client_lock = RLock()

    @classmethod
    def of(cls, client: Client) -> SchedulerConnection:
        with cls._by_client_lock:
            connection = cls._by_client.get(client)
            if connection is None or connection.closed:
                connection = cls._by_client[client] = cls(client)
            return connection

    def __init__(self, client: Client) -> None:
        self.closed = False
        #: By session ID.
        self.subscribers: MutableMapping[str, Subscriber] = weakref.WeakValueDictionary()
        self.bars = ProgressBars()
        self._client = weakref.ref(client)
        self._rpc: RpcConnection | None = None
        self._local_address = ""
        #: What is to be sent once the connection is open.
        self._backlog: list[Callable[[], None]] = []
        self._open_requests: dict[Future[Any], _OpenRequest] = {}
        self._tasks: set[asyncio.Future[Any]] = set()
        self._is_opening = False
        self._clock = LoopClock(longest_gap=1.5)
        #: When a check last found that the scheduler had been heard, by both clocks.
        self._heard_at, self._last_heard = 0.0, 0.0

    @property
    def is_alive(self) -> bool:
        client = self._client()
        return not self.closed and client is not None and client.status not in ("closing", "closed")

    def tell(self, message: Rpc[Any]) -> None:
        """Send a message. This takes no lock and raises nothing, so a finalizer may call it."""
        self._on_loop(self._send, message, None, 0.0)

    def ask(self, message: Rpc[Reply], longest_silence: float) -> Future[Reply]:
        """Send a request. It may take any time, as long as the scheduler shows signs of life."""
        future: Future[Reply] = Future()
        if not self._on_loop(self._send, message, future, longest_silence):
            future.set_exception(disconnected_error())
        return future

    def spawn(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> Future[_T]:
        """Run a coroutine on the client's event loop."""
        future: Future[_T] = Future()

        def start() -> None:
            task = self.start_task(work())
            task.add_done_callback(partial(_copy_outcome, future))
            future.add_done_callback(lambda _: future.cancelled() and self._on_loop(task.cancel))

        if not self._on_loop(start):
            future.set_exception(disconnected_error())
        return future

    def _on_loop(self, callback: Callable[..., object], *args: object) -> bool:
        client = self._client()
        if client is None or not self.is_alive:
            return False
        try:
            dask_internals.call_on_loop(client, callback, *args)
        except RuntimeError:
            return False
        return True

    # On the client's event loop

    def _handle(self, message: messages.ToClient) -> object:
        if isinstance(message, messages.MakeUniqueId):
            options = backend_options(self._local_address, message.settings)
            return asyncio.to_thread(make_unique_id, message.backend, options)
        if isinstance(message, messages.ShowProgress):
            self.bars.update(
                message.request_id, message.stage, message.done, message.total, message.metrics
            )
        elif (subscriber := self.subscribers.get(message.session_id)) is not None:
            match message:
                case messages.SessionChanged(_, info):
                    subscriber.info = info
                    subscriber.holdings.clear()
                case messages.HoldingsChanged(_, _, rank, holdings):
                    subscriber.holdings[rank] = holdings
                case messages.RankLost(_, rank):
                    subscriber.info = subscriber.info and subscriber.info.with_lost_rank(rank)
                case messages.TrafficChanged(_, by_rank):
                    subscriber.traffic.update(by_rank)
                case _:
                    assert_never(message)
        return None

    def start_task(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The loop holds tasks only weakly.
        task.add_done_callback(self._tasks.discard)
        return task

    def _send(self, message: Rpc[Any], future: Future[Any] | None, longest_silence: float) -> None:
        if future is not None:
            if self.closed:
                return _settle(future.set_exception, disconnected_error())
            longest_silence = max(longest_silence, _LEAST_SILENCE_SECONDS)
            self._open_requests[future] = _OpenRequest(self._clock.now(), longest_silence)
        if self._rpc is None:
            self._backlog.append(partial(self._send, message, future, longest_silence))
            if not self._is_opening:
                self._is_opening = True
                self.start_task(self._serve())
                self._check_for_silence()
        elif future is None:
            self._rpc.tell(message)
        else:
            try:
                self._rpc.ask(message).add_done_callback(partial(self._on_reply, future))
            except Exception as error:
                del self._open_requests[future]
                _settle(future.set_exception, error)

    def _on_reply(self, future: Future[Any], reply: asyncio.Future[Any]) -> None:
        self._open_requests.pop(future, None)
        error = reply.exception()
        if error is None:
            _settle(future.set_result, reply.result())
        elif isinstance(error, RemoteError):
            _settle(future.set_exception, error)
        else:
            _settle(future.set_exception, disconnected_error())

    async def _serve(self) -> None:
        error: Exception = disconnected_error()
        try:
            self._rpc = await self._connect()
            for send in self._backlog:
                send()
            self._backlog.clear()
            await self._rpc.serve()
        except BackendUnavailableError as refusal:
            error = refusal
        except OSError:
            pass
        finally:
            self.closed = True
            for future in list(self._open_requests):
                _settle(future.set_exception, error)
            for subscriber in list(self.subscribers.values()):
                subscriber.mark_closed()

    async def _connect(self) -> RpcConnection:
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
        self._local_address = comm.local_address
        await request_connection(comm, "the scheduler", client=client.id)
        return RpcConnection(comm, self._handle)

    def _check_for_silence(self) -> None:
        """Once a second, fail the requests that a frozen scheduler will never answer."""
        if not self.is_alive:
            return
        asyncio.get_running_loop().call_later(1, self._check_for_silence)
        now = self._clock.tick()
        if self._rpc is not None and self._rpc.last_heard != self._last_heard:
            self._heard_at, self._last_heard = now, self._rpc.last_heard
        for future, (sent_at, seconds) in list(self._open_requests.items()):
            if now - max(sent_at, self._heard_at) > seconds:
                del self._open_requests[future]
                error = SchedulerSilentError(f"the scheduler has not answered for {seconds:g} s")
                _settle(future.set_exception, error)
        if self._open_requests and self._rpc is not None:
            self._rpc.ask(messages.Ping())


def _settle(setter: Callable[[Any], None], value: object) -> None:
    with suppress(InvalidStateError):  # The caller has cancelled.
        setter(value)


def _copy_outcome(future: Future[Any], task: asyncio.Task[Any]) -> None:
    if task.cancelled():
        _settle(future.set_exception, RemoteError(Failure.cancellation()))
    elif (error := task.exception()) is not None:
        _settle(future.set_exception, error)
    else:
        _settle(future.set_result, task.result())
