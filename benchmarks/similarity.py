"""Whole calls of similarity, clustering and the truss, beside NetworKit."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks import graphs
from benchmarks.graphs import run_once, session
from benchmarks.harness import Row, seconds
from ccl_session import Comms, graph
from ccl_session.graph import Graph

TOPK = 1000


def cpu(scale: int = 17) -> Iterator[Row]:
    with session(2, "tcp") as comms:
        yield from beside_networkit(comms, scale, graphs.ON_CPUS, threads=2, goal=0.5)


def gpu(scale: int = 20) -> Iterator[Row]:
    with session(1) as comms:
        assert comms.backend in ("nccl", "rccl"), "no GPU backend"
        yield from beside_networkit(comms, scale, "one GPU", min(os.cpu_count() or 1, 16), goal=5)


def beside_networkit(
    comms: Comms, scale: int, where: str, threads: int, goal: float
) -> Iterator[Row]:
    import networkit as nk

    nk.setNumberOfThreads(threads)
    size = 2**scale
    for name, edges in {
        f"planted communities of 2^{scale} vertices": graphs.planted_edges(size),
        f"R-MAT scale {scale}": graph.rmat_edges(scale),
    }.items():
        table = graphs.without_loops(edges.compute(scheduler="threads"))
        with Graph.from_edges(comms, table, directed=False) as ours:
            both = Comparison(ours, table, size, f"{name}, {where}", goal)
            yield from both.candidates(4 * size if "planted" in name else size // 4)
            yield both.edges()
            yield both.all_pairs(paths=8 * size if "planted" in name else 2 * size)
            yield both.clustering()
            yield both.truss(3 if "planted" in name else 16)


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """The first call, which may compile, gives the answer and is not timed."""
    return call(), float(np.median([seconds(call) for _ in range(3)]))


class Comparison:
    """One graph in both libraries. NetworKit takes long, so it runs once."""

    def __init__(self, ours: Graph, table: pd.DataFrame, size: int, where: str, goal: float):
        self.ours, self.where, self.goal = ours, where, goal
        self.theirs = graphs.networkit_graph(table, size)
        self.matrix = symmetric_matrix(table, size)
        self.degrees = np.diff(self.matrix.indptr)
        self.random = np.random.default_rng(0)

    def row(self, work: str, ours: float, peer: float, note: str = "") -> Row:
        return Row(f"{work}, {self.where}", ours, "NetworKit", peer, self.goal, note)

    def on_workers(self, pairs: pd.DataFrame) -> dd.DataFrame:
        return graphs.persisted(self.ours.comms.distribute(pairs).to_dask())

    def candidates(self, count: int) -> Iterator[Row]:
        """Pairs at the ends of random walks of two steps, as link prediction would try."""
        from networkit import linkprediction

        first = second = self.random.choice(np.flatnonzero(self.degrees), count)
        for _ in range(2):
            places = self.matrix.indptr[second] + self.random.integers(self.degrees[second])
            second = self.matrix.indices[places]
        pairs = pd.DataFrame({"first": first, "second": second}, dtype="int64")
        pairs = pairs[first != second]
        listed, lazy = list(pairs.itertuples(index=False, name=None)), self.on_workers(pairs)
        for name, call, index in [
            ("Jaccard", graph.jaccard, linkprediction.JaccardIndex),
            ("Adamic-Adar", graph.adamic_adar, linkprediction.AdamicAdarIndex),
        ]:
            peer, peer_time = run_once(lambda index=index: index(self.theirs).runOn(listed))
            found, time = timed(lambda call=call: call(self.ours, lazy))
            scores = found.compute().sort_values(["first", "second"]).iloc[:, 2]
            assert np.allclose(scores, [score for _, score in sorted(peer)])
            yield self.row(f"{name} of {len(pairs):,} pairs", time, peer_time)

    def edges(self) -> Row:
        """For edges, NetworKit has a much faster way than its link predictors."""
        import networkit as nk

        def peer():
            triangles = nk.sparsification.TriangleEdgeScore(self.theirs).run().scores()
            return nk.sparsification.JaccardSimilarityAttributizer(
                self.theirs, triangles
            ).getAttribute()

        self.theirs.indexEdges()
        first, second = scipy.sparse.tril(self.matrix, format="csr").nonzero()  # In that order.
        pairs = pd.DataFrame({"first": first, "second": second}, dtype="int64")
        expected, peer_time = run_once(peer)
        lazy = self.on_workers(pairs)
        found, time = timed(lambda: graph.jaccard(self.ours, lazy))
        assert np.allclose(found["jaccard"].compute().sort_index(), expected)
        return self.row(f"Jaccard of all {len(pairs):,} edges", time, peer_time, "by its triangles")

    def all_pairs(self, paths: int) -> Row:
        """NetworKit is given the pairs, and is timed only for scoring them."""
        from networkit import linkprediction

        vertices = self.random.permutation(np.flatnonzero(self.degrees))
        vertices = vertices[
            : np.cumsum((self.matrix @ self.degrees)[vertices]).searchsorted(paths) + 1
        ]
        rows, second = (self.matrix[vertices] @ self.matrix).nonzero()
        ends = zip(vertices[rows].tolist(), second.tolist(), strict=True)
        listed = [(u, v) for u, v in ends if u != v]
        peer, peer_time = run_once(lambda: linkprediction.JaccardIndex(self.theirs).runOn(listed))
        found, time = timed(
            lambda: graph.all_pairs_jaccard(self.ours, vertices=vertices, topk=TOPK)
        )
        best = sorted((score for _, score in peer), reverse=True)[:TOPK]
        assert np.allclose(found["jaccard"].compute(), best)
        work = f"Best {TOPK:,} by Jaccard around {len(vertices):,} vertices"
        return self.row(work, time, peer_time, f"of {len(listed):,} pairs")

    def clustering(self) -> Row:
        peer, peer_time = run_once(graphs.networkit_calls(self.theirs)["Triangles"])
        found, time = timed(lambda: graph.clustering(self.ours))
        assert np.allclose(graphs.by_vertex(found, "clustering", len(self.degrees)), peer.scores())
        return Row(f"Clustering, {self.where}", time, "NetworKit", peer_time)

    def truss(self, k: int) -> Row:
        """NetworKit has none, but it can check that each edge left is in enough triangles."""
        import networkit as nk

        truss, time = run_once(lambda: graph.k_truss(self.ours, k))
        with truss:
            left = graphs.networkit_graph(truss.edges().compute(), len(self.degrees))
        left.indexEdges()
        assert min(nk.sparsification.TriangleEdgeScore(left).run().scores()) >= k - 2
        return Row(f"{k}-truss, {self.where}", time, note=f"keeps {left.numberOfEdges():,} edges")


def symmetric_matrix(table: pd.DataFrame, size: int) -> scipy.sparse.csr_array:
    matrix = scipy.sparse.csr_array((np.ones(len(table)), (table.src, table.dst)), (size, size))
    return (matrix + matrix.T).sign()
