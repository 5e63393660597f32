"""The client's side of a graph: it builds, rebuilds and frees the partitions on the ranks."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import Comms, CommsError, Handle, PerRank
from ccl_session.graph._partition.build import EdgeListSpec, GraphInfo, build
from ccl_session.graph._partition.local import LocalGraph, missing_vertex_message


class GraphProxy:
    """Stands for a graph's partitions on the client, and launches the jobs that use them.

    It owns one entry in every rank's ``handle.state``, which it releases when it is closed or
    collected. Any client thread may use it; a lock keeps two from rebuilding at once.
    """

    #: How the graph's files were read, if it comes from files.
    reading: str | None = None

    def __init__(self, comms: Comms, spec: EdgeListSpec, edges: Any, vertices: Any) -> None:
        self.comms = comms
        self.spec = spec
        self.closed = False
        self._key = f"graph-{uuid.uuid4().hex}"
        self._rebuilding = threading.Lock()
        # An edge list in the client's memory is not kept, so such a graph can't be rebuilt.
        self._dask_inputs = (edges, vertices) if isinstance(edges, dd.DataFrame) else None
        self._release: Callable[[], object] = weakref.finalize(self, comms.release, self._key)
        try:
            self._build(edges, vertices)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a copy, as for a Dask task, that neither frees nor rebuilds the partitions."""
        return vars(self) | {"_rebuilding": None, "_release": None, "_dask_inputs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rebuilding=threading.Lock(), _release=lambda: None)

    def set_files(self, edges: dd.DataFrame, reading: str) -> None:
        """Rebuild from ``edges``, which reads the files again, and let go of the first reading."""
        assert self._dask_inputs is not None
        self._dask_inputs, self.reading = (edges, self._dask_inputs[1]), reading

    def _build(self, edges: Any, vertices: Any) -> None:
        comms = self.comms
        generation, can_be_rebuilt = comms.generation, self._dask_inputs is not None
        with ExitStack() as stack:
            edges = stack.enter_context(closing(comms.distribute(edges)))
            if not isinstance(vertices, range):
                vertices = stack.enter_context(closing(comms.distribute(vertices)))
            job = comms.options(name="build-graph")
            info = job.run(build, self._key, self.spec, edges, vertices, can_be_rebuilt)[0]
        if change := _describe_change(getattr(self, "info", info), info):
            comms.release(self._key)
            raise CommsError(f"{change}; build it again")
        self.info: GraphInfo = info
        self._generation, self.shape = generation, comms.shape

    @property
    def unavailable_reason(self) -> str | None:
        """Why the ranks don't hold the graph, or None if they do, as far as the client knows."""
        if self.closed:
            return "closed"
        if self.comms.status == "closed":
            return "its session is closed"
        if self._generation == self.comms.generation:
            return None
        return "lost" if self._dask_inputs is None else "to be rebuilt on its next use"

    def ensure_built(self) -> None:
        with self._rebuilding:
            if self.closed:
                raise ValueError("the graph is closed")
            if self._generation == self.comms.generation:
                return
            if self._dask_inputs is None:
                raise CommsError(
                    "the graph was lost in destroy() or recover(); build it again. Only a graph "
                    "made from a Dask DataFrame or a file is rebuilt by itself, and not through "
                    "a pickled copy."
                )
            self._build(*self._dask_inputs)

    def close(self) -> None:
        self.closed, self._dask_inputs = True, None
        self._release()

    def compute(self, name: str, job: Callable[..., pd.DataFrame], *args: Any) -> dd.DataFrame:
        """Run ``job(LocalGraph, *args)`` on every rank, and join its frames in a Dask DataFrame."""
        futures = self.comms.options(name=name).submit(_run_on_rank, self._key, job, *args)
        result: dd.DataFrame = self.comms.collect(futures).to_dask()
        return result

    def check_non_negative_weights(self, name: str) -> None:
        if self.info.negative_edge:
            raise ValueError(f"{name} takes no negative weight, but {self.info.negative_edge}")

    def split_by_owner(self, role: str, values: pd.Series) -> PerRank:
        """Split a Series that is indexed by vertex ID, so that each rank gets its own vertices."""
        id_type = self.info.id_type
        if invalid_ids := id_type.invalid_ids(values.index):
            raise ValueError(
                f"{missing_vertex_message(role, invalid_ids[0])}, whose IDs are {id_type.dtype}"
            )
        ids = id_type.convert(pd.Series(values.index))
        ranks = self.info.ownership.owners(id_type.to_array(ids, np))
        order = np.argsort(ranks, kind="stable")
        cuts = np.searchsorted(ranks[order], range(1, self.comms.size))
        values = values.set_axis(pd.Index(ids))
        return PerRank([values.take(rows) for rows in np.split(order, cuts)])

    def locate_source(self, vertex: object) -> PerRank:
        """Like ``split_by_owner``, for the source vertex of a search."""
        return self.split_by_owner("source", pd.Series([0], pd.Series([vertex], dtype=object)))


def _describe_change(before: GraphInfo, now: GraphInfo) -> str | None:
    if (now.num_vertices, now.num_edges) != (before.num_vertices, before.num_edges):
        return (
            f"the graph had {before.num_vertices:,} vertices and {before.num_edges:,} edges, "
            f"but its source now gives {now.num_vertices:,} and {now.num_edges:,}"
        )
    if now.checksum != before.checksum:
        return "the graph's source now gives other edges, weights or vertices"
    return None


def _run_on_rank(
    handle: Handle, key: str, job: Callable[..., pd.DataFrame], *args: Any
) -> pd.DataFrame:
    if key not in handle.state:
        raise CommsError("the graph is not on the workers: it was closed, or lost in recover()")
    return job(LocalGraph(handle, handle.state[key]), *args)
