"""The client's side of a graph: it builds and frees the partitions on the ranks."""

from __future__ import annotations

import copy
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeVar

import dask.dataframe as dd
import pandas as pd

from ccl_session import Comms, CommsError, Handle, PerRank
from ccl_session.graph._partition.build import EdgeListSpec, GraphInfo, build
from ccl_session.graph._partition.local import LocalGraph, missing_vertex_message
from ccl_session.graph._partition.ownership import split_by_owner

_T = TypeVar("_T")


class ByVertex(NamedTuple):
    """An argument of which each rank gets the entries of its own vertices, on whatever grid."""

    values: pd.Series


class GraphProxy:
    """Stands for a graph's partitions on the client, and launches the jobs that use them.

    It owns one entry in every rank's ``handle.state``, which it releases when it is closed or
    collected. Any client thread may use it; a lock keeps two from building it at once.
    """

    #: How the graph's files were read, if it comes from files.
    reading: str | None = None

    def __init__(self, comms: Comms, spec: EdgeListSpec, edges: Any, vertices: Any) -> None:
        self.comms = comms
        self.spec = spec
        self.closed = False
        self._key = f"graph-{uuid.uuid4().hex}"
        self._building = threading.Lock()
        #: What to build the graph from again after a recovery.
        self._inputs: tuple[Any, Any] | None = None
        if isinstance(edges, dd.DataFrame):
            self._inputs = edges, vertices
        elif comms.retries:
            # Only now is an edge list worth a copy in the client's memory.
            self._inputs = edges, vertices = copy.deepcopy((edges, vertices))
        self._release: Callable[[], object] = weakref.finalize(self, comms.release, self._key)
        try:
            self.with_retries("build-graph", lambda: self._build(edges, vertices))
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a copy, as for a Dask task, that neither frees the partitions nor builds them."""
        return vars(self) | {"_building": None, "_release": None, "_inputs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _building=threading.Lock(), _release=lambda: None)

    def set_files(self, edges: dd.DataFrame, reading: str) -> None:
        """Rebuild from ``edges``, which reads the files again, and let go of the first reading."""
        assert self._inputs is not None
        self._inputs, self.reading = (edges, self._inputs[1]), reading

    def _build(self, edges: Any, vertices: Any) -> None:
        comms = self.comms
        generation, can_be_rebuilt = comms.generation, self._inputs is not None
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
        return "lost" if self._inputs is None else "to be rebuilt on its next use"

    def ensure_built(self) -> None:
        with self._building:
            if self.closed:
                raise ValueError("the graph is closed")
            if self._generation == self.comms.generation:
                return
            if self._inputs is None:
                raise CommsError(
                    "the graph was lost in destroy() or recover(); build it again. Only a graph "
                    "made from a Dask DataFrame or a file is rebuilt by itself, or any in a "
                    "session with retries, and not through a pickled copy."
                )
            inputs = self._inputs
            self.with_retries("build-graph", lambda: self._build(*inputs))

    def close(self) -> None:
        self.closed, self._inputs = True, None
        self._release()

    def run_algorithm(
        self, name: str, job: Callable[..., pd.DataFrame], *args: Any
    ) -> dd.DataFrame:
        """Run ``job(LocalGraph, *args)`` on every rank, and join its frames in a Dask DataFrame."""

        def attempt() -> dd.DataFrame:
            self.ensure_built()
            launcher, own = self.comms.options(name=name), map(self._split_if_by_vertex, args)
            futures = launcher.submit(_run_on_rank, self._key, job, *own)
            result: dd.DataFrame = self.comms.collect(futures).to_dask()
            return result

        return self.with_retries(name, attempt)

    def with_retries(self, name: str, attempt: Callable[[], _T]) -> _T:
        """Call the function again if a worker is lost. The log and errors call it by this name."""
        attempt.__name__ = name
        return self.comms.with_retries(attempt)

    def check_non_negative_weights(self, name: str) -> None:
        if self.info.negative_edge:
            raise ValueError(f"{name} takes no negative weight, but {self.info.negative_edge}")

    def by_vertex(self, role: str, values: pd.Series) -> ByVertex:
        """Check a Series that is indexed by vertex ID, to be an argument of ``run_algorithm``."""
        id_type = self.info.id_type
        if invalid_ids := id_type.invalid_ids(values.index):
            raise ValueError(
                f"{missing_vertex_message(role, invalid_ids[0])}, whose IDs are {id_type.dtype}"
            )
        return ByVertex(values)

    def locate_source(self, vertex: object) -> ByVertex:
        """Like ``by_vertex``, for the source vertex of a search."""
        return self.by_vertex("source", pd.Series([0], pd.Series([vertex], dtype=object)))

    def _split_if_by_vertex(self, argument: Any) -> Any:
        if not isinstance(argument, ByVertex):
            return argument
        return PerRank(split_by_owner(argument.values, self.info.id_type, self.info.ownership))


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
