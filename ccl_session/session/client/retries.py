"""Runs client-side work again after a lost worker, with a recovery in between.

The client does this, not the scheduler, because only it can place Shards and graphs again.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from ccl_session.collectives.diagnosis import name_ranks
from ccl_session.errors import WorkerLostError
from ccl_session.session import messages
from ccl_session.session.client.progress_bars import is_interactive
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.sync import FutureGenerator
from ccl_session.session.failure import Failure, FailureKind, RemoteError, kind_of
from ccl_session.session.logs import logger
from ccl_session.session.messages import RetrySpec

_T = TypeVar("_T")
_current: ContextVar[Retry | None] = ContextVar("retry", default=None)


class CannotRetryError(ValueError):
    """The work does not fit the session as it is after a recovery."""


class Retry:
    """The attempts at one piece of work, such as a job, ``distribute`` or a graph algorithm.

    Only the outermost ``Retry`` repeats anything: the jobs inside it are not retried one by one.
    One thread or coroutine uses it.
    """

    def __init__(self, proxy: SessionProxy, retries: int, name: str) -> None:
        self._proxy, self._retries, self._name = proxy, retries, name
        self._id = uuid.uuid4().hex
        self._losses: list[Failure] = []
        #: How many jobs of each name this attempt has made.
        self._jobs = Counter[str]()

    @staticmethod
    def enclosing(proxy: SessionProxy) -> Retry | None:
        retry = _current.get()
        return retry if retry is not None and retry._proxy is proxy else None

    def spec_for(self, job_name: str) -> RetrySpec:
        """Describe the attempt to its next job. The same job gets the same checkpoint each time."""
        self._jobs[job_name] += 1
        checkpoint = f"{self._id} {self._jobs[job_name]} {job_name}"
        return RetrySpec(checkpoint, bool(self._losses), len(self._losses) < self._retries)

    def run(self, attempt: Callable[[], FutureGenerator[_T]]) -> FutureGenerator[_T]:
        proxy, token, has_failed = self._proxy, _current.set(self), False
        try:
            while True:
                generation = proxy.info.generation if proxy.info else None
                try:
                    # What the last attempt has left in the queue must fail, not run after this.
                    yield from proxy.wait_for_submissions()
                    if proxy.status == "broken":
                        yield from self._recover()
                        generation = proxy.require_info().generation
                    self._jobs.clear()
                    return (yield from attempt())
                except Exception as error:
                    has_failed = True
                    self._note_loss_or_raise(error, generation)
        finally:
            _current.reset(token)
            if has_failed:
                proxy.tell(messages.DropCheckpoints(proxy.session_id, self._id))

    def _recover(self) -> FutureGenerator[None]:
        proxy = self._proxy
        header = proxy.new_header(show_progress=is_interactive())
        yield from proxy.request(header, messages.Recover(header, None, True), "recover")
        proxy.traffic.clear()
        if proxy.status == "live":
            size = len(proxy.require_info().workers)
            logger.warning("session %s goes on with %d workers", proxy.session_id[:8], size)

    def _note_loss_or_raise(self, error: Exception, generation: int | None) -> None:
        proxy, losses = self._proxy, self._losses
        # If the session is as it was, the error is the job's own or an input's, and would recur.
        has_changed = proxy.status != "live" or proxy.require_info().generation != generation
        if kind_of(error) is FailureKind.SESSION_CHANGED and has_changed:
            losses.append(Failure.of(error))
            if len(losses) <= self._retries:
                message = "%s will be retried (%d of %d), because %s"
                logger.warning(message, self._name, len(losses), self._retries, _cause(losses[-1]))
                return
            ending = f"No retry is left, with retries={self._retries}."
        elif not losses:
            raise error
        elif isinstance(error, CannotRetryError):
            error, ending = RemoteError(losses[-1]), f"It cannot be retried: {error}."
        else:
            ending = f"This error ended attempt {len(losses) + 1}."
        lines = [f"Attempt {n} of {self._name}: {_cause(loss)}" for n, loss in enumerate(losses, 1)]
        note = "\n".join([*lines, ending])
        if isinstance(error, RemoteError):
            raise RemoteError(error.failure.with_note(note)) from None
        error.add_note(note)
        raise error


def retrying(
    proxy: SessionProxy, name: str, attempt: Callable[[], FutureGenerator[_T]]
) -> FutureGenerator[_T]:
    """Do the work with the session's own ``retries``, unless an enclosing ``Retry`` will."""
    if not proxy.settings.retries or Retry.enclosing(proxy):
        return (yield from attempt())
    return (yield from Retry(proxy, proxy.settings.retries, name).run(attempt))


def _cause(loss: Failure) -> str:
    """Say what was lost, without the error's advice, which a retry follows by itself."""
    error = loss.unpack()
    if not isinstance(error, WorkerLostError) or not error.ranks:
        return "the session was being recovered"
    return f"{name_ranks(error.ranks)} ({', '.join(error.workers)}) died or left the cluster"
