"""Whole calls of graph algorithms beside NetworKit, SciPy and CuPy, and how they scale."""

from __future__ import annotations

import os
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy.sparse
from distributed import Client, wait
from scipy.sparse import csgraph

from benchmarks.harness import Row, local_cluster, medians, seconds
from ccl_session import Comms, graph
from ccl_session.graph import Graph

ON_CPUS = "2 CPU workers"


def cpu() -> Iterator[Row]:
    with session(2, "tcp") as comms:
        yield from beside_scipy(comms)
        yield from beside_networkit(comms, planted=False)
        yield from beside_networkit(comms, planted=True)
        yield from long_paths(comms, ON_CPUS, goals=(0.1, 0.33))
        yield from small_graph(comms, ON_CPUS)
    yield from growth()
    yield from more_workers()
    yield from traffic()


@contextmanager
def session(workers: int, backend: str = "auto") -> Iterator[Comms]:
    with (
        local_cluster(workers) as cluster,
        Client(cluster) as client,
        Comms(client, backend=backend) as comms,
    ):
        yield comms


def first_call(build: Callable[[], Graph], call: Callable[[Graph], object]) -> Callable[[], float]:
    """Times the call on a new graph, so that it gains nothing from earlier ones."""

    def measure() -> float:
        with build() as ours:
            return seconds(lambda: call(ours))

    return measure


def compare(work, ours, peer_name, peer, goal=None, note="", rounds=3) -> Row:
    times = medians({"ours": ours, "peer": lambda: seconds(peer)}, rounds)
    return Row(work, times["ours"], peer_name, times["peer"], goal, note)


def by_vertex(result, name: str, size: int, missing: float = 0) -> np.ndarray:
    frame, values = result.compute(), np.full(size, missing, float)
    values[frame["vertex"]] = frame[name].to_numpy(float, na_value=missing)
    return values


def beside_scipy(comms: Comms, scale: int = 20) -> Iterator[Row]:
    where, size = f"R-MAT scale {scale}, {ON_CPUS}", 2**scale
    edges = persisted(graph.rmat_edges(scale))
    sources, targets = edges.compute().to_numpy().T

    def build():
        return Graph.from_edges(comms, edges)

    def scipy_matrix():
        entries = np.ones(len(sources)), (sources, targets)
        return scipy.sparse.csr_array(entries, shape=(size, size))

    matrix, ours = scipy_matrix(), build()
    assert ours.num_edges == matrix.nnz
    kept, peak = (sum(sizes) / matrix.nnz for sizes in _traced(comms, edges))
    note = f"keeps {kept:.1f} bytes an edge, and {peak:.0f} at the peak"
    yield compare(f"Build, {where}", lambda: seconds(build), "SciPy", scipy_matrix, 1, note)

    start = int(sources[0])
    hops = csgraph.dijkstra(matrix, indices=start, unweighted=True)
    assert np.array_equal(by_vertex(graph.bfs(ours, start), "distance", size, np.inf), hops)
    yield compare(
        f"BFS, {where}",
        first_call(build, lambda g: graph.bfs(g, start)),
        "SciPy",
        lambda: csgraph.breadth_first_order(matrix, start),
        3,
    )

    found = graph.connected_components(ours).compute()
    found["peer"] = csgraph.connected_components(matrix)[1][found["vertex"]]
    assert set(found[["label", "peer"]].nunique()) == {found.groupby(["label", "peer"]).ngroups}
    yield compare(
        f"Weak components, {where}",
        first_call(build, graph.connected_components),
        "SciPy",
        lambda: csgraph.connected_components(matrix),
    )

    vertices = np.sort(found["vertex"])
    networkit_pagerank = _networkit_pagerank(matrix[vertices][:, vertices])
    found = graph.pagerank(ours, tol=0, max_iter=20).compute().sort_values("vertex")
    assert abs(found["pagerank"] - networkit_pagerank(20).scores()).sum() < 1e-6
    steps = {"ours": lambda: pagerank_step(ours, 40), "peer": lambda: _step(networkit_pagerank, 10)}
    times = medians(steps, 3)
    yield Row(f"PageRank step, {where}", times["ours"], "NetworKit", times["peer"], 2)


def run_once(work: Callable[[], object]) -> tuple[Any, float]:
    done = []
    time = seconds(lambda: done.append(work()))
    return done[0], time


def beside_networkit(comms: Comms, planted: bool, scale: int = 20) -> Iterator[Row]:
    """NetworKit takes long, so it runs once."""
    import networkit as nk

    nk.setNumberOfThreads(2)
    size, name = 2**scale, "planted communities" if planted else f"R-MAT scale {scale}"
    edges = persisted(without_loops(planted_edges(size) if planted else graph.rmat_edges(scale)))
    ours, theirs = (
        Graph.from_edges(comms, edges, directed=False),
        networkit_graph(edges.compute(), size),
    )
    assert ours.num_edges == theirs.numberOfEdges()

    calls = {"Louvain": (graph.louvain, 1)}
    if not planted:
        calls |= {"Cores": (graph.core_number, 0.5), "Triangles": (graph.triangle_count, 1)}
    for work, (call, goal) in calls.items():
        peer, peer_time = run_once(networkit_calls(theirs)[work])
        # These algorithms keep nothing from one call for the next.
        results, times = zip(*(run_once(partial(call, ours)) for _ in range(3)), strict=True)
        note = check_with_networkit(work, theirs, results[0], peer)
        yield Row(
            f"{work}, {name}, {ON_CPUS}", np.median(times), "NetworKit", peer_time, goal, note
        )


def networkit_calls(theirs) -> dict:
    import networkit as nk

    return {
        "Components": lambda: nk.components.ParallelConnectedComponents(theirs).run(),
        "Cores": lambda: nk.centrality.CoreDecomposition(theirs).run(),
        # This is NetworKit's fastest way to each vertex's triangles.
        "Triangles": lambda: nk.centrality.LocalClusteringCoefficient(theirs, turbo=True).run(),
        "Louvain": lambda: nk.community.PLM(theirs).run(),
    }


def check_with_networkit(work: str, theirs, found, peer) -> str:
    """Check our result against NetworKit's, and return the row's note."""
    import networkit as nk

    size = theirs.numberOfNodes()
    if work == "Louvain":
        quality = nk.community.Modularity().getQuality(peer.getPartition(), theirs)
        return f"modularity {found[1]:.4f}, and NetworKit's {quality:.4f}"
    if work == "Components":
        labels = found.compute()["label"]
        assert labels.nunique() + size - len(labels) == peer.numberOfComponents()
    elif work == "Cores":
        assert np.array_equal(by_vertex(found, "core_number", size), peer.scores())
    elif work == "Triangles":
        degrees = np.array(nk.centrality.DegreeCentrality(theirs).run().scores())
        expected = np.rint(np.array(peer.scores()) * degrees * (degrees - 1) / 2)
        assert np.array_equal(by_vertex(found, "triangle_count", size), expected)
    else:
        expected = np.array(peer.getDistances())
        expected[expected > 1e300] = np.inf
        assert np.array_equal(by_vertex(found, "distance", size, np.inf), expected)
    return ""


def long_paths(comms: Comms, where: str, goals: tuple[float, float]) -> Iterator[Row]:
    for name, shape in {"1000 x 1000 mesh": (1000, 1000), "chain of 20,000": (20_000, 1)}.items():
        table, size = mesh_edges(*shape), shape[0] * shape[1]
        edges = persisted(dd.from_pandas(table, npartitions=4))
        matrix = scipy.sparse.csr_array((table.weight, (table.src, table.dst)), (size, size))
        matrix += matrix.T

        def build(edges=edges):
            return Graph.from_edges(comms, edges, weight="weight", directed=False)

        searches = {
            "BFS": (graph.bfs, lambda m=matrix: csgraph.breadth_first_order(m, 0)),
            "Shortest paths": (
                graph.sssp,
                lambda m=matrix: csgraph.dijkstra(m, indices=0, return_predecessors=True),
            ),
        }
        for (work, (search, peer)), goal in zip(searches.items(), goals, strict=True):
            expected = csgraph.dijkstra(matrix, indices=0, unweighted=work == "BFS")
            assert np.allclose(by_vertex(search(build(), 0), "distance", size), expected)
            ours = first_call(build, lambda g, search=search: search(g, 0))
            goal = goal if "mesh" in name else None
            yield compare(f"{work}, {name}, {where}", ours, "SciPy", peer, goal)


def small_graph(comms: Comms, where: str) -> Iterator[Row]:
    edges = graph.rmat_edges(10).compute()
    ours, start = Graph.from_edges(comms, edges), int(edges["src"].iloc[0])
    works = {"build": lambda: Graph.from_edges(comms, edges)}
    for search in graph.bfs, graph.sssp:
        works[search.__name__] = lambda search=search: search(ours, start)
    for name in "pagerank", "connected_components", "core_number", "triangle_count", "louvain":
        works[name] = lambda name=name: getattr(graph, name)(ours)
    times = medians({name: lambda work=work: seconds(work) for name, work in works.items()})
    note = ", ".join(f"{name} {time * 1e3:.0f} ms" for name, time in times.items())
    yield Row(f"The slowest call, R-MAT scale 10, {where}", max(times.values()), note=note)


def more_workers(scale: int = 20) -> Iterator[Row]:
    """One worker, and up to one for each core."""
    counts = [count for count in (1, 2, 4, 8, 16) if count <= (os.cpu_count() or 1)]
    times = []
    with local_cluster(counts[-1]) as cluster, Client(cluster) as client:
        edges = persisted(graph.rmat_edges(scale))
        for count in counts:
            with Comms(client, backend="tcp", n_workers=count) as comms:
                times.append(_times(comms, edges, rounds=1))
    for work in times[0]:
        note = ", ".join(f"{t[work]:.2f} s on {n}" for n, t in zip(counts, times, strict=True))
        yield Row(
            f"{work}, R-MAT scale {scale}, {counts[-1]} CPU workers", times[-1][work], note=note
        )


def growth() -> Iterator[Row]:
    """Ten times the edges, and about as many times the vertices."""
    with session(4, "tcp") as comms:
        balance = Graph.from_edges(comms, graph.rmat_edges(20)).edges_per_rank
        small, large = _costs(comms, 17, 16), _costs(comms, 21, 10)
    kept, peak = large.pop("bytes") / small.pop("bytes")
    for work, time in large.items():
        note = f"{time / small[work]:.1f}x the time of a tenth of the edges"
        if work == "Build":
            note += (
                f", {kept:.1f}x the memory kept, {peak:.1f}x at the peak; at scale 20 the fullest "
                f"rank has {max(balance) / np.mean(balance):.3f}x the mean"
            )
        yield Row(f"{work}, R-MAT scale 21, 21 M edges, 4 CPU workers", time, note=note)


def traffic(scale: int = 18) -> Iterator[Row]:
    with local_cluster(16) as cluster, Client(cluster) as client:
        edges = persisted(graph.rmat_edges(scale))
        for prows, pcols in (16, 1), (4, 4):
            with Comms(client, backend="tcp", prows=prows) as comms:
                ours = Graph.from_edges(comms, edges)
                sent = max(_bytes_sent(ours, 11) - _bytes_sent(ours, 1)) / 10
                step = medians({"ours": lambda ours=ours: pagerank_step(ours, 20)}, 3)["ours"]
                note = f"a rank sends {sent:,.0f} bytes, {sent / ours.num_vertices:.2f} a vertex"
                yield Row(f"PageRank step, R-MAT scale {scale}, {prows}x{pcols}", step, note=note)


def persisted(edges):
    edges = edges.persist()
    wait(edges)
    return edges


def without_loops(edges):
    """NetworKit's cores and triangles refuse them."""
    return edges[edges["src"] != edges["dst"]]


def planted_edges(size: int, community: int = 256, degree: int = 8):
    """Four fifths of the edges are inside communities. The IDs say nothing of them."""
    random = np.random.default_rng(0)
    sources = np.arange(size).repeat(degree)
    near = sources - sources % community + random.integers(0, community, len(sources))
    targets = np.where(random.random(len(near)) < 0.8, near, random.integers(0, size, len(near)))
    ids = random.permutation(size)
    return dd.from_pandas(pd.DataFrame({"src": ids[sources], "dst": ids[targets]}), npartitions=8)


def mesh_edges(height: int, width: int) -> pd.DataFrame:
    ids = np.arange(height * width).reshape(height, width)
    sources = np.concatenate([ids[:-1].ravel(), ids[:, :-1].ravel()])
    targets = np.concatenate([ids[1:].ravel(), ids[:, 1:].ravel()])
    weights = np.random.default_rng(0).uniform(0.01, 1, len(sources))
    return pd.DataFrame({"src": sources, "dst": targets, "weight": weights})


def networkit_graph(table: pd.DataFrame, size: int, weigh=None):
    """An undirected graph without repeated edges. ``weigh`` gives weights from the two ends."""
    import networkit

    sources, targets = table["src"].to_numpy(), table["dst"].to_numpy()
    keys = np.sort(np.minimum(sources, targets) << 32 | np.maximum(sources, targets))
    keys = keys[np.diff(keys, prepend=-1) != 0].view("uint64")
    ends = keys >> 32, keys & 0xFFFFFFFF
    entries = ends if weigh is None else (weigh(*ends), ends)
    return networkit.GraphFromCoo(entries, n=size, weighted=weigh is not None, directed=False)


def _step(run: Callable[[int], object], steps: int) -> float:
    """The difference of two runs leaves out what is paid once."""
    return (seconds(lambda: run(steps + 1)) - seconds(lambda: run(1))) / steps


def pagerank_step(ours: Graph, steps: int, **options) -> float:
    return _step(lambda n: graph.pagerank(ours, tol=0, max_iter=n, **options), steps)


def _networkit_pagerank(matrix):
    import networkit

    networkit.setNumberOfThreads(2)
    ends = tuple(end.astype("uint64") for end in matrix.nonzero())
    theirs = networkit.GraphFromCoo(ends, n=matrix.shape[0], directed=True)
    sinks = networkit.centrality.SinkHandling.DistributeSinks

    def run(steps):
        algorithm = networkit.centrality.PageRank(theirs, tol=0, distributeSinks=sinks)
        algorithm.maxIterations = steps
        algorithm.run()
        assert algorithm.numberOfIterations() == steps
        return algorithm

    return run


def _traced(comms: Comms, edges) -> tuple[tuple[int, ...], ...]:
    """The bytes that a build keeps on each rank, and the most that it takes meanwhile."""
    comms.run(lambda handle: tracemalloc.start())
    with Graph.from_edges(comms, edges):
        sizes = comms.run(lambda handle: tracemalloc.get_traced_memory())
    comms.run(lambda handle: tracemalloc.stop())
    return tuple(zip(*sizes, strict=True))


def _times(comms: Comms, edges, rounds: int) -> dict:
    ours, start = Graph.from_edges(comms, edges), int(edges["src"].head(1).item())
    works = {
        "Build": lambda: Graph.from_edges(comms, edges),
        "PageRank, 20 steps": lambda: graph.pagerank(ours, tol=0, max_iter=20),
        "BFS": lambda: graph.bfs(ours, start),
        "Weak components": lambda: graph.connected_components(ours),
        "Cores": lambda: graph.core_number(ours),
        "Triangles": lambda: graph.triangle_count(ours),
        "Louvain": lambda: graph.louvain(ours),
    }
    return {name: np.median([seconds(work) for _ in range(rounds)]) for name, work in works.items()}


def _costs(comms: Comms, scale: int, edge_factor: int) -> dict:
    edges = persisted(graph.rmat_edges(scale, edge_factor))
    return _times(comms, edges, rounds=3) | {"bytes": np.max(_traced(comms, edges), axis=1)}


def _bytes_sent(ours: Graph, steps: int):
    before = [rank["bytes_sent"] for rank in ours.comms.stats()]
    graph.pagerank(ours, tol=0, max_iter=steps)
    return np.subtract([rank["bytes_sent"] for rank in ours.comms.stats()], before)
