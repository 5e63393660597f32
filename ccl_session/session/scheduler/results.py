"""The futures of a ``submit`` that may be retried.

Such a job leaves its results as replicas, and each future's task only loads one. So Dask can run
the task again, on any worker, if the result is lost. The task is held back until its replica
exists, through however many attempts that takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distributed import Scheduler

from ccl_session.session import dask_internals
from ccl_session.session.failure import Failure
from ccl_session.session.messages import Stored
from ccl_session.session.pickled import Pickled
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.scheduler.memory import MemoryWatch
from ccl_session.session.scheduler.replicas import ReplicaDirectory


@dataclass(eq=False)
class Expectation:
    """One call of ``submit``, until its client has seen one of the futures end."""

    session_id: str
    client: RpcConnection
    #: The tasks' keys, which are also those of the replicas.
    keys: list[str]
    timeout: float
    failure: Failure | None = None
    #: The worker for each task, and since when they are known, once the job has succeeded.
    workers: Sequence[str] = ()
    completed_at: float = 0.0


class KeptResults:
    """Owns the expectations, and starts or fails their tasks. Used on the scheduler's loop."""

    def __init__(self, scheduler: Scheduler, replicas: ReplicaDirectory) -> None:
        self.expected: dict[str, Expectation] = {}
        self._scheduler = scheduler
        self._replicas = replicas

    def most_ranks(self, session_id: str) -> int | None:
        """Return how many ranks the session may have, if each is to have a future."""
        waiting = (e for e in self.expected.values() if not e.workers and e.failure is None)
        return min((len(e.keys) for e in waiting if e.session_id == session_id), default=None)

    def complete(self, results_id: str, workers: Sequence[str], now: float) -> None:
        """Start the tasks, as the ranks' replicas are safe. Ranks that are gone give None."""
        expectation = self.expected[results_id]
        spare = expectation.keys[len(workers) :]
        nothing = Pickled.of(None, copy=False)
        for key in spare:
            self._replicas.add(Stored(key, nothing.nbytes, nothing), "", 0)
        expectation.workers = [*workers, *[workers[0]] * len(spare)]
        expectation.completed_at = now
        self._settle(results_id)

    def fail(self, results_id: str, failure: Failure) -> None:
        if (expectation := self.expected.get(results_id)) is not None:
            expectation.failure = expectation.failure or failure
            self._settle(results_id)

    def on_task_held(self, key: str, results_id: str, has_failed: bool) -> None:
        """Take a task that has arrived after its job's end, or that the user tries again."""
        if results_id in self.expected:
            self._settle(results_id, [key])
        elif has_failed:
            dask_internals.release_held_task(self._scheduler, key, "")  # It raises that it is gone.

    def _settle(self, results_id: str, keys: Sequence[str] | None = None) -> None:
        """Pass the job's outcome, if it has one, to those of its tasks that have arrived."""
        expectation = self.expected[results_id]
        if expectation.failure is not None:
            dask_internals.mark_job_ended(self._scheduler, keys or expectation.keys)
            dask_internals.fail_tasks(
                self._scheduler, keys or expectation.keys, expectation.failure
            )
        elif expectation.workers:
            for key in keys or expectation.keys:
                worker = expectation.workers[int(key.rpartition("-")[2])]
                dask_internals.release_held_task(self._scheduler, key, worker)

    def forget(self, results_id: str) -> None:
        """End an expectation. From now on, each replica lasts as long as its task."""
        if (expectation := self.expected.get(results_id)) is not None:
            if not expectation.workers:
                self.fail(results_id, Failure.cancellation())
            del self.expected[results_id]
            for key in expectation.keys:
                if expectation.failure or not dask_internals.has_task(self._scheduler, key):
                    self._replicas.drop(key)

    def tick(self, now: float, memory: MemoryWatch) -> None:
        """Fail tasks that cannot start, although their results exist."""
        for results_id, e in list(self.expected.items()):
            if e.workers and e.failure is None:
                error = memory.pause_error(list(e.workers), now - e.completed_at, e.timeout)
                if error is not None:
                    self.fail(results_id, Failure.of(error))
