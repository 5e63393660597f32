"""Whole calls of graph algorithms on one GPU, beside CuPy, SciPy and NetworKit on all cores."""

from __future__ import annotations

from collections.abc import Iterator

import dask.dataframe as dd
import numpy as np

from benchmarks import graphs
from benchmarks.graphs import persisted, session
from benchmarks.harness import Row, empty_kernel_caches, medians, seconds
from ccl_session import Comms, graph
from ccl_session.graph import Graph

SCALE = 22
WHERE = f"R-MAT scale {SCALE}, one GPU"


def gpu() -> Iterator[Row]:
    yield from cold_calls()
    with session(1) as comms:
        assert comms.backend in ("nccl", "rccl"), "no GPU backend"
        edges = rmat()
        yield from beside_cupy(comms, edges)
        yield from graphs.long_paths(comms, "one GPU", goals=(0.1, 0.5))
        yield from graphs.small_graph(comms, "one GPU")
        yield from beside_networkit(comms, edges)


def rmat():
    """One worker thread would take many times as long to make the edges as the client's do."""
    table = graph.rmat_edges(SCALE).compute(scheduler="threads")
    return persisted(dd.from_pandas(table, npartitions=64, sort=False))


def cold_calls() -> Iterator[Row]:
    """The first calls of a worker that has nothing in its caches of compiled kernels."""
    with empty_kernel_caches(), session(1) as comms:
        edges, built = graph.rmat_edges(14).compute(), []
        works = {
            "build": lambda: built.append(Graph.from_edges(comms, edges)),
            "BFS": lambda: graph.bfs(built[0], int(edges["src"].iloc[0])),
            "PageRank": lambda: graph.pagerank(built[0]),
        }
        for name, work in works.items():
            yield Row(f"First {name}, R-MAT scale 14, one GPU", seconds(work), note="cold")


def beside_cupy(comms: Comms, edges, products: int = 200) -> Iterator[Row]:
    rows, ours = comms.distribute(edges), Graph.from_edges(comms, edges)
    assert comms.run(_cupy_build, rows)[0][1] == ours.num_edges
    times = medians(
        {
            "ours": lambda: seconds(lambda: Graph.from_edges(comms, edges)),
            "peer": lambda: comms.run(_cupy_build, rows)[0][0],
        },
        3,
    )
    note = f"{seconds(lambda: comms.distribute(edges, join=False)):.2f} s of it is `distribute`"
    yield Row(f"Build, {WHERE}", times["ours"], "plain CuPy", times["peer"], 0.5, note)

    comms.run(_store_cupyx_matrix, rows, 2**SCALE)
    found = graph.pagerank(ours, tol=0, max_iter=10, dtype="float32").compute()
    expected = comms.run(_cupyx_pagerank, 10)[0]
    assert abs(found["pagerank"] - expected[found["vertex"]]).sum() < 1e-4
    times = medians(
        {
            "ours": lambda: graphs.pagerank_step(ours, 1000, dtype="float32"),
            "peer": lambda: comms.run(_time_cupyx_products, products)[0] / products,
        },
        3,
    )
    comms.release("matrix")
    work, note = f"PageRank step, float32, {WHERE}", f"{ours.num_edges:,} edges"
    yield Row(work, times["ours"], "cupyx CSR product", times["peer"], 2, note)


def weigh(sources, targets):
    return ((sources ^ targets) % 255 + 1) / 256


def undirected_calls(comms: Comms, edges) -> dict:
    """Our calls, by name."""
    edges, start = graphs.without_loops(edges), int(edges["src"].head(1).item())
    plain = Graph.from_edges(comms, edges, directed=False)
    edges = edges.assign(weight=weigh(edges["src"], edges["dst"]))
    weighted = Graph.from_edges(comms, edges, weight="weight", directed=False)
    return {
        "BFS": lambda: graph.bfs(plain, start),
        "Shortest paths": lambda: graph.sssp(weighted, start),
        "Components": lambda: graph.connected_components(plain),
        "Cores": lambda: graph.core_number(plain),
        "Triangles": lambda: graph.triangle_count(plain),
        "Louvain": lambda: graph.louvain(plain),
    }


def beside_networkit(comms: Comms, edges) -> Iterator[Row]:
    """NetworKit takes long, so it runs once. Our first call, which compiles, is left out."""
    import networkit as nk

    table = edges.compute()
    start, table = int(table["src"].iloc[0]), graphs.without_loops(table)
    theirs, weighted = (graphs.networkit_graph(table, 2**SCALE, w) for w in (None, weigh))
    peers = graphs.networkit_calls(theirs) | {
        "BFS": lambda: nk.distance.BFS(theirs, start, storePaths=False).run(),
        "Shortest paths": lambda: nk.distance.Dijkstra(weighted, start, storePaths=False).run(),
    }
    for work, call in undirected_calls(comms, edges).items():
        peer, peer_time = graphs.run_once(peers[work])
        note = graphs.check_with_networkit(work, theirs, call(), peer)
        ours = float(np.median([seconds(call) for _ in range(3)]))
        yield Row(f"{work}, {WHERE}", ours, "NetworKit", peer_time, 10, note)


def _cupy_build(handle, edges):
    """Copy in, renumber, drop repeats, and make a CSR matrix. Return the time and the edges."""
    xp, made = handle.xp, []

    def work():
        ends = xp.concatenate([xp.asarray(edges[end].to_numpy()) for end in ("dst", "src")])
        ids, codes = xp.unique(ends, return_inverse=True)
        keys = xp.unique(codes[: len(edges)] * len(ids) + codes[len(edges) :])
        indptr = xp.searchsorted(keys, xp.arange(len(ids) + 1) * len(ids))
        made.extend([indptr, (keys % len(ids)).astype("int32")])
        xp.cuda.get_current_stream().synchronize()

    return seconds(work), len(made[1])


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
