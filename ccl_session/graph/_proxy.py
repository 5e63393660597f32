"""The client's side of a graph: it builds and frees the partitions on the ranks."""

from __future__ import annotations

import copy
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import dask.dataframe as dd
import pandas as pd

from ccl_session import Comms, CommsError, Handle, PerRank, Shards, WorkerLostError
from ccl_session._common.arrays import reusing_memory
from ccl_session.graph._inputs import one_or_more_vertices
from ccl_session.graph._partition.build import GraphInfo, build
from ccl_session.graph._partition.derive import Selection, derive
from ccl_session.graph._partition.edge_list import EdgeListSpec
from ccl_session.graph._partition.ids import IdType
from ccl_session.graph._partition.local import LocalGraph, missing_vertex_message
from ccl_session.graph._partition.ownership import split_by_owner

_T = TypeVar("_T")


class ByVertex(NamedTuple):
    """An argument of which each rank gets the entries of its own vertices, on whatever grid."""

    values: pd.Series


class Source(Protocol):
    """What a graph is built from."""

    def build(self, comms: Comms, key: str, spec: EdgeListSpec, again: bool) -> GraphInfo:
        """Store the partitions under ``key``. With ``again``, it may have to be done once more."""


@dataclass(frozen=True)
class _Frames:
    """An edge list and further vertices, on the client or in Dask."""

    edges: pd.DataFrame | dd.DataFrame
    vertices: pd.Series | dd.Series | range
    id_type: IdType | None

    def build(self, comms: Comms, key: str, spec: EdgeListSpec, again: bool) -> GraphInfo:
        with ExitStack() as stack:
            edges = stack.enter_context(closing(comms.distribute(self.edges, join=False)))
            vertices: Any = self.vertices
            if not isinstance(vertices, range):
                vertices = stack.enter_context(closing(comms.distribute(vertices)))
            job = comms.options(name="build-graph")
            info: GraphInfo = job.run(build, key, spec, edges, vertices, self.id_type, again)[0]
            return info


@dataclass(frozen=True)
class _Derived:
    """A job's selection from another graph, which is rebuilt for a while if it has been closed."""

    parent: weakref.ref[GraphProxy]
    parent_arguments: tuple[Any, ...]
    name: str
    job_and_args: tuple[Any, ...]

    def build(self, comms: Comms, key: str, spec: EdgeListSpec, again: bool) -> GraphInfo:
        with ExitStack() as stack:
            parent = self.parent()
            if parent is None or parent.closed:
                if not again:
                    raise ValueError("the graph is closed")
                parent = stack.enter_context(closing(GraphProxy(comms, *self.parent_arguments)))
            return parent.run_job(self.name, derive, key, spec, *self.job_and_args)[0]


class GraphProxy:
    """Stands for a graph's partitions on the client, and launches the jobs that use them.

    It owns one entry in every rank's ``handle.state``, which it releases when it is closed or
    collected. Any client thread may use it; a lock keeps two from building it at once.
    """

    #: How the graph's files were read, if it comes from files.
    reading: str | None = None

    def __init__(
        self,
        comms: Comms,
        spec: EdgeListSpec,
        source: Source,
        can_be_rebuilt: bool,
        expected: GraphInfo | None = None,
    ) -> None:
        self.comms = comms
        self.spec = spec
        self.closed = False
        self._key = f"graph-{uuid.uuid4().hex}"
        self._building = threading.Lock()
        #: What to build the graph from again after a recovery.
        self._source = source if can_be_rebuilt else None
        self._release: Callable[[], object] = weakref.finalize(self, comms.release, self._key)
        try:
            self.with_retries("build-graph", lambda: self._build(source, expected))
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_frames(
        cls,
        comms: Comms,
        spec: EdgeListSpec,
        edges: Any,
        vertices: Any,
        id_type: IdType | None = None,
    ) -> GraphProxy:
        is_lazy = isinstance(edges, dd.DataFrame)
        if comms.retries and not is_lazy:
            # Only now is an edge list worth a copy in the client's memory.
            edges, vertices = copy.deepcopy((edges, vertices))
        return cls(comms, spec, _Frames(edges, vertices, id_type), is_lazy or bool(comms.retries))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a copy, as for a Dask task, that neither frees the partitions nor builds them."""
        return vars(self) | {"_building": None, "_release": None, "_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _building=threading.Lock(), _release=lambda: None)

    def set_files(self, edges: dd.DataFrame, reading: str) -> None:
        """Rebuild from ``edges``, which reads the files again, and let go of the first reading."""
        assert isinstance(self._source, _Frames)
        self._source, self.reading = replace(self._source, edges=edges), reading

    def _build(self, source: Source, expected: GraphInfo | None) -> None:
        comms, generation = self.comms, self.comms.generation
        info = source.build(comms, self._key, self.spec, self._source is not None)
        if change := _describe_change(expected or info, info):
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
        return "lost" if self._source is None else "to be rebuilt on its next use"

    def ensure_built(self) -> None:
        with self._building:
            if self.closed:
                raise ValueError("the graph is closed")
            if self._generation == self.comms.generation:
                return
            if self._source is None:
                raise CommsError(
                    "the graph was lost in destroy() or recover(); build it again. Only a graph "
                    "made from a Dask DataFrame or a file is rebuilt by itself, or any in a "
                    "session with retries, and not through a pickled copy."
                )
            source = self._source
            try:
                self.with_retries("build-graph", lambda: self._build(source, self.info))
            except WorkerLostError as error:
                if self.comms.status != "live":
                    raise
                raise CommsError(
                    "the graph was built from a job's result, such as an algorithm's, that was "
                    "lost with a worker; compute that again, and build the graph from it"
                ) from error

    def close(self) -> None:
        self.closed, self._source = True, None
        self._release()

    def run_algorithm(
        self, name: str, job: Callable[..., pd.DataFrame], *args: Any
    ) -> dd.DataFrame:
        """Run ``job(LocalGraph, *args)`` on every rank, and join its frames in a Dask DataFrame.

        Of a ``ByVertex`` argument, a rank gets the entries of its own vertices. Of a Dask DataFrame
        or Series, it gets some of the rows, as pandas.
        """

        def attempt() -> dd.DataFrame:
            with self._arguments(args) as own:
                futures = self.comms.options(name=name).submit(_run_on_rank, self._key, job, *own)
                result: dd.DataFrame = self.comms.collect(futures).to_dask()
                return result

        result = self.with_retries(name, attempt)
        if table := self.info.id_type.table:
            # The result needs the table, and may outlive the graph. A finalizer keeps its argument.
            weakref.finalize(result.expr, lambda _: None, table)
        return result

    def gather(self, name: str, job: Callable[..., _T]) -> list[_T]:
        """Like ``run_job``, for large return values."""

        def attempt() -> list[_T]:
            self.ensure_built()
            futures = self.comms.options(name=name).submit(_run_on_rank, self._key, job)
            return [future.result() for future in futures]

        return self.with_retries(name, attempt)

    def run_job(self, name: str, job: Callable[..., _T], *args: Any) -> list[_T]:
        """Like ``run_algorithm``, but bring the ranks' small return values to the client."""

        def attempt() -> list[_T]:
            with self._arguments(args) as own:
                return list(self.comms.options(name=name).run(_run_on_rank, self._key, job, *own))

        return self.with_retries(name, attempt)

    def derive(
        self,
        name: str,
        job: Callable[..., Selection],
        *args: Any,
        directed: bool | None = None,
        duplicates: str | None = None,
    ) -> GraphProxy:
        """Build a new graph on the ranks, from the ``Selection`` of ``job(LocalGraph, *args)``.

        ``args`` are as for ``run_algorithm``. The new graph has this one's ID type, and by default
        its directedness. It stays valid when this one is closed. If this one can be rebuilt after a
        recovery, so can the new one, by running the job again, so the job must select the same
        graph on any grid.
        """
        directed = self.spec.directed if directed is None else directed
        spec = replace(self.spec, directed=directed, duplicates=duplicates)
        if self.spec.weighted and spec.weight is None:
            spec = replace(spec, weight="weight")
        source = self._source
        arguments = self.spec, source, True, self.info
        derived = _Derived(weakref.ref(self), arguments, name, (job, *args))
        return GraphProxy(self.comms, spec, derived, source is not None)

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

    def check_ids(self, role: str, ids: Any) -> ByVertex:
        """Like ``by_vertex``, for IDs without values."""
        return self.by_vertex(role, pd.Series(0, pd.Index(ids)))

    def spread_ids(self, role: str, vertices: Any) -> ByVertex | dd.Series:
        """Check an ID or a collection of IDs, to be an argument of which each rank gets a part."""
        ids = one_or_more_vertices(vertices, self.info.id_type)
        if isinstance(ids, dd.Series):
            return ids
        self.check_ids(role, ids)
        ids = self.info.id_type.convert(ids).copy()
        return ByVertex(ids.set_axis(pd.Index(ids)))

    def distribute(self, rows: Any, **options: Any) -> Shards:
        """Like ``Comms.distribute``, for rows with IDs that may not survive pickling."""
        table = self.info.id_type.table
        if table and isinstance(rows, pd.DataFrame | pd.Series):
            rows = table.make_portable(rows)
        return self.comms.distribute(rows, **options)

    @contextmanager
    def _arguments(self, args: Sequence[Any]) -> Iterator[list[Any]]:
        """Have the graph built, and give a job's arguments in their form for the present grid."""
        self.ensure_built()
        with ExitStack() as stack:

            def place(argument: Any) -> Any:
                if isinstance(argument, ByVertex):
                    info = self.info
                    return PerRank(split_by_owner(argument.values, info.id_type, info.ownership))
                if isinstance(argument, dd.DataFrame | dd.Series):
                    return stack.enter_context(closing(self.distribute(argument)))
                return argument

            yield list(map(place, args))


def _describe_change(before: GraphInfo, now: GraphInfo) -> str | None:
    if (now.num_vertices, now.num_edges) != (before.num_vertices, before.num_edges):
        return (
            f"the graph had {before.num_vertices:,} vertices and {before.num_edges:,} edges, "
            f"but its source now gives {now.num_vertices:,} and {now.num_edges:,}"
        )
    if now.checksum != before.checksum:
        return "the graph's source now gives other edges, weights or vertices"
    return None


@reusing_memory()
def _run_on_rank(handle: Handle, key: str, job: Callable[..., _T], *args: Any) -> _T:
    if key not in handle.state:
        raise CommsError("the graph is not on the workers: it was closed, or lost in recover()")
    partition = handle.state[key]
    result: Any = job(LocalGraph(handle, partition), *args)
    if partition.id_type.is_encoded and isinstance(result, pd.DataFrame):
        # pandas gives a column another type if this rank's IDs happen to be all strings or dates.
        inferred = [name for name, dtype in result.dtypes.items() if dtype.kind in "OMm"]
        result = result.astype(dict.fromkeys(inferred, object))
    return cast(_T, result)
