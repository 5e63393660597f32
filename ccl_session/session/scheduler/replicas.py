"""Keeps checkpoints and results on two workers, so that they outlive the loss of either."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from distributed import Scheduler

from ccl_session.errors import CommsError
from ccl_session.session import dask_internals, messages
from ccl_session.session.failure import RemoteError
from ccl_session.session.logs import logger
from ccl_session.session.messages import Location, Stored
from ccl_session.session.pickled import Pickled
from ccl_session.session.scheduler.connections import WorkerConnections


@dataclass(eq=False)
class _Entry:
    nbytes: int
    inline: Pickled | None
    #: How long a copy may take.
    timeout: float
    holders: set[str] = field(default_factory=set)
    #: The workers that could not take a copy, and why.
    refusals: dict[str, Exception] = field(default_factory=dict)
    copying: asyncio.Task[None] | None = None


class ReplicaDirectory:
    """Owns the record of which workers hold which values, and the small values themselves.

    It is used on the scheduler's loop. Values may outlive their session.
    """

    def __init__(self, scheduler: Scheduler, connections: WorkerConnections) -> None:
        self.entries: dict[str, _Entry] = {}
        self._scheduler = scheduler
        self._connections = connections
        #: The bytes that each worker holds, or is being sent.
        self._load = Counter[str]()

    def needed_workers(self) -> Iterable[str]:
        """Return the workers whose connections must stay open, as their copies end with those."""
        return +self._load

    def add(self, stored: Stored, worker: str, timeout: float) -> None:
        """Record a value that a worker has stored, and begin to copy it."""
        entry = self.entries[stored.key] = _Entry(stored.nbytes, stored.inline, timeout)
        if stored.inline is None:
            self._add_holder(stored.key, entry, worker)
            self._copy_if_needed(stored.key, entry)

    async def wait_until_safe(self, key: str) -> None:
        """Wait for the second copy, unless the cluster has no worker for one."""
        entry = self.entries.get(key)
        if entry is not None and entry.copying is not None:
            await asyncio.shield(entry.copying)
        if entry is not None and entry.inline is None and len(entry.holders) < 2:
            for error in entry.refusals.values():
                raise error

    def locate(self, key: str) -> Location | None:
        entry = self.entries.get(key)
        return None if entry is None else Location(sorted(entry.holders), entry.inline)

    def drop(self, key: str) -> None:
        if (entry := self.entries.pop(key, None)) is not None:
            self._connections.tell(entry.holders, messages.DropReplica(key))
            self._load.subtract(dict.fromkeys(entry.holders, entry.nbytes))

    def discard(self, stored: Stored | None, worker: str) -> None:
        """Have a worker drop a value that came too late to be recorded."""
        if stored is not None and stored.inline is None:
            self._connections.tell([worker], messages.DropReplica(stored.key))

    def on_worker_lost(self, worker: str) -> None:
        for key, entry in list(self.entries.items()):
            entry.refusals.pop(worker, None)
            if worker in entry.holders:
                entry.holders.remove(worker)
                self._load[worker] -= entry.nbytes
                if entry.holders:
                    self._copy_if_needed(key, entry)
                else:
                    del self.entries[key]
        if not self._load[worker]:
            self._load.pop(worker, None)

    def on_worker_added(self) -> None:
        for key, entry in self.entries.items():
            self._copy_if_needed(key, entry)

    def _add_holder(self, key: str, entry: _Entry, worker: str) -> None:
        if worker not in self._connections.by_worker:
            if not entry.holders:
                self.entries.pop(key, None)
        elif worker not in entry.holders:
            entry.holders.add(worker)
            self._load[worker] += entry.nbytes

    def _copy_if_needed(self, key: str, entry: _Entry) -> None:
        if len(entry.holders) == 1 and (entry.copying is None or entry.copying.done()):
            entry.copying = asyncio.create_task(self._copy(key, entry))

    async def _copy(self, key: str, entry: _Entry) -> None:
        while self.entries.get(key) is entry and len(entry.holders) == 1:
            if (target := self._choose_target(entry)) is None:
                return
            self._load[target] += entry.nbytes
            try:
                async with asyncio.timeout(entry.timeout):
                    connection = await self._connections.connect(target)
                    reply = connection.ask(messages.CopyReplica(key, entry.nbytes))
                    reply.add_done_callback(partial(self._on_copied, key, entry, target))
                    await asyncio.shield(reply)
            except TimeoutError:
                entry.refusals[target] = CommsError(
                    f"worker {target} did not take a copy of {key!r} in timeout={entry.timeout:g} s"
                )
            except (RemoteError, CommsError) as error:
                logger.info("worker %s cannot take a copy of %s: %s", target, key, error)
                entry.refusals[target] = error
            except OSError:
                await asyncio.sleep(0.1)  # It is dying, and Dask will soon have removed it.
            finally:
                self._load[target] -= entry.nbytes

    def _on_copied(self, key: str, entry: _Entry, target: str, reply: asyncio.Future[None]) -> None:
        if reply.exception() is None:
            if self.entries.get(key) is entry:
                self._add_holder(key, entry, target)
            else:
                self._connections.tell([target], messages.DropReplica(key))

    def _choose_target(self, entry: _Entry) -> str | None:
        """Prefer a worker that sessions use, then one on another host, then an empty one."""
        hosts = dask_internals.hosts_of_workers(self._scheduler)
        taken = {hosts.get(holder) for holder in entry.holders}
        return min(
            hosts.keys() - entry.holders - entry.refusals.keys(),
            key=lambda w: (
                w not in self._connections.by_worker,
                hosts[w] in taken,
                self._load[w],
                w,
            ),
            default=None,
        )
