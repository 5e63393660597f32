"""The same answers from CuPy, on real NCCL or RCCL ranks."""

from contextlib import contextmanager

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ccl_session import graph
from ccl_session._common.cuda import kernels_available
from ccl_session.graph import Graph, _kernels
from ccl_session.graph._algorithms.louvain import multilevel
from ccl_session.graph._partition import edge_list
from tests.graph import oracle, samples

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=[samples.web, samples.social])
def both(request, session):
    reference = request.param()
    with Graph.from_networkx(session(2, 2, "gpu"), reference) as ours:
        yield ours, reference


@pytest.mark.parametrize("check", oracle.ALL)
def test_on_four_ranks(both, check):
    check(*both)


@pytest.mark.parametrize("check", [oracle.check_hits, oracle.check_eigenvector])
def test_the_smallest_weights(session, check):
    check(*samples.faint(session(2, 2, "gpu")))


def set_limits(handle, host_rows, replicated_edges):
    before = edge_list.MAX_HOST_ROWS, multilevel._MAX_REPLICATED_EDGES
    edge_list.MAX_HOST_ROWS, multilevel._MAX_REPLICATED_EDGES = host_rows, replicated_edges
    return before


@contextmanager
def nothing_on_the_host(comms):
    """Small graphs are built and searched on the GPU, as large ones are."""
    before = comms.run(set_limits, -1, 2**9)[0]
    try:
        yield comms
    finally:
        comms.run(set_limits, *before)


@pytest.mark.parametrize("make", [samples.social, samples.roads, lambda: samples.towns(True)])
def test_as_a_large_graph(session, make):
    reference = make()
    with nothing_on_the_host(session(2, 2, "gpu")) as comms:
        ours = Graph.from_networkx(comms, reference)
        for check in oracle.check_degrees, oracle.check_sssp, oracle.check_louvain:
            check(ours, reference)


def test_many_partitions_are_joined_on_the_gpu(session):
    edges = [(number, (7 * number) % 40, float(number)) for number in range(40)]
    table = samples.frame(edges).astype({"src": "int32", "weight": "float32"})
    with nothing_on_the_host(session(2, 2, "gpu")) as comms:
        ours = Graph.from_edges(comms, samples.lazy(table, 12), weight="weight")
        assert sorted(ours.edges().compute().itertuples(index=False, name=None)) == edges
        spoilt = table.assign(weight=table["weight"].replace(39, float("nan")))
        with pytest.raises(ValueError, match=r"edge \(39, 33\) has weight NaN"):
            Graph.from_edges(comms, samples.lazy(spoilt, 12), weight="weight")


@pytest.mark.parametrize("reference", [nx.empty_graph(2), nx.DiGraph([(-1, 5, {"weight": 2})])])
def test_ranks_without_edges_or_vertices(session, reference):
    ours = Graph.from_networkx(session(2, 2, "gpu"), reference)
    for check in [*oracle.EXACT, oracle.check_louvain]:
        check(ours, reference)


def weights_of(handle, other_keys):
    (part,) = samples.stored_parts(handle, other_keys)
    return part.incoming.weights.tolist()


@pytest.mark.parametrize("combine", [sum, min, max])
def test_repeats_are_combined_at_full_precision(session, combine):
    comms, tiny = session(1, 1, "gpu"), 2**-40
    other_keys = comms.run(samples.state_keys)[0]
    repeats = [[1 + tiny, 1 + 2 * tiny], [-1 - tiny, -1 - 2 * tiny], [1 + tiny, -2 - tiny, 0.5]]
    repeats += [weights[::-1] for weights in repeats]
    edges = [(0, target, weight) for target, weights in enumerate(repeats) for weight in weights]
    with nothing_on_the_host(comms), samples.build(comms, edges, duplicates=combine.__name__):
        assert sorted(comms.run(weights_of, other_keys)[0]) == sorted(map(combine, repeats))


def test_repeats_that_differ_are_named(session):
    with nothing_on_the_host(session(2, 2, "gpu")) as comms:
        with pytest.raises(ValueError, match=r"edge \(1, 2\)"):
            samples.build(comms, [(1, 2, 1.0), (1, 2, 4.0)])


def test_edges_are_on_the_gpu(session):
    comms = session(2, 2, "gpu")
    other_keys = comms.run(samples.state_keys)[0]

    def libraries(handle):
        (part,) = samples.stored_parts(handle, other_keys)
        return type(part.incoming.indices).__module__

    with samples.build(comms, [(1, 2)]):
        assert comms.run(libraries) == ["cupy"] * 4


def set_kernels(handle, allowed):
    """Without its kernels, an NVIDIA GPU takes the path of an AMD one."""
    _kernels.kernels_available = kernels_available if allowed else lambda xp: False


@pytest.mark.parametrize("weight", [None, "weight"])
def test_kernels_and_the_plain_path_match_numpy_on_rows_of_all_lengths(session, weight):
    edges = graph.rmat_edges(16).compute(scheduler="sync")
    edges["weight"] = (edges["src"] + edges["dst"]) % 5 / 2
    on_cpu, on_gpu = (
        Graph.from_edges(session(1, 1, backend), edges, weight=weight) for backend in ("tcp", "gpu")
    )

    def scores(ours, dtype):
        result = graph.pagerank(ours, tol=0, max_iter=6, dtype=dtype).compute()
        return pd.Series(result["pagerank"].to_numpy(), result["vertex"]).sort_index()

    expected = scores(on_cpu, "float64")
    for allowed in True, False:
        on_gpu.comms.run(set_kernels, allowed)
        try:
            np.testing.assert_allclose(scores(on_gpu, "float64"), expected, rtol=1e-11)
            np.testing.assert_allclose(scores(on_gpu, "float32"), expected, rtol=1e-4)
        finally:
            on_gpu.comms.run(set_kernels, True)
