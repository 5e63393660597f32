"""Names memory as the cause when Dask has paused or terminated a member."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

import dask
from dask.utils import format_bytes
from distributed import Scheduler

from ccl_session.errors import CommsTimeoutError
from ccl_session.session import dask_internals
from ccl_session.session.clock import LoopClock
from ccl_session.session.dask_internals import WorkerMemory
from ccl_session.session.holdings import describe_holdings
from ccl_session.session.scheduler.session_state import SessionState
from ccl_session.session.scheduler.worker_order import MOST_LISTED

#: A nanny answers within milliseconds, unless its host is gone.
_NANNY_SECONDS = 0.5


class MemoryWatch:
    """Owns what the scheduler knows of the workers' memory. Used on the scheduler's loop."""

    def __init__(
        self, scheduler: Scheduler, sessions: dict[str, SessionState], clock: LoopClock
    ) -> None:
        self._scheduler = scheduler
        self._sessions = sessions
        self._clock = clock
        self._paused_since: dict[str, float] = {}

    def tick(self, busy_workers: Callable[[], set[str]]) -> None:
        """Note which workers are paused. One that runs a job may get its memory back after it."""
        paused, now = set(dask_internals.paused_workers(self._scheduler)), self._clock.now()
        if paused:
            paused -= busy_workers()
        self._paused_since = {worker: self._paused_since.get(worker, now) for worker in paused}

    def pause_error(
        self, workers: list[str], waited: float, timeout: float
    ) -> CommsTimeoutError | None:
        """Return an error if, while something has waited, a worker was paused for too long.

        It names those that were paused later too, as they would hold up the next attempt.
        """
        long_ago = self._clock.now() - timeout
        if waited <= timeout or not self._paused_since:
            return None
        ranks = [rank for rank, worker in enumerate(workers) if worker in self._paused_since]
        paused = [workers[rank] for rank in ranks]
        if all(self._paused_since[worker] >= long_ago for worker in paused):
            return None
        return CommsTimeoutError(
            f"Dask has paused {len(paused)} of the workers for lack of memory, the first of them "
            f"for more than timeout={timeout:g} s:{self.describe_paused(paused)}\n"
            "Dask cannot spill what sessions hold. Close the Shards and graphs that are no longer "
            "needed, or use more or larger workers",
            ranks,
            paused,
        )

    def describe_paused(self, workers: Iterable[str]) -> str:
        """Return a line for each of these workers that is paused, each after a line break."""
        paused = [worker for worker in workers if worker in self._paused_since][:MOST_LISTED]
        memories = {w: dask_internals.worker_memory(self._scheduler, w) for w in paused}
        return "".join(
            f"\n  {worker} is paused, and uses {_use_of_limit(memory)}. Dask's own data is "
            f"{format_bytes(memory.managed)}, and {self._held_on(worker)}"
            for worker, memory in memories.items()
            if memory is not None
        )

    async def explain_loss(self, worker: str, memory: WorkerMemory | None) -> str:
        """Return a sentence if the lost worker was at its memory limit, and otherwise ""."""
        if memory is None or not memory.limit:
            return ""
        held = self._held_on(worker)
        with suppress(Exception):
            async with asyncio.timeout(_NANNY_SECONDS):
                if await dask_internals.was_terminated_for_memory(self._scheduler, memory):
                    return (
                        f"Its nanny terminated {worker} at its memory limit of "
                        f"{format_bytes(memory.limit)}; before its last job, {held}"
                    )
        # The operating system's own killer leaves no trace but this.
        if memory.process > memory.limit * (
            dask.config.get("distributed.worker.memory.pause") or 1
        ):
            return f"{worker} was last seen to use {_use_of_limit(memory)}, and {held}"
        return ""

    def _held_on(self, worker: str) -> str:
        sessions = self._sessions.values()
        holdings = [session.holdings[worker] for session in sessions if worker in session.holdings]
        return f"sessions held {describe_holdings(holdings)}"


def _use_of_limit(memory: WorkerMemory) -> str:
    return f"{format_bytes(memory.process)} of its memory limit of {format_bytes(memory.limit)}"
