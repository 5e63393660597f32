"""A reference to a session, with the requests that begin, inspect and end the session."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

import cloudpickle

from ccl_session._warnings import warn
from ccl_session.errors import SessionClosedError
from ccl_session.session import messages
from ccl_session.session.client.progress_bars import is_interactive
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.reprs import comms_text
from ccl_session.session.client.retries import retrying
from ccl_session.session.client.sync import FutureGenerator
from ccl_session.session.client.trace import write_trace
from ccl_session.session.failure import RemoteError
from ccl_session.session.logs import log_event
from ccl_session.session.worker.member import running_job

#: A trace is most wanted when a rank hangs, so it does not wait long for one.
_TRACE_SECONDS = 5


class SessionReference:
    """The private state of one ``Comms`` object. Any thread may use it.

    The reference that called ``init`` owns the session, which is destroyed when that reference is
    dropped. So whatever needs the session to last, such as Shards and queued jobs, holds it. A
    pickled copy can submit jobs, but neither keeps the session alive nor can destroy it.
    """

    def __init__(self, proxy: SessionProxy, is_owner: bool, parent_job: str = "") -> None:
        self.proxy = proxy
        self.is_owner = is_owner
        #: The job that this copy has passed through, whose threads or tasks may be using it.
        self.parent_job = parent_job
        self._finalizer: weakref.finalize[Any, Any] | None = None

    def to_stored(self) -> dict[str, Any]:
        return {"proxy": self.proxy.to_stored(), "parent_job": running_job() or self.parent_job}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> SessionReference:
        proxy = SessionProxy.from_stored(**stored["proxy"])
        return cls(proxy, is_owner=False, parent_job=running_job() or stored["parent_job"])

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionReference.from_stored, (self.to_stored(),)

    def init(
        self, workers: list[Hashable] | None, before: Callable[[], None]
    ) -> FutureGenerator[None]:
        """Form the session, unless it is open. ``before`` is called just before that."""
        proxy, settings = self.proxy, self.proxy.settings
        if proxy.is_open:
            warn("this session is initialized already; nothing changes")
            return
        if not self.is_owner:
            raise SessionClosedError("a pickled Comms only refers to a session; make a new Comms")
        if workers is not None and settings.n_workers not in (None, len(workers)):
            raise ValueError(f"workers lists {len(workers)}, but n_workers={settings.n_workers}")
        generation = 0 if proxy.info is None else proxy.info.generation + 1
        before()
        proxy.reconnect()
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, _destroy_without_waiting, proxy)
            self._finalizer.atexit = False

        def attempt() -> FutureGenerator[list[str]]:
            header = proxy.new_header(show_progress=is_interactive())
            request = messages.Init(header, settings, workers, generation)
            return (yield from proxy.request(header, request, "init"))

        try:
            warnings = yield from retrying(proxy, "init", attempt)
        except RemoteError:
            raise
        except BaseException:
            # An interrupt may have come just as the session was formed.
            _destroy_without_waiting(proxy)
            proxy.mark_closed()
            raise
        self._on_formed("init", warnings)

    def recover(self, workers: list[Hashable] | None) -> FutureGenerator[None]:
        proxy = self.proxy
        proxy.require_open()
        yield from proxy.wait_for_submissions()
        header = proxy.new_header(show_progress=is_interactive())
        warnings = yield from proxy.request(header, messages.Recover(header, workers), "recover")
        self._on_formed("recover", warnings)

    def destroy(self, wait_for_jobs: bool = True) -> FutureGenerator[None]:
        proxy = self.proxy
        if self.is_owner and proxy.is_open:
            header = proxy.new_header()
            try:
                with suppress(SessionClosedError):
                    if wait_for_jobs and (submissions := list(proxy.submissions.values())):
                        yield proxy.connection.spawn(lambda: _wait(submissions, header.timeout))
                    yield from proxy.request(header, messages.Destroy(header, wait_for_jobs))
            finally:
                proxy.mark_closed()
            log_event(proxy.settings, f"session {proxy.session_id} is destroyed")

    def release(self, key: Hashable) -> None:
        """Drop a key on all ranks. This never blocks or raises, so a finalizer may call it."""
        with suppress(Exception):
            request = messages.Release(self.proxy.new_header(), cloudpickle.dumps(key), repr(key))
            self.proxy.after_submissions(partial(self.proxy.tell, request))

    def stats(self) -> FutureGenerator[list[Any]]:
        proxy = self.proxy
        proxy.require_open()
        header, question = proxy.new_header(), messages.GetStats(proxy.session_id)
        return (yield from proxy.request(header, messages.QueryRanks(header, question)))

    def trace(self, path: str | os.PathLike[str]) -> FutureGenerator[None]:
        proxy = self.proxy
        workers, header = proxy.require_open().workers, proxy.new_header(_TRACE_SECONDS)
        query = messages.QueryRanks(header, messages.GetTimeline(proxy.session_id), False)
        write_trace(path, workers, (yield from proxy.request(header, query)))

    def _on_formed(self, how: str, warnings: list[str]) -> None:
        self.proxy.traffic.clear()
        for warning in warnings:
            warn(warning, RuntimeWarning)
        log_event(self.proxy.settings, f"{how} gave {comms_text(self.proxy)}")


def parse_workers(workers: Iterable[Hashable] | None) -> list[Hashable] | None:
    """Check the argument of ``init`` and ``recover``."""
    if workers is None:
        return None
    if isinstance(workers, str):
        return [workers]
    if not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of addresses or names, not {workers!r}")
    if not (listed := list(workers)):
        raise ValueError("workers is empty; list at least one, or leave it out for all")
    for entry in listed:
        if not isinstance(entry, str | Integral | tuple):
            raise TypeError(f"workers must list addresses or names, not {entry!r}")
    return listed


async def _wait(futures: list[Future[Any]], seconds: float) -> None:
    await asyncio.wait(map(asyncio.wrap_future, futures), timeout=seconds)


def _destroy_without_waiting(proxy: SessionProxy) -> None:
    proxy.tell(messages.Destroy(proxy.new_header()))
