"""Rows that are spread over a session's ranks, and stay there between jobs."""

from __future__ import annotations

import asyncio
import threading
import uuid
import weakref
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NoReturn

from distributed import Future

from ccl_session.collectives.handle import Handle
from ccl_session.errors import CommsError
from ccl_session.session import rows
from ccl_session.session.client.dask_source import ClientSource, DaskSource, partitions_of, place
from ccl_session.session.client.launcher import JobLauncher
from ccl_session.session.client.layout import (
    Layout,
    LayoutName,
    Positions,
    column_positions_at,
    positions_at,
)
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.reference import SessionReference
from ccl_session.session.client.reprs import shards_html, shards_text
from ccl_session.session.client.room import LEAST_CHECKED_BYTES, least_needs, require_room
from ccl_session.session.client.sync import FutureGenerator, result_of
from ccl_session.session.messages import SessionInfo
from ccl_session.session.payload import DistributedArgument, PerRank, PerRankOfGrid

#: The generation of Shards that are on no ranks yet.
NOT_PLACED = -1


class Shards(DistributedArgument):
    """The rows of an array or frame, spread over a session's ranks and kept there between jobs.

    Get them from `Comms.distribute` or `Comms.collect`. As a job's argument, they give each rank
    its own rows, which may be none, or its own 2D block. Numeric arrays arrive as arrays of
    `Handle.xp`, frames as pandas frames, and sparse matrices as SciPy CSR. A job must not write to
    them.

    Unless `layout` says so, a rank's rows need not be consecutive, nor follow those of the rank
    before it. `positions` tells which they are.

    The rows are held outside Dask's memory management, so they are never spilled. Closing or
    dropping this object frees them. After `Comms.recover`, they are placed again at their next use
    if they came from a Dask collection, or if the session has ``retries``.

    Examples
    --------
    >>> import numpy as np
    >>> x = comms.distribute(np.ones((10, 3)))
    >>> x.shape, x.counts
    ((10, 3), [3, 3, 2, 2])
    >>> comms.run(lambda handle, rows: float(handle.world.allreduce(rows.sum())), x)[0]
    30.0
    """

    _layout: Layout
    _meta: rows.Rows
    #: A retry on the client's event loop and a thread of the user's may both find rows lost.
    _placing_lock = threading.RLock()

    def __init__(self, comms: Any, session: SessionReference, owner: str, join: bool) -> None:
        self._comms = comms
        self._session = session
        #: Names the rows on the ranks, and says under which owner their memory is listed.
        self._key = f"{owner}-{uuid.uuid4().hex}"
        #: If False, each rank holds a list of pieces.
        self._join = join
        self._generation = session.proxy.require_open().generation
        self._source: DaskSource | ClientSource | None = None
        #: Each rank's rows as a future, if a job's results are what they came from.
        self._futures: list[Future[Any]] | None = None
        self._divisions: Sequence[Any] | None = None
        #: The size of all rows, or 0 if that is not known.
        self._nbytes = 0
        #: The grid whose ranks made the rows, if a job that may be retried left them in rank order.
        self._grid_of_rank_order: tuple[int, int] | None = None
        #: The futures of the job that is placing the rows again after a recovery.
        self._placing: list[Future[Any]] = []
        #: With an asynchronous client: what is left of ``collect``, and the task that does it.
        self._collecting: FutureGenerator[Shards] | None = None
        self._collect_task: asyncio.Future[Shards] | None = None
        self._closed = False
        self._free: Any = weakref.finalize(self, session.release, self._key)
        self._free.atexit = False

    @property
    def comms(self) -> Any:
        """The `Comms` whose ranks hold the rows."""
        return self._comms

    @property
    def layout(self) -> LayoutName | None:
        """``"contiguous"`` or ``"blocks"``, as in `Comms.distribute`, or None for any other."""
        return self._described()._layout.name

    @property
    def counts(self) -> list[int]:
        """The number of rows on each rank, or in its block, in rank order."""
        return self._current_layout().counts

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array or frame."""
        return self._described()._layout.rows, *self._meta.shape[1:]

    @property
    def meta(self) -> Any:
        """An empty array or frame on the host, of the rows' type and columns."""
        return self._described()._meta

    @property
    def positions(self) -> PerRank:
        """A job argument that gives each rank its rows' global numbers, as an ascending array."""
        layout = self._current_layout()
        return PerRankOfGrid(map(Positions, layout.spans()), partial(positions_at, layout))

    @property
    def column_positions(self) -> PerRank:
        """Like `positions`, for the columns. Only blocks have less than all, and a vector none."""
        layout, width = self._current_layout(), (*self.shape, 0)[1]
        values = (Positions([span or (0, width)]) for span in layout.column_spans())
        return PerRankOfGrid(values, partial(column_positions_at, layout, width))

    def to_dask(self) -> Any:
        """Return the rows as a Dask collection in host memory, in their original order.

        Returns
        -------
        dask.array.Array, dask.dataframe.DataFrame or dask.dataframe.Series
            It outlives the session. Only with ``retries`` does it outlive a worker that holds part
            of it. In the contiguous and block layouts, the ranks' parts are its chunks.

        Raises
        ------
        ValueError
            If the Shards have been closed.

        Examples
        --------
        >>> comms.distribute(range(5)).to_dask().compute().tolist()
        [0, 1, 2, 3, 4]
        """
        self._described()._refuse_if_closed()
        launcher = self._launcher("to_dask")
        if self._futures is None and launcher._keeps_results():
            return self._export_kept(launcher)
        futures = self._futures or launcher.submit(_export, self)
        return DaskSource.of_ranks(futures, self._layout, self._meta, self._divisions).collection

    def close(self) -> None:
        """Free the rows, after the jobs that this thread has already submitted."""
        self._closed = True
        # A job that was submitted earlier may yet have to place the rows again.
        self._proxy.after_submissions(self._forget_source)
        if self._free is not None:
            self._free()

    def __await__(self) -> Generator[Any, None, Shards]:
        collecting, self._collecting = self._collecting, None
        if collecting is not None:
            self._collect_task = asyncio.ensure_future(self._proxy.sync(collecting))
        if self._collect_task is not None:
            yield from self._collect_task.__await__()
            self._collect_task = None  # Its result is this object, which a cycle would keep.
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Make a copy refer to the same rows, without owning them."""
        unshared: dict[str, Any] = {
            "_free": None,
            "_source": None,
            "_futures": None,
            "_collect_task": None,
            "_placing": [],
        }
        return self._described().__dict__ | unshared

    def __float__(self) -> NoReturn:
        """NumPy ends up here when asked for numbers. ``__array__`` would bar object arrays too."""
        raise TypeError(
            "Shards keep their rows on the ranks, where NumPy and scikit-learn's own estimators "
            "cannot read them. Use the estimators of ccl_session.ml, or fetch the rows with "
            "to_dask().compute()"
        )

    def __repr__(self) -> str:
        if self._closed or not hasattr(self, "_layout"):
            return f"<Shards: {'closed' if self._closed else 'not awaited yet'}>"
        return shards_text(self._meta, self._layout, self._absence())

    def _repr_html_(self) -> str | None:
        if self._closed or not hasattr(self, "_layout"):
            return None
        return shards_html(self._meta, self._layout, self._absence())

    @property
    def _proxy(self) -> SessionProxy:
        return self._session.proxy

    def _absence(self) -> str:
        """Say why the ranks do not hold the rows, or return "" if they do."""
        if self._proxy.status == "closed":
            return "their session is closed"
        if self._proxy.require_info().generation == self._generation:
            return ""
        if self._generation == NOT_PLACED:
            return "to be placed at their first use"
        can_return = self._source is not None or self._futures is not None
        return "to be placed again at their next use" if can_return else "lost in a recovery"

    def _key_in(self, session_id: str) -> str:
        if session_id != self._proxy.session_id:
            raise ValueError("these Shards belong to another session; pass them to its distribute")
        self._described()._refuse_if_closed()
        return self._key

    def _arriving(self) -> Sequence[Future[Any]]:
        self._place_if_lost()
        if all(future.status == "finished" for future in self._placing):
            self._placing = []
        return self._placing

    def _conflict_with(self, other: DistributedArgument) -> str | None:
        grid = self._grid_of_rank_order
        if (
            grid is None
            or grid == self._proxy.require_info().shape
            or not isinstance(other, Shards)
        ):
            return None
        ours, theirs = self._layout.for_grid(grid), other._layout.for_grid(grid)
        are_aligned = (
            ours.spans() == theirs.spans() and self._layout.spans() == other._layout.spans()
        )
        if ours.counts != theirs.counts or are_aligned:
            return None
        return (
            "its Shards from collect() had as many rows on each rank as its other Shards, but on "
            "the present ranks they would not line up; pass like= to collect()"
        )

    def _forget_source(self) -> None:
        self._source = self._futures = None

    def _export_kept(self, launcher: JobLauncher) -> Any:
        """Do as ``to_dask`` where the job may be retried, perhaps on another grid."""
        grid = self._proxy.require_info().shape
        if self._proxy.client.asynchronous:
            # There is no waiting for the grid here, so a PerRank keeps the job to the present one.
            futures, _ = launcher._submit_kept(_export, self, PerRank(range(grid[0] * grid[1])))
        else:
            futures, ended = launcher._submit_kept(_export, self)
            if (final := self._proxy.sync(result_of(ended))) is None:
                futures[0].result()  # This raises the job's error.
            grid = final
        layout = self._layout.for_grid(grid)
        divisions = self._divisions if layout.lengths == self._layout.lengths else None
        return DaskSource.of_ranks(
            futures[: grid[0] * grid[1]], layout, self._meta, divisions
        ).collection

    def _launcher(self, name: str) -> JobLauncher:
        return JobLauncher(self._session, _name=name, _is_counted=False)

    def _described(self) -> Shards:
        if not hasattr(self, "_layout"):
            raise CommsError("with an asynchronous client, await the Shards that collect returns")
        return self

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise ValueError("these Shards have been closed; distribute the data again")

    def _current_layout(self) -> Layout:
        """Return the layout. After a recovery, first submit a job that places the rows again."""
        if not self._described()._closed:
            self._place_if_lost()
        return self._layout

    def _place_if_lost(self) -> None:
        with self._placing_lock:
            info = self._proxy.require_info()
            failed = any(future.status in ("error", "cancelled") for future in self._placing)
            if info.generation != self._generation or failed:
                self._place_again(info)

    def _place_again(self, info: SessionInfo) -> None:
        self._source = self._lasting_source()
        if self._free is None:
            raise CommsError(
                "this copy of Shards is from before the session was recovered; use the original in "
                "a job, which places it again if it can be, and then pass it anew"
            )
        if self._source is None:
            raise CommsError(
                "these Shards were lost when the session was recovered, and only Shards of a Dask "
                "collection can be made again; distribute the data again. A session with retries "
                "keeps a copy of other data on the client"
            )
        client, layout = self._proxy.client, self._layout.for_grid(info.shape)
        if isinstance(self._source, ClientSource):
            arguments = self._source.deliver(layout, self._meta)
        else:
            parts = partitions_of(client, self._source.collection)
            arguments = self._source.deliver(client, parts, layout, self._meta)
        # If these fail, so does the job that needs the rows, whose next attempt comes here again.
        launcher, checks = self._launcher("distribute"), None
        if self._nbytes >= LEAST_CHECKED_BYTES:
            needs = least_needs(self._nbytes, layout, self._meta)
            checks = PerRank(launcher._submit_once(require_room, PerRank(needs)))
        self._placing = launcher._submit_once(place, self._key, self._join, *arguments, checks)
        if layout.lengths != self._layout.lengths:
            self._divisions = None
        self._layout, self._generation, self._futures = layout, info.generation, None

    def _lasting_source(self) -> DaskSource | ClientSource | None:
        """Return that from which the rows can be placed again, if there is any."""
        if self._futures is None:
            return self._source
        return DaskSource.of_ranks(self._futures, self._layout, self._meta, self._divisions)


def check_like(proxy: SessionProxy, like: Shards | None) -> None:
    if like is not None and not isinstance(like, Shards):
        raise TypeError(f"like must be Shards, not {type(like).__name__}")
    if like is not None and like._proxy is not proxy:
        raise ValueError("like must be Shards of the same session")


def _export(handle: Handle, data: rows.Rows, *_: object) -> rows.Rows:
    data = rows.join(rows.pieces_of(data))
    return rows.take_to_host(data, 0, rows.count(data))
