"""Graph algorithms on R-MAT beside NetworKit, SciPy and cupyx, and how they scale."""

from __future__ import annotations

import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse
from distributed import Client, wait
from scipy.sparse import csgraph

from benchmarks.harness import Row, local_cluster, medians, seconds
from ccl_session import Comms, graph
from ccl_session.graph import Graph


def cpu() -> Iterator[Row]:
    yield from beside_peers()
    yield from growth()
    yield from traffic()


def gpu() -> Iterator[Row]:
    scale, products = 22, 200
    with local_cluster(1) as cluster, Client(cluster) as client, Comms(client) as comms:
        assert comms.backend in ("nccl", "rccl"), "no GPU backend"
        edges = _persisted(scale)
        ours = Graph.from_edges(comms, edges)
        comms.run(_store_cupyx_matrix, comms.distribute(edges), 2**scale)
        found = graph.pagerank(ours, tol=0, max_iter=10, dtype="float32").compute()
        expected = comms.run(_cupyx_pagerank, 10)[0]
        assert abs(found["pagerank"] - expected[found["vertex"]]).sum() < 1e-4
        times = medians(
            {
                "ours": lambda: _pagerank_step(ours, 1000, dtype="float32"),
                "peer": lambda: comms.run(_time_cupyx_products, products)[0] / products,
            }
        )
        work = f"PageRank step, R-MAT scale {scale}, float32, one GPU"
        note = f"{ours.num_edges:,} edges"
        yield Row(work, times["ours"], "cupyx CSR product", times["peer"], 1, note)


def beside_peers(scale: int = 20) -> Iterator[Row]:
    where = f"R-MAT scale {scale}, 2 CPU workers"
    with (
        local_cluster(2) as cluster,
        Client(cluster) as client,
        Comms(client, backend="tcp") as comms,
    ):
        edges = _persisted(scale)
        sources, targets = edges.compute().to_numpy().T

        def scipy_matrix():
            entries = np.ones(len(sources)), (sources, targets)
            return scipy.sparse.csr_array(entries, shape=(2**scale, 2**scale))

        def beside_scipy(work, ours, peer, note=""):
            times = medians({"ours": lambda: seconds(ours), "peer": lambda: seconds(peer)}, 5)
            return Row(f"{work}, {where}", times["ours"], "SciPy", times["peer"], note=note)

        matrix, ours = scipy_matrix(), Graph.from_edges(comms, edges)
        assert ours.num_edges == matrix.nnz
        note = f"keeps {sum(_traced(comms, edges)[0]) / matrix.nnz:.1f} bytes an edge"
        yield beside_scipy(
            "Graph build", lambda: Graph.from_edges(comms, edges), scipy_matrix, note
        )

        start = int(sources[0])
        found = graph.bfs(ours, start).compute()
        hops = csgraph.dijkstra(matrix, indices=start, unweighted=True)[found["vertex"]]
        assert np.array_equal(found["distance"].to_numpy(float, na_value=np.inf), hops)
        yield beside_scipy(
            "BFS",
            lambda: graph.bfs(ours, start),
            lambda: csgraph.breadth_first_order(matrix, start),
            "after the first, which transposes the graph",
        )

        found = graph.connected_components(ours).compute()
        found["peer"] = csgraph.connected_components(matrix)[1][found["vertex"]]
        assert set(found[["label", "peer"]].nunique()) == {found.groupby(["label", "peer"]).ngroups}
        yield beside_scipy(
            "Weak components",
            lambda: graph.connected_components(ours),
            lambda: csgraph.connected_components(matrix),
        )

        vertices = np.sort(found["vertex"])
        networkit_pagerank = _networkit_pagerank(matrix[vertices][:, vertices])
        found = graph.pagerank(ours, tol=0, max_iter=20).compute().sort_values("vertex")
        assert abs(found["pagerank"] - networkit_pagerank(20).scores()).sum() < 1e-6
        times = medians(
            {
                "ours": lambda: _pagerank_step(ours, 40),
                "peer": lambda: _step(networkit_pagerank, 10),
            }
        )
        yield Row(f"PageRank step, {where}", times["ours"], "NetworKit", times["peer"], 2)


def growth() -> Iterator[Row]:
    """Ten times the edges, and about as many times the vertices."""
    with (
        local_cluster(4) as cluster,
        Client(cluster) as client,
        Comms(client, backend="tcp") as comms,
    ):
        balance = Graph.from_edges(comms, graph.rmat_edges(20)).edges_per_rank
        small, large = _costs(comms, 17, 16), _costs(comms, 21, 10)
    kept, peak = large.pop("bytes") / small.pop("bytes")
    for work, time in large.items():
        note = f"{time / small[work]:.1f}x the time of a tenth of the edges"
        if work == "Graph build":
            note += (
                f", {kept:.1f}x the memory kept, {peak:.1f}x at the peak; at scale 20 the fullest "
                f"rank has {max(balance) / np.mean(balance):.3f}x the mean"
            )
        yield Row(f"{work}, R-MAT scale 21, 21 M edges, 4 CPU workers", time, note=note)


def traffic(scale: int = 18) -> Iterator[Row]:
    with local_cluster(16) as cluster, Client(cluster) as client:
        edges = _persisted(scale)
        for prows, pcols in (16, 1), (4, 4):
            with Comms(client, backend="tcp", prows=prows) as comms:
                ours = Graph.from_edges(comms, edges)
                sent = max(_bytes_sent(ours, 11) - _bytes_sent(ours, 1)) / 10
                step = medians({"ours": lambda ours=ours: _pagerank_step(ours, 20)}, 3)["ours"]
                note = f"a rank sends {sent:,.0f} bytes, {sent / ours.num_vertices:.2f} a vertex"
                yield Row(f"PageRank step, R-MAT scale {scale}, {prows}x{pcols}", step, note=note)


def _persisted(scale: int, edge_factor: int = 16):
    edges = graph.rmat_edges(scale, edge_factor).persist()
    wait(edges)
    return edges


def _step(run: Callable[[int], object], steps: int) -> float:
    """The difference of two runs leaves out what is paid once."""
    return (seconds(lambda: run(steps + 1)) - seconds(lambda: run(1))) / steps


def _pagerank_step(ours: Graph, steps: int, **options) -> float:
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


def _costs(comms: Comms, scale: int, edge_factor: int) -> dict:
    edges = _persisted(scale, edge_factor)
    ours, start = Graph.from_edges(comms, edges), int(edges["src"].head(1).item())
    works = {
        "Graph build": lambda: Graph.from_edges(comms, edges),
        "PageRank, 20 steps": lambda: graph.pagerank(ours, tol=0, max_iter=20),
        "BFS": lambda: graph.bfs(ours, start),
        "Weak components": lambda: graph.connected_components(ours),
    }
    times = medians({name: lambda work=work: seconds(work) for name, work in works.items()}, 3)
    return times | {"bytes": np.max(_traced(comms, edges), axis=1)}


def _bytes_sent(ours: Graph, steps: int):
    before = [rank["bytes_sent"] for rank in ours.comms.stats()]
    graph.pagerank(ours, tol=0, max_iter=steps)
    return np.subtract([rank["bytes_sent"] for rank in ours.comms.stats()], before)


def _store_cupyx_matrix(handle, edges, size):
    import cupy
    import cupyx.scipy.sparse

    ends = tuple(cupy.asarray(edges[end].to_numpy("int32")) for end in ("dst", "src"))
    entries = cupy.ones(len(edges), "float32"), ends
    matrix = cupyx.scipy.sparse.coo_matrix(entries, shape=(size, size)).tocsr()
    matrix.sum_duplicates()
    matrix.data[:] = 1
    handle.state["matrix"] = matrix


def _cupyx_pagerank(handle, steps, alpha=0.85):
    xp, matrix = handle.xp, handle.state["matrix"].astype("float64")
    ones = xp.ones(matrix.shape[0])
    out_degree = matrix.T @ ones
    present = out_degree + matrix @ ones > 0
    scores = uniform = present / present.sum()
    for _ in range(steps):
        restarting = alpha * scores[out_degree == 0].sum() + 1 - alpha
        scores = alpha * (matrix @ (scores / xp.maximum(out_degree, 1))) + restarting * uniform
    return scores.get()


def _time_cupyx_products(handle, count):
    xp, matrix = handle.xp, handle.state["matrix"]
    x = xp.ones(matrix.shape[1], "float32")

    def work():
        for _ in range(count):
            matrix @ x
        xp.cuda.get_current_stream().synchronize()

    return seconds(work)
