"""What keeps large graphs affordable: balance, memory, traffic and rounds."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from ccl_session import graph
from ccl_session.graph import Graph
from tests.graph.samples import state_keys, stored_parts


def calls_and_bytes(comms, work):
    """What ``work`` adds on rank 0, by communicator."""

    def so_far():
        return {
            name: np.sum([[0, 0], *([op["calls"], op["bytes"]] for op in ops.values())], axis=0)
            for name, ops in comms.stats()[0]["calls"].items()
        }

    before = so_far()
    work()
    return {name: counts - before.get(name, 0) for name, counts in so_far().items()}


def held(handle, other_keys):
    (part,) = stored_parts(handle, other_keys)
    blocks = [vars(block) for block in (part.incoming, part.outgoing) if block]
    arrays = [part.loops, *(value for block in blocks for value in block.values())]
    owners = [a if a.base is None else a.base for a in arrays if isinstance(a, np.ndarray)]
    return len(part.ids), part.ids.memory_usage() + sum(array.nbytes for array in owners)


@pytest.fixture(scope="module")
def skewed(session):
    comms = session(2, 2)
    other_keys = comms.run(state_keys)[0]
    edges = graph.rmat_edges(15)
    with Graph.from_edges(comms, edges) as ours:
        yield ours, other_keys, edges.compute(scheduler="sync").drop_duplicates()


def test_a_skewed_graph_is_balanced_and_small(skewed):
    ours, other_keys, edges = skewed
    assert sum(ours.edges_per_rank) == len(edges)
    assert max(ours.edges_per_rank) < 1.2 * len(edges) / 4
    for orientations in 1, 2:
        ids, sizes = zip(*ours.comms.run(held, other_keys), strict=True)
        assert max(ids) < 1.1 * ours.num_vertices / 4
        assert sum(sizes) < 12 * orientations * len(edges)
        graph.bfs(ours, edges["src"].iloc[0])


def test_work_that_is_done_in_pieces_adds_up(skewed):
    ours, _, edges = skewed
    matrix = scipy.sparse.csr_array((np.ones(len(edges)), (edges.src, edges.dst)), (2**15, 2**15))
    result = graph.katz_centrality(ours, 1, tol=0, max_iter=2, normalized=False).compute()
    expected = 1 + (1 + matrix.sum(axis=0)) @ matrix
    np.testing.assert_array_equal(result["katz_centrality"], expected[result["vertex"]])


def test_triangles_of_a_dense_graph(session):
    upper = np.triu(np.random.default_rng(0).random((400, 400)) < 0.5, 1)
    ours = Graph.from_scipy(session(2, 1), scipy.sparse.csr_array(upper), directed=False)
    expected = np.diag(np.linalg.matrix_power((upper | upper.T).astype(float), 3)) / 2
    result = graph.triangle_count(ours).compute()
    np.testing.assert_array_equal(result["triangle_count"], expected[result["vertex"]])


def test_a_pagerank_step_moves_vectors_only_along_rows_and_columns(skewed):
    ours = skewed[0]
    few, more = (
        calls_and_bytes(ours.comms, lambda steps=steps: graph.pagerank(ours, tol=0, max_iter=steps))
        for steps in (1, 11)
    )
    step = {name: (more[name] - few[name]) / 10 for name in more}
    assert [step[name][0] for name in ("world", "row", "col")] == [1, 1, 1]
    assert step["world"][1] <= 64
    assert 0 < max(step["row"][1], step["col"][1]) < 1.1 * 8 * ours.num_vertices / 2


def test_components_of_a_long_path_take_few_rounds(session):
    comms = session(2, 2)
    starts = np.delete(np.arange(50_000), 20_000)
    ours = Graph.from_edges(comms, pd.DataFrame({"src": starts, "dst": starts + 1}))
    results = []
    traffic = calls_and_bytes(comms, lambda: results.append(graph.connected_components(ours)))
    assert traffic["world"][0] < 250
    ends = results[0].compute().groupby("label")["vertex"].agg(["min", "max"])
    assert sorted(ends.to_numpy().tolist()) == [[0, 20_000], [20_001, 50_000]]


def chain(ids):
    return pd.DataFrame({"src": ids[:-1], "dst": ids[1:], "weight": 0.5})


@pytest.mark.parametrize("search", [graph.bfs, graph.sssp])
@pytest.mark.parametrize("first", [0, -(2**63), 2**64 - 3 * 20_000])
def test_a_search_along_consecutive_ids_takes_few_rounds(session, search, first):
    comms, ids = session(2, 2), list(range(first, first + 3 * 20_000, 3))
    ours, results = Graph.from_edges(comms, chain(ids), weight="weight"), []
    assert max(ours.edges_per_rank) < 1.1 * len(ids) / 4
    traffic = calls_and_bytes(comms, lambda: results.append(search(ours, first)))
    assert traffic["world"][0] < 60
    result = results[0].compute().sort_values("vertex")
    step = 1 if search is graph.bfs else 0.5
    assert result["distance"].tolist() == [step * hops for hops in range(len(ids))]
    assert result["predecessor"].tolist()[1:] == ids[:-1]


@pytest.mark.parametrize(
    "ends",
    [
        pytest.param((np.arange(4000), np.arange(4000) + 4000), id="edges between the ranges"),
        pytest.param(np.add.outer([0, 1], np.r_[:4000, 2**40]), id="one distant ID"),
        pytest.param(
            np.hstack([np.triu_indices(64, 1), np.add.outer([0, 1], np.arange(64, 2080))]),
            id="a range of few vertices",
        ),
    ],
)
def test_ranges_of_ids_are_not_used_where_they_would_be_unbalanced(session, ends):
    comms = session(2, 2)
    other_keys = comms.run(state_keys)[0]
    with Graph.from_edges(comms, pd.DataFrame({"src": ends[0], "dst": ends[1]})) as ours:
        assert max(ours.edges_per_rank) < 1.5 * ours.num_edges / 4
        assert max(ids for ids, _ in comms.run(held, other_keys)) < 1.2 * ours.num_vertices / 4


def test_a_search_with_scattered_ids_and_weights_of_all_sizes(session):
    random = np.random.default_rng(0)
    edges = chain(random.permutation(300)).assign(weight=10.0 ** random.integers(-300, 300, 299))
    ours = Graph.from_edges(session(2, 1), edges, weight="weight")
    result = graph.sssp(ours, int(edges["src"][0])).compute().set_index("vertex")
    np.testing.assert_array_equal(result["distance"][edges["dst"]], edges["weight"].cumsum())
