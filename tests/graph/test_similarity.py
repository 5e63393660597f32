"""The measures of similarity agree with NetworkX and with their definitions."""

import functools
import math
import threading
import tracemalloc
from itertools import product
from uuid import UUID

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ccl_session import graph
from ccl_session.graph import Graph
from ccl_session.graph._algorithms.similarity import all_pairs, pairs
from tests.graph import samples

DIVISORS = {
    "sorensen": lambda a, b: (a + b) / 2,
    "overlap": min,
    "cosine": lambda a, b: (a * b) ** 0.5,
}
MEASURES = ["jaccard", "adamic_adar", *DIVISORS]


@functools.cache
def sample(name=int):
    """Has leaves, isolated vertices, loops that are alone and that are neighbours, and weights."""
    reference = nx.powerlaw_cluster_graph(24, 3, 0.5, seed=0)
    reference.add_edges_from([(0, 0), (3, 3), (20, 20), (1, 24), (1, 25), (26, 26), (27, 28)])
    reference.add_edges_from([(28, 28), (0, 3)])
    reference.add_node(29)
    return samples.with_weights(nx.relabel_nodes(reference, name), [0, 2.5])


def score(reference, measure, u, v):
    if measure == "jaccard":
        return next(nx.jaccard_coefficient(reference, [(u, v)]))[2]
    if measure == "adamic_adar":
        try:
            return next(nx.adamic_adar_index(reference, [(u, v)]))[2]
        except ZeroDivisionError:
            return math.inf
    common = len(nx.common_neighbors(reference, u, v))
    return common and common / DIVISORS[measure](len(reference[u]), len(reference[v]))


@functools.cache
def all_scores(reference, measure):
    rows = [(u, v, score(reference, measure, u, v)) for u, v in product(reference, repeat=2)]
    return pd.DataFrame(rows, columns=["first", "second", measure])


def assert_same_rows(found, expected):
    assert list(found.columns) == list(expected.columns)
    for end in "first", "second":
        assert found[end].tolist() == expected[end].tolist()
    assert_allclose(found.iloc[:, 2], expected.iloc[:, 2].astype(float), rtol=1e-12)


def check_pairs(ours, reference, measure):
    expected = all_scores(reference, measure).sample(frac=1, random_state=0)
    found = getattr(graph, measure)(ours, expected.assign(**{measure: "other"})).compute()
    assert found.index.equals(expected.index)
    assert_same_rows(found, expected)


def check_all_pairs(ours, reference, measure, vertices=None, topk=None):
    table = all_scores(reference, measure)
    table = table[(table[measure] > 0) & (table["first"] != table["second"])]
    if vertices is not None:
        table = table[table["first"].isin(list(vertices))]
    found = getattr(graph, f"all_pairs_{measure}")(ours, vertices=vertices, topk=topk).compute()
    assert found.index.tolist() == list(range(len(found)))
    if topk is None:
        assert_same_rows(*(rows.sort_values(["first", "second"]) for rows in (found, table)))
    else:
        order = table.assign(worse=-table[measure].round(10)).sort_values(
            ["worse", "first", "second"]
        )
        assert_same_rows(found, table.loc[order.index[:topk]])


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(pairs, "_BATCH_PAIRS", 200)
    monkeypatch.setattr(all_pairs, "_HOST_PATHS", 60)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    ("grid", "name", "measures"),
    [
        ((1, 1), int, MEASURES),
        ((1, 2), str, MEASURES[:2]),
        ((3, 1), int, ["adamic_adar"]),
        ((2, 3), int, ["jaccard"]),
        pytest.param((2, 2), str, ["adamic_adar"], marks=pytest.mark.cluster),
        pytest.param((1, 1, "gpu"), int, MEASURES, marks=pytest.mark.gpu),
        pytest.param((2, 2, "gpu"), str, MEASURES, marks=pytest.mark.gpu),
    ],
)
def test_on_every_grid(session, grid, name, measures):
    reference = sample(name)
    some = [name(vertex) for vertex in (0, 7, 7, 24, 27, 29)]
    with Graph.from_networkx(session(*grid), reference) as ours:
        for measure in measures:
            check_pairs(ours, reference, measure)
            check_all_pairs(ours, reference, measure)
            check_all_pairs(ours, reference, measure, topk=9)
            check_all_pairs(ours, reference, measure, some, topk=1000)


def test_forms_of_input(session):
    reference = nx.karate_club_graph()
    expected = all_scores(reference, "jaccard").iloc[::7]
    with Graph.from_networkx(session(1, 2), reference) as ours:
        lazy = samples.lazy(expected.astype({"first": "uint8", "second": "Int32"}), 3)
        found = graph.jaccard(ours, lazy).compute().sort_index()
        assert_same_rows(found, expected)
        assert found.dtypes.tolist() == ["int64", "int64", "float64"]
        empty = graph.jaccard(ours, pd.DataFrame({"first": [], "second": []})).compute()
        assert (len(empty), empty.dtypes.tolist()) == (0, found.dtypes.tolist())
        for vertices in [], {3}, range(3), np.array([5, 1]), samples.lazy(pd.Series([8, 2, 8]), 2):
            check_all_pairs(ours, reference, "jaccard", vertices)


@pytest.mark.parametrize(
    "nodes",
    [
        [(0, 1), (0, 2), (1, "a"), (2,)],
        [UUID(int=n) for n in range(4)],
        pytest.param(["a", "b", object(), threading.Lock()], marks=pytest.mark.cluster),
    ],
    ids=["tuples", "UUIDs", "objects"],
)
def test_other_ids(session, nodes):
    reference = nx.cycle_graph(nodes)
    expected = all_scores(reference, "jaccard")
    with Graph.from_networkx(session(2, 2), reference) as ours:
        assert_same_rows(graph.jaccard(ours, expected.set_axis([7] * 16)).compute(), expected)
        for topk in None, 1:
            found = graph.all_pairs_jaccard(ours, vertices=nodes[0], topk=topk).compute()
            assert found.to_numpy().tolist() == [[nodes[0], nodes[2], 1]]
        with pytest.raises(ValueError, match=r"second vertex \(9, 9\) is not in the graph"):
            graph.jaccard(ours, pd.DataFrame({"first": nodes[:1], "second": [(9, 9)]}))


@pytest.mark.parametrize("backend", ["tcp", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ids", [[-(2**63), 2**63 - 1, 0], [2**63 - 1, 2**63 - 2, 2**63 - 4]])
def test_integer_ids_that_are_far_apart_or_close(session, backend, ids):
    a, b, c = ids
    with samples.build(session(2, 2, backend), [(a, b), (b, c)], directed=False) as ours:
        found = graph.jaccard(ours, pd.DataFrame({"first": [a, b], "second": [c, a]}))
        assert found["jaccard"].compute().tolist() == [1, 0]
        for absent in -7, 2**63 - 3:
            with pytest.raises(ValueError, match=f"first vertex {absent} is not in the graph"):
                graph.jaccard(ours, pd.DataFrame({"first": [a, absent], "second": [c, a]}))


@pytest.mark.parametrize("reference", [nx.Graph(), nx.empty_graph(2), nx.path_graph(3)])
def test_ranks_without_edges(session, reference):
    with Graph.from_networkx(session(2, 2), reference) as ours:
        check_pairs(ours, reference, "adamic_adar")
        check_all_pairs(ours, reference, "adamic_adar", topk=5)


def test_the_best_pairs_around_a_hub_take_little_memory(session, monkeypatch):
    """Each leaf has a leaf of its own, so no pair scores 1 and all 4 million must be scored."""
    monkeypatch.setattr(all_pairs, "_HOST_PATHS", 2**14)
    edges = [(a, b) for leaf in range(1, 2001) for a, b in [(0, leaf), (leaf, -leaf)]]
    with samples.build(session(1, 2), edges, directed=False) as ours:
        tracemalloc.start()
        try:
            found = graph.all_pairs_jaccard(ours, topk=3).compute()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert found.to_numpy().tolist() == [[1, second, 1 / 3] for second in (2, 3, 4)]
    assert peak < 2 * 2000**2


def test_bad_arguments(session):
    def table(first, second):
        return pd.DataFrame({"first": [0, first], "second": [1, second]})

    with samples.build(session(1, 2), [(0, 1), (1, 2)], directed=False) as ours:
        for error, message, given in [
            (TypeError, "pairs must be a pandas or Dask DataFrame, not list", [(0, 1)]),
            (ValueError, r"one 'second', but has \['first'\]", table(0, 1)[["first"]]),
            (ValueError, "second vertex 7 is not in the graph", table(0, 7)),
            (ValueError, "first vertex 'a' is not in the graph", table("a", 1)),
            (ValueError, "first vertex <NA> is not in the graph", table(None, 1).astype("Int64")),
        ]:
            with pytest.raises(error, match=message):
                graph.cosine(ours, given)
        for error, message, options in [
            (ValueError, "vertex 7 is not in the graph", {"vertices": [0, 7]}),
            (ValueError, "topk must be at least 1", {"topk": 0}),
        ]:
            with pytest.raises(error, match=message):
                graph.all_pairs_cosine(ours, **options)
    with (
        samples.build(session(1), [(0, 1)]) as directed,
        pytest.raises(ValueError, match="overlap needs an undirected graph"),
    ):
        graph.overlap(directed, table(0, 1))
