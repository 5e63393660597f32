"""The life of a graph on the ranks, as the client leads it: built, used, rebuilt and freed."""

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
from ccl_session.graph._partition.build import Spec, Summary, build
from ccl_session.graph._partition.ids import hash_ids, owners
from ccl_session.graph._partition.local import LocalGraph, absent_vertex


class Resident:
    def __init__(self, comms: Comms, spec: Spec, edges: Any, vertices: Any) -> None:
        self.comms = comms
        self.spec = spec
        self.closed = False
        self._key = f"graph-{uuid.uuid4().hex}"
        self._rebuilding = threading.Lock()
        # An edge list in the client's memory is not kept, so such a graph can't be rebuilt.
        self._recipe = (edges, vertices) if isinstance(edges, dd.DataFrame) else None
        self._release: Callable[[], object] = weakref.finalize(self, comms.release, self._key)
        try:
            self._build(edges, vertices)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a Dask task gets, neither frees nor rebuilds the original's data."""
        return vars(self) | {"_rebuilding": None, "_release": None, "_recipe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rebuilding=threading.Lock(), _release=lambda: None)

    def _build(self, edges: Any, vertices: Any) -> None:
        comms = self.comms
        generation, can_be_rebuilt = comms.generation, self._recipe is not None
        with ExitStack() as placed:
            edges = placed.enter_context(closing(comms.distribute(edges)))
            if not isinstance(vertices, range):
                vertices = placed.enter_context(closing(comms.distribute(vertices)))
            job = comms.options(name="build-graph")
            summary = job.run(build, self._key, self.spec, edges, vertices, can_be_rebuilt)[0]
        if change := _change(getattr(self, "summary", summary), summary):
            comms.release(self._key)
            raise CommsError(f"{change}; build it again")
        self.summary: Summary = summary
        self._generation, self.shape = generation, comms.shape

    @property
    def absence(self) -> str | None:
        """Why the ranks don't hold the graph, as far as the client knows."""
        if self.closed:
            return "closed"
        if self.comms.status == "closed":
            return "its session is closed"
        if self._generation == self.comms.generation:
            return None
        return "lost" if self._recipe is None else "to be rebuilt on its next use"

    def ensure_built(self) -> None:
        with self._rebuilding:
            if self.closed:
                raise ValueError("the graph is closed")
            if self._generation == self.comms.generation:
                return
            if self._recipe is None:
                raise CommsError(
                    "the graph was lost in destroy() or recover(); build it again. Only a graph "
                    "made from a Dask DataFrame or a file is rebuilt by itself, and not through "
                    "a pickled copy."
                )
            self._build(*self._recipe)

    def close(self) -> None:
        self.closed, self._recipe = True, None
        self._release()

    def compute(self, name: str, job: Callable[..., pd.DataFrame], *args: Any) -> dd.DataFrame:
        """Runs ``job(LocalGraph, *args)`` on every rank; the frames it returns are the result."""
        futures = self.comms.options(name=name).submit(_enter, self._key, job, *args)
        result: dd.DataFrame = self.comms.collect(futures).to_dask()
        return result

    def refuse_negative_weights(self, name: str) -> None:
        if self.summary.negative_edge:
            raise ValueError(f"{name} takes no negative weight, but {self.summary.negative_edge}")

    def to_owners(self, role: str, values: pd.Series) -> PerRank:
        """Splits values, indexed by vertex ID, so that each rank gets those of its vertices."""
        id_type = self.summary.id_type
        if misfits := id_type.misfits(values.index):
            raise ValueError(f"{absent_vertex(role, misfits[0])}, whose IDs are {id_type.dtype}")
        ids = id_type.convert(pd.Series(values.index))
        ranks = owners(hash_ids(ids), self.comms.size)
        order = np.argsort(ranks, kind="stable")
        cuts = np.searchsorted(ranks[order], range(1, self.comms.size))
        values = values.set_axis(pd.Index(ids))
        return PerRank([values.take(rows) for rows in np.split(order, cuts)])

    def source(self, vertex: object) -> PerRank:
        """One vertex, as ``to_owners`` gives it."""
        return self.to_owners("source", pd.Series([0], pd.Series([vertex], dtype=object)))


def _change(before: Summary, now: Summary) -> str | None:
    if (now.num_vertices, now.num_edges) != (before.num_vertices, before.num_edges):
        return (
            f"the graph had {before.num_vertices:,} vertices and {before.num_edges:,} edges, "
            f"but its source now gives {now.num_vertices:,} and {now.num_edges:,}"
        )
    if now.fingerprint != before.fingerprint:
        return "the graph's source now gives other edges, weights or vertices"
    return None


def _enter(handle: Handle, key: str, job: Callable[..., pd.DataFrame], *args: Any) -> pd.DataFrame:
    if key not in handle.state:
        raise CommsError("the graph is not on the workers: it was closed, or lost in recover()")
    return job(LocalGraph(handle, handle.state[key]), *args)
