"""The two doors to the job queue, ``run`` and ``submit``."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from dask.utils import funcname
from distributed import Future

from ccl_session.session import dask_internals
from ccl_session.session.client.connection import Connection
from ccl_session.session.client.progress_bars import is_interactive
from ccl_session.session.client.tie import Steps
from ccl_session.session.failure import Failure
from ccl_session.session.messages import Header, JobSpec, View
from ccl_session.session.payload import Payload, pack
from ccl_session.session.worker.plugin import rank_task

if TYPE_CHECKING:
    from ccl_session.session.client.comms import Comms

_T = TypeVar("_T")


@dataclass(frozen=True)
class Launcher:
    """Gives jobs to a session with certain settings. ``Comms.options`` returns one."""

    _comms: Comms
    _timeout: float | None = None
    _job_timeout: float | None = None
    _name: str | None = None
    #: The session's own jobs do not show in its statistics.
    _counted: bool = True

    def run(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[_T]:
        """As ``Comms.run``."""
        results: list[_T] = self._comms._tie.drive(self._run(fn, *args, **kwargs))
        return results

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[Future[_T]]:
        """As ``Comms.submit``."""
        view, header, spec, payload = self._prepare(fn, args, kwargs, returns=False)
        dask_internals.give_up_slot()  # The calling task may well wait for the futures next.
        connection = self._comms._tie.connection
        try:
            if header.show_progress:
                connection.bars.expect(header.id, spec.name)
            connection.tell("job", header, spec)
            return self._start_tasks(view, header, spec, payload)
        except BaseException:
            # Or after a Ctrl-C, the thread's next job would wait behind one without tasks.
            _end(connection, header.id, Failure.cancellation())
            raise

    def _run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Steps[list[Any]]:
        view, header, spec, payload = self._prepare(fn, args, kwargs, returns=True)
        start_tasks = partial(self._start_tasks, view, header, spec, payload) if spec.keys else None
        results = yield from self._comms._tie.request(
            spec.name, "job", header, spec, meanwhile=start_tasks
        )
        return list(map(pickle.loads, results))

    def _prepare(
        self, fn: Callable[..., Any], args: object, kwargs: object, returns: bool
    ) -> tuple[View, Header, JobSpec, Payload]:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        tie = self._comms._tie
        view = tie.open_view()
        payload = pack(tie.session_id, len(view.workers), (fn, args, kwargs))
        header = tie.header(self._timeout, is_interactive())
        name = self._name or funcname(fn)
        keys = None
        if not returns or any(payload.inputs):
            # Dask's dashboard groups tasks by the words before the first hyphen and number.
            prefix = re.sub(r"\W+", "_", name).strip("_") or "job"
            keys = [f"{prefix}-{header.id}-{rank}" for rank in range(len(view.workers))]
        spec = JobSpec(
            name,
            view.generation,
            self._job_timeout,
            payload.shared,
            payload.own,
            keys,
            returns,
            self._counted,
            self._comms._parent_job,
        )
        return view, header, spec, payload

    def _start_tasks(
        self, view: View, header: Header, spec: JobSpec, payload: Payload
    ) -> list[Future[Any]]:
        tie = self._comms._tie
        assert spec.keys is not None
        try:
            futures = dask_internals.start_tasks(
                tie.client, rank_task, header.id, spec.keys, view.workers, payload.inputs
            )
            held = list(map(dask_internals.hold, futures))
            needed = self._comms, payload.inputs, payload.residents
            tie.connection.spawn(lambda: _see_through(tie.connection, header.id, held, needed))
        except BaseException:
            _end(tie.connection, header.id, Failure.cancellation())
            raise
        return futures


async def _see_through(
    connection: Connection, job_id: str, held: list[Future[Any]], needed: object
) -> None:
    """Keeps a job's tasks, arguments and session alive, whatever the user drops.

    Results appear only when the whole job has succeeded, so the first task to end tells all.
    """
    first = await dask_internals.first_done(held)
    failure = None
    if first.status == "error":
        failure = Failure.of(await first.exception())
    elif first.cancelled():
        failure = Failure.cancellation()
        # By Dask's own route, which cannot overtake the tasks themselves.
        await first.client.cancel(held, force=True)
    _end(connection, job_id, failure)


def _end(connection: Connection, job_id: str, failure: Failure | None) -> None:
    connection.tell("end", job_id, failure)
    connection.bars.close(job_id)
