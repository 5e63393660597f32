"""Leiden, ECG and label propagation beside NetworKit, and the speed of sampling."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import gpu_graphs, graphs
from benchmarks.graphs import persisted, run_once, session
from benchmarks.harness import Row, seconds
from ccl_session import Comms, graph
from ccl_session.graph import Graph

LEIDEN_ITERATIONS = 2
STEPS = 10


def cpu(scale: int = 18) -> Iterator[Row]:
    import networkit as nk

    nk.setNumberOfThreads(2)
    with session(2, "tcp") as comms:
        yield from rows(comms, graph.rmat_edges(scale), scale, graphs.ON_CPUS, goal=0.5)


def gpu() -> Iterator[Row]:
    """NetworKit has all cores."""
    with session(1) as comms:
        assert comms.backend in ("nccl", "rccl"), "no GPU backend"
        yield from rows(comms, gpu_graphs.rmat(), gpu_graphs.SCALE, "one GPU", goal=5)


def rows(comms: Comms, rmat, scale: int, where: str, goal: float) -> Iterator[Row]:
    size = 2**scale
    planted = f"planted communities, {size:,} vertices"
    for name, edges in (f"R-MAT scale {scale}", rmat), (planted, graphs.planted_edges(size)):
        edges = persisted(graphs.without_loops(edges))
        theirs = graphs.networkit_graph(edges.compute(), size)
        with Graph.from_edges(comms, edges, directed=False) as ours:
            assert ours.num_edges == theirs.numberOfEdges()
            yield leiden(ours, theirs, f"{name}, {where}", goal)
            yield label_propagation(ours, theirs, f"{name}, {where}", goal)
            if name == planted:
                (_, modularity), time = run_once(partial(graph.ecg, ours))
                yield Row(f"ECG, {name}, {where}", time, note=f"modularity {modularity:.4f}")
            else:
                yield from sampling(ours, f"{name}, {where}")


def quality(theirs, peer) -> float:
    import networkit as nk

    return nk.community.Modularity().getQuality(peer.getPartition(), theirs)


def leiden(ours: Graph, theirs, where: str, goal: float) -> Row:
    """NetworKit takes long, so it runs once. The median leaves out our first call's compiling."""
    import networkit as nk

    peer, peer_time = run_once(
        lambda: nk.community.ParallelLeiden(theirs, iterations=LEIDEN_ITERATIONS).run()
    )
    call = partial(graph.leiden, ours, n_iterations=LEIDEN_ITERATIONS)
    results, times = zip(*(run_once(call) for _ in range(3)), strict=True)
    note = f"modularity {results[0][1]:.4f}, and NetworKit's {quality(theirs, peer):.4f}"
    return Row(f"Leiden, {where}", np.median(times), "NetworKit", peer_time, goal, note)


def label_propagation(ours: Graph, theirs, where: str, goal: float) -> Row:
    """NetworKit's PLP is asynchronous, so it finds other labels, and may settle in fewer steps."""
    import networkit as nk

    peer, peer_time = run_once(lambda: nk.community.PLP(theirs, maxIterations=STEPS).run())
    call = partial(graph.label_propagation, ours, max_iter=STEPS)
    results, times = zip(*(run_once(call) for _ in range(3)), strict=True)
    note = (
        f"modularity {graph.modularity(ours, results[0]):.4f}, and PLP's "
        f"{quality(theirs, peer):.4f} after {peer.numberOfIterations()} steps"
    )
    work = f"Label propagation, {STEPS} steps, {where}"
    return Row(work, np.median(times), "NetworKit's PLP", peer_time, goal, note)


def sampling(ours: Graph, where: str, count: int = 50_000, depth: int = 20) -> Iterator[Row]:
    starts = graph.degrees(ours)["vertex"].compute().sample(count, replace=True, random_state=0)
    first = seconds(lambda: graph.uniform_random_walks(ours, starts[:1], 1))
    yield Row(f"First sample, which makes the lists, {where}", first)
    calls = {
        f"{count:,} uniform walks of {depth} steps": partial(
            graph.uniform_random_walks, ours, starts, depth
        ),
        f"{count:,} node2vec walks of {depth} steps, p=0.5, q=2": partial(
            graph.node2vec_random_walks, ours, starts, depth, p=0.5, q=2
        ),
        "Neighbours of 1,024 vertices, fan-out [25, 10], no replacement": partial(
            graph.uniform_neighbor_sample, ours, starts[:1024], [25, 10], with_replacement=False
        ),
    }
    for work, call in calls.items():
        results, times = zip(*(run_once(call) for _ in range(3)), strict=True)
        yield Row(f"{work}, {where}", np.median(times), note=f"{len(results[0]):,} rows")
