"""Rows that are spread over a session's ranks, and stay there between jobs."""

from __future__ import annotations

import asyncio
import uuid
import weakref
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.task_spec import Task, TaskRef
from distributed import Future, futures_of

from ccl_session.collectives.handle import Handle
from ccl_session.errors import CommsError
from ccl_session.session import dask_internals, rows
from ccl_session.session.client.launcher import Launcher
from ccl_session.session.client.layout import Layout, Positions
from ccl_session.session.client.tie import Steps
from ccl_session.session.client.views import shards_html, shards_text
from ccl_session.session.payload import PerRank, Resident
from ccl_session.session.worker.member import running_member

if TYPE_CHECKING:
    from ccl_session.session.client.comms import Comms


class Piece(NamedTuple):
    """The wanted range of a part, and what the part was like when it was first placed."""

    part: Any
    length: int
    start: int
    stop: int
    fingerprint: int | None = None


class Source(NamedTuple):
    """A Dask collection with the same rows, and what its partitions were like."""

    collection: Any
    lengths: Sequence[int]
    fingerprints: Sequence[int] = ()


class Shards(Resident):
    """Rows held by the ranks of a session. As a job's argument, each rank gets its own.

    Numeric arrays arrive as arrays of ``handle.xp``, and must not be written to. Dropping or
    closing the object frees the rows.
    """

    _layout: Layout
    _meta: rows.Rows

    def __init__(self, comms: Comms) -> None:
        self._comms = comms
        self._key = f"shards-{uuid.uuid4().hex}"
        self._generation = comms._tie.open_view().generation
        self._source: Source | None = None
        #: Each rank's rows as a future, if a job's results are what they came from.
        self._futures: list[Future[Any]] | None = None
        self._divisions: Sequence[Any] | None = None
        self._arriving: list[Future[Any]] = []
        self._unfinished: Steps[Shards] | None = None
        self._finishing: asyncio.Future[Shards] | None = None
        self._closed = False
        self._free: Any = weakref.finalize(self, comms.release, self._key)
        self._free.atexit = False

    @property
    def comms(self) -> Comms:
        return self._comms

    @property
    def counts(self) -> list[int]:
        """The number of rows on each rank."""
        return self._current_layout().counts

    @property
    def shape(self) -> tuple[int, ...]:
        return self._described()._layout.rows, *self._meta.shape[1:]

    @property
    def meta(self) -> Any:
        """An empty array or frame on the host, of the rows' type and columns."""
        return self._described()._meta

    @property
    def positions(self) -> PerRank:
        """A job argument: the global numbers of the rank's rows, as an ascending NumPy array."""
        return PerRank(map(Positions, self._current_layout().spans()))

    def to_dask(self) -> Any:
        """The rows as a Dask array or frame in host memory, which outlives the session."""
        self._described()
        if self._futures is None:
            layout = self._current_layout()
            return self._as_dask(layout, self._launcher("to_dask").submit(_export, self))
        self._refuse_if_closed()
        return self._as_dask(self._layout, self._futures)

    def close(self) -> None:
        """Frees the rows, behind the jobs that this thread has given already."""
        self._closed, self._source, self._futures = True, None, None
        if self._free is not None:
            self._free()

    def __await__(self) -> Generator[Any, None, Shards]:
        steps, self._unfinished = self._unfinished, None
        if steps is not None:
            self._finishing = asyncio.ensure_future(self._comms._tie.drive(steps))
        if self._finishing is not None:
            yield from self._finishing.__await__()
            self._finishing = None  # Its result is this object, which a cycle would keep.
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy refers to the same rows, and does not own them."""
        unshared: dict[str, Any] = {
            "_free": None,
            "_source": None,
            "_futures": None,
            "_finishing": None,
            "_arriving": [],
        }
        return self._described().__dict__ | unshared

    def __repr__(self) -> str:
        if self._closed or not hasattr(self, "_layout"):
            return f"<Shards: {'closed' if self._closed else 'not awaited yet'}>"
        return shards_text(self._meta, self.shape, self._layout.counts, self._absence())

    def _repr_html_(self) -> str | None:
        if self._closed or not hasattr(self, "_layout"):
            return None
        return shards_html(self._meta, self.shape, self._layout.counts, self._absence())

    def _absence(self) -> str:
        """Why the ranks do not hold the rows, if they don't."""
        if self._comms._tie.state == "closed":
            return "their session is closed"
        if self._comms.generation == self._generation:
            return ""
        can_return = self._source is not None or self._futures is not None
        return "to be placed again at their next use" if can_return else "lost in a recovery"

    def _locate(self, session_id: str) -> tuple[str, Sequence[Future[Any]]]:
        if session_id != self._comms.session_id:
            raise ValueError("these Shards belong to another session; pass them to its distribute")
        self._refuse_if_closed()
        self._current_layout()
        if all(future.status == "finished" for future in self._arriving):
            self._arriving = []
        return self._key, self._arriving

    def _launcher(self, name: str) -> Launcher:
        return Launcher(self._comms, _name=name, _counted=False)

    def _described(self) -> Shards:
        if not hasattr(self, "_layout"):
            raise CommsError("with an asynchronous client, await the Shards that collect returns")
        return self

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise ValueError("these Shards have been closed; distribute the data again")

    def _current_layout(self) -> Layout:
        """After a recovery the rows are sent to the new ranks, ahead of the job that asks."""
        view = self._described()._comms._tie.formed_view()
        failed = any(future.status in ("error", "cancelled") for future in self._arriving)
        if self._closed or (view.generation == self._generation and not failed):
            return self._layout
        if self._futures is not None:
            self._source = Source(self._as_dask(self._layout, self._futures), self._layout.lengths)
        if self._free is None:
            raise CommsError(
                "this copy of Shards is from before the session was recovered; use the original in "
                "a job, which places it again if it can be, and then pass it anew"
            )
        if self._source is None:
            raise CommsError(
                "these Shards were lost when the session was recovered, and only Shards of a Dask "
                "collection can be made again; distribute the data again"
            )
        collection, lengths, fingerprints = self._source
        layout = self._layout.for_size(len(view.workers))
        pieces = cut(partitions_of(self._comms, collection), lengths, layout, fingerprints)
        self._arriving = self._launcher("distribute").submit(place, self._key, self._meta, pieces)
        self._layout, self._generation, self._futures = layout, view.generation, None
        return layout

    def _as_dask(self, layout: Layout, futures: Sequence[Future[Any]]) -> Any:
        name, meta = f"shards-{uuid.uuid4().hex}", self._meta
        corner = () if rows.is_frame(meta) else (0,) * (meta.ndim - 1)
        refs = [TaskRef(future.key) for future in futures]
        tasks: dict[Any, Any] = {
            (key := (name, chunk, *corner)): Task(key, _chunk, refs[rank], start, stop, meta)
            for chunk, (rank, start, stop) in enumerate(layout.local_spans())
        }
        # Inside a task, a copy of a future would be kept by a scheduler in this process.
        graph = tasks | {future.key: future for future in futures}
        if rows.is_frame(meta):
            divisions = self._divisions or [None] * (len(tasks) + 1)
            return dask_internals.frame_of_tasks(graph, list(tasks), meta, divisions)
        import dask.array

        chunks = layout.lengths, *((width,) for width in meta.shape[1:])
        return dask.array.Array(graph, name, chunks, meta=meta)


def partitions_of(comms: Comms, collection: Any) -> list[Future[Any]]:
    """Starts computing a collection, and returns its partitions in order."""
    futures = futures_of(comms.client.persist(collection))
    return sorted(futures, key=lambda future: future.key[1])


def cut(
    parts: Sequence[Any], lengths: Sequence[int], layout: Layout, fingerprints: Sequence[int] = ()
) -> PerRank:
    """The pieces of the parts that make up each rank's rows."""
    ends = list(accumulate(lengths))

    def pieces(start: int, stop: int) -> Iterator[Piece]:
        while start < stop:
            index = bisect_right(ends, start)
            first, last = ends[index] - lengths[index], min(stop, ends[index])
            known = fingerprints[index] if fingerprints else None
            yield Piece(parts[index], lengths[index], start - first, last - first, known)
            start = last

    return PerRank([p for span in spans for p in pieces(*span)] for spans in layout.spans())


def place(handle: Handle, key: str, meta: rows.Rows, pieces: Sequence[Piece]) -> None:
    for part, length, _, _, fingerprint in pieces:
        has_changed = fingerprint is not None and rows.fingerprint(part) != fingerprint
        if has_changed or rows.count(part) != length:
            raise CommsError(
                "a partition now has other rows than when it was distributed: its source has "
                "changed, or has a random step. Distribute it again"
            )
    held()[key] = rows.assemble(meta, [rows.take(p.part, p.start, p.stop) for p in pieces])


def held() -> dict[str, rows.Rows]:
    """The rows of the rank whose job is running."""
    member = running_member.get()
    assert member is not None
    return member.shards


def _export(handle: Handle, data: rows.Rows) -> rows.Rows:
    return rows.take_to_host(data, 0, rows.count(data))


def _chunk(data: rows.Rows, start: int, stop: int, meta: rows.Rows) -> rows.Rows:
    return rows.assemble(meta, [rows.take_to_host(data, start, stop)])
