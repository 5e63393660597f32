"""Whole calls of betweenness, closeness and harmonic centrality beside NetworKit."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import dask.dataframe as dd
import numpy as np
import pandas as pd

from benchmarks import graphs
from benchmarks.gpu_graphs import weigh
from benchmarks.graphs import ON_CPUS, by_vertex, run_once, session
from benchmarks.harness import Row, seconds
from ccl_session import Comms, graph
from ccl_session.graph import Graph


def cpu() -> Iterator[Row]:
    with session(2, "tcp") as comms:
        compare = Comparison(comms, ON_CPUS, threads=2)
        yield compare.sampled("R-MAT scale 16", rmat(16), 128, goal=0.5)
        yield compare.sampled("300 x 300 mesh", graphs.mesh_edges(300, 300), 256, goal=0.5)
        yield from compare.exact("R-MAT scale 12", rmat(12), goal=0.5)


def gpu() -> Iterator[Row]:
    with session(1) as comms:
        assert comms.backend in ("nccl", "rccl"), "no GPU backend"
        compare = Comparison(comms, "one GPU", threads=min(os.cpu_count() or 1, 16))
        yield compare.sampled("R-MAT scale 20", rmat(20), 256, goal=5)
        yield compare.sampled("500 x 500 mesh", graphs.mesh_edges(500, 500), 1024, goal=5)
        yield from compare.exact("R-MAT scale 14", rmat(14), goal=5)


def rmat(scale: int) -> pd.DataFrame:
    """Edges whose IDs have no gaps, so that NetworKit's graph has the same vertices as ours."""
    table = graphs.without_loops(graph.rmat_edges(scale)).compute(scheduler="threads")
    codes, _ = pd.factorize(table.to_numpy().ravel(), sort=True)
    return pd.DataFrame(codes.reshape(-1, 2), columns=table.columns)


class Comparison:
    """NetworKit takes long, so it runs once. Our first call, which may compile, is left out."""

    def __init__(self, comms: Comms, where: str, threads: int) -> None:
        import networkit

        networkit.setNumberOfThreads(threads)
        self.comms, self.where, self.centrality = comms, where, networkit.centrality

    def sampled(self, name: str, table: pd.DataFrame, k: int, goal: float) -> Row:
        """The two draw other sources, so they are compared by the mean length of a path."""
        ours, theirs = self._graphs(table)
        estimate = self.centrality.EstimateBetweenness(theirs, k, normalized=False, parallel=True)
        peer, peer_time = run_once(estimate.run)
        found, time = _timed(lambda: graph.betweenness_centrality(ours, k, normalized=False))
        # NetworKit counts each pair in both directions.
        ratio = 2 * found["betweenness_centrality"].sum().compute() / sum(peer.scores())
        assert abs(ratio - 1) < 0.15, ratio
        work = f"Betweenness from {k} sources, {name}, {self.where}"
        note = f"the scores sum to {ratio:.2f} times NetworKit's"
        return Row(work, time, "NetworKit", peer_time, goal, note)

    def exact(self, name: str, table: pd.DataFrame, goal: float) -> Iterator[Row]:
        (ours, theirs), (ours_weighted, weighted) = self._graphs(table), self._graphs(table, weigh)
        peers = self.centrality
        works = {
            "Betweenness": (
                lambda: graph.betweenness_centrality(ours),
                peers.Betweenness(theirs, normalized=True),
            ),
            "Betweenness by weight": (
                lambda: graph.betweenness_centrality(ours_weighted, weighted=True),
                peers.Betweenness(weighted, normalized=True),
            ),
            "Closeness": (
                lambda: graph.closeness_centrality(ours),
                peers.Closeness(theirs, True, peers.ClosenessVariant.GENERALIZED),
            ),
            "Harmonic centrality": (
                lambda: graph.harmonic_centrality(ours),
                peers.HarmonicCloseness(theirs, normalized=False),
            ),
        }
        for work, (call, peer) in works.items():
            _, peer_time = run_once(peer.run)
            found, time = _timed(call)
            scores = by_vertex(found, found.columns[-1], ours.num_vertices)
            np.testing.assert_allclose(scores, peer.scores(), rtol=1e-9)
            aim = goal if work.startswith("Betweenness") else None
            yield Row(f"{work}, {name}, {self.where}", time, "NetworKit", peer_time, aim)

    def _graphs(self, table: pd.DataFrame, weigh: Callable | None = None):
        edges = table[["src", "dst"]]
        if weigh is not None:
            edges = edges.assign(weight=weigh(edges["src"], edges["dst"]))
        weight = None if weigh is None else "weight"
        ours = Graph.from_edges(self.comms, edges, weight=weight, directed=False)
        return ours, graphs.networkit_graph(table, ours.num_vertices, weigh)


def _timed(call: Callable[[], dd.DataFrame]) -> tuple[dd.DataFrame, float]:
    """These algorithms keep nothing from one call on an undirected graph for the next."""
    return call(), seconds(call)
