"""One process's copy of a session's state, and the way it makes requests on the session."""

from __future__ import annotations

import contextvars
import itertools
import threading
import uuid
import weakref
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, ClassVar, TypeVar

from distributed import Client, get_client, get_worker

from ccl_session.backends.protocol import ProbeResult
from ccl_session.errors import CommsError, SessionClosedError
from ccl_session.session import messages
from ccl_session.session.client.connection import SchedulerConnection, disconnected_error
from ccl_session.session.client.sync import FutureGenerator, result_of, run_async, run_blocking
from ccl_session.session.dask_internals import secede_if_in_task
from ccl_session.session.holdings import Holdings
from ccl_session.session.messages import JOB_IN_JOB, RequestHeader, SessionInfo, Traffic
from ccl_session.session.rpc import Reply, Rpc
from ccl_session.session.settings import Settings
from ccl_session.session.worker.member import running_job

_T = TypeVar("_T")

_submitters = itertools.count()
_this_thread = threading.local()
#: Set in a coroutine that makes requests on behalf of a thread.
_acting_for: contextvars.ContextVar[int | None] = contextvars.ContextVar("submitter", default=None)


class SessionProxy:
    """Stands for a session in this process. All copies of its ``Comms`` here share one.

    It owns the last ``SessionInfo`` that the scheduler sent, which the client's event loop
    replaces and any thread reads. Any thread may make requests.
    """

    _by_id: ClassVar[weakref.WeakValueDictionary[str, SessionProxy]] = weakref.WeakValueDictionary()

    def __init__(self, session_id: str, settings: Settings, client: Client | str) -> None:
        self.session_id = session_id
        self.settings = settings
        #: None before ``init``.
        self.info: SessionInfo | None = None
        #: By rank, as of the last job that this process submitted.
        self.traffic: dict[int, Traffic] = {}
        #: By rank, as of its last job.
        self.holdings: dict[int, Holdings] = {}
        #: By submitter, the end of the last job that the client still has to send or to retry.
        self.submissions: dict[int, Future[Any]] = {}
        #: For the first future of each such job, the same end, which gives the job's grid.
        self.grids_of_futures: MutableMapping[Any, Future[Any]] = weakref.WeakKeyDictionary()
        #: Whether futures may come from a retry, on other ranks than the present ones.
        self.keeps_results = bool(settings.retries)
        #: A proxy that was unpickled has the scheduler's address, and connects at first use.
        self._client = client
        self._connection: SchedulerConnection | None = None
        self._is_subscribed = not isinstance(client, str)
        SessionProxy._by_id[session_id] = self

    def to_stored(self) -> dict[str, Any]:
        """Return the arguments of ``from_stored``.

        Users' pickles hold these plain values, so keys may be added but never renamed.
        """
        client, info = self._client, self.info
        address = client if isinstance(client, str) else getattr(client.scheduler, "address", "")
        stored_info = info and {
            "generation": info.generation,
            "backend": info.backend,
            "shape": info.shape,
            "workers": info.workers,
            "findings": tuple(map(asdict, info.probes)),
            "state": info.status,
            "lost": info.lost_ranks,
        }
        return {
            "session_id": self.session_id,
            "settings": asdict(self.settings),
            "address": address,
            "info": stored_info,
        }

    @classmethod
    def from_stored(
        cls, session_id: str, settings: dict[str, Any], address: str, info: dict[str, Any] | None
    ) -> SessionProxy:
        """Return this process's proxy of a pickled session. No cluster is needed."""
        proxy = cls._by_id.get(session_id) or cls(
            session_id, Settings.from_stored(settings), address
        )
        if info is not None and (proxy.info is None or proxy.info.generation < info["generation"]):
            proxy.info = SessionInfo(
                info["generation"],
                info["backend"],
                info["shape"],
                info["workers"],
                tuple(ProbeResult(**probe) for probe in info["findings"]),
                info["state"],
                info["lost"],
            )
            proxy._is_subscribed = False
        return proxy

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
    def connection(self) -> SchedulerConnection:
        return self._connection or self.reconnect()

    @property
    def status(self) -> str:
        if self.info is None:
            return "new"
        return "closed" if self._has_lost_connection() else self.info.status

    @property
    def is_open(self) -> bool:
        return self.status in ("live", "broken")

    def reconnect(self) -> SchedulerConnection:
        self._connection = SchedulerConnection.of(self.client)
        self._connection.subscribers[self.session_id] = self
        return self._connection

    def mark_closed(self) -> None:
        self.info = self.info and replace(self.info, status="closed")

    def require_info(self) -> SessionInfo:
        """Return the session's description, even if it is closed. Raise before ``init``."""
        if self.info is None:
            raise SessionClosedError("the session has not started; call init() first")
        return self.info

    def require_open(self) -> SessionInfo:
        """Return the current description, or raise if the caller cannot make requests."""
        info = self.require_info()
        _refuse_inside_job()
        self._check_connection()
        if info.status == "closed":
            raise SessionClosedError("the session has been destroyed; call init() for a new one")
        if not self._is_subscribed:
            self._is_subscribed = True
            reply = self.connection.ask(messages.Subscribe(self.session_id), self.settings.timeout)
            if not self.client.asynchronous:
                self.info = self.sync(result_of(reply)) or replace(info, status="closed")
        return self.require_info()

    def new_header(
        self, timeout: float | None = None, show_progress: bool = False
    ) -> RequestHeader:
        timeout, submitter = timeout or self.settings.timeout, _submitter()
        return RequestHeader(self.session_id, uuid.uuid4().hex, submitter, timeout, show_progress)

    # A thread's requests keep their order, even while the client holds some back for a retry.

    def act_for(self, submitter: int) -> None:
        _acting_for.set(submitter)

    def add_submission(self, ended: Future[Any]) -> None:
        self.keeps_results = True
        self.submissions[_submitter()] = ended

    def last_submission(self) -> Future[Any] | None:
        """Return the end of the calling thread's last submission, unless that has come."""
        if _acting_for.get() is not None:
            return None
        last = self.submissions.get(_submitter())
        if last is not None and last.done():
            self.submissions.pop(_submitter(), None)
            return None
        return last

    def wait_for_submissions(self) -> FutureGenerator[None]:
        if (last := self.last_submission()) is not None:
            yield last

    def after_submissions(self, action: Callable[[], object]) -> None:
        """Act now, or once the calling thread's submissions have ended. Safe in a finalizer."""
        if (last := self.last_submission()) is None:
            action()
        else:
            last.add_done_callback(lambda _: action())

    def tell(self, message: Rpc[Any]) -> None:
        """Send a message without waiting. This is safe in a finalizer."""
        if self._connection is not None:
            self._connection.tell(message)
        elif self.info is not None:
            # This is a copy that has not been used yet, and connecting would block.
            run = contextvars.copy_context().run
            threading.Thread(
                target=run, args=(self._connect_and_tell, message), daemon=True
            ).start()

    def request(
        self,
        header: RequestHeader,
        message: Rpc[Reply],
        label: str = "",
        after_sending: Callable[[], object] | None = None,
    ) -> FutureGenerator[Reply]:
        """Make a request, and cancel it if the caller is interrupted or cancelled.

        ``header`` is the message's own, and ``label`` is the title of its progress bar.
        """
        connection = self.connection
        if header.show_progress:
            connection.bars.expect(header.request_id, label)
        try:
            reply = connection.ask(message, header.timeout)
            if after_sending is not None:
                after_sending()
            return (yield from result_of(reply))
        except BaseException:
            connection.tell(messages.Cancel(header.request_id))
            raise
        finally:
            connection.bars.close(header.request_id)

    def sync(self, generator: FutureGenerator[_T]) -> Any:
        """Return the generator's result, or with an asynchronous client a coroutine for it."""
        _refuse_inside_job()
        if self.client.asynchronous:
            return run_async(generator)
        secede_if_in_task()
        return run_blocking(generator, self._check_connection)

    def _has_lost_connection(self) -> bool:
        return self._connection is not None and not self._connection.is_alive

    def _check_connection(self) -> None:
        if self._has_lost_connection():
            raise disconnected_error()

    def _connect_and_tell(self, message: Rpc[Any]) -> None:
        with suppress(Exception):  # If the cluster is gone, so is what was to be freed.
            self.connection.tell(message)


def _submitter() -> int:
    if (submitter := _acting_for.get()) is not None:
        return submitter
    if not hasattr(_this_thread, "submitter"):
        _this_thread.submitter = next(_submitters)
    own: int = _this_thread.submitter
    return own


def _refuse_inside_job() -> None:
    if running_job():
        raise CommsError(JOB_IN_JOB)
