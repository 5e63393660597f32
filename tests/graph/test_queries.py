"""A graph's lists of edges and vertices, its conversions and its subgraphs match NetworkX's."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ccl_session import graph
from ccl_session.graph import Graph
from tests.graph.oracle import busiest, check_degrees, without_loops
from tests.graph.samples import build, lazy, roads, social, web


def check_same(ours, reference):
    found = ours.to_networkx()
    assert type(found) is type(reference)
    assert (ours.num_vertices, ours.num_edges) == (len(reference), reference.number_of_edges())
    assert {v: dict(found.adj[v]) for v in found} == {v: dict(reference.adj[v]) for v in reference}


def rows(result):
    table = result.compute()
    assert table.index.is_unique
    assert table.dtypes.equals(result.dtypes)
    return sorted(table.itertuples(index=False, name=None))


CASES = [
    (web, (2, 2), "tcp"),
    (social, (2, 3), "tcp"),
    (roads, (1, 2), "tcp"),
    (web, (1, 1), "tcp"),
    pytest.param(social, (3, 1), "tcp", marks=pytest.mark.slow),
    pytest.param(web, (2, 3), "tcp", marks=pytest.mark.slow),
    pytest.param(web, (2, 2), "gpu", marks=pytest.mark.gpu),
    pytest.param(social, (1, 2), "gpu", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("sample", "shape", "backend"), CASES)
def test_lists_and_matrices(session, sample, shape, backend):
    reference = sample()
    ours = Graph.from_networkx(session(*shape, backend), reference)
    assert sorted(ours.vertices().compute()) == list(ours.to_networkx()) == sorted(reference)
    check_same(ours, reference)
    order = tuple if ours.directed else sorted
    expected = [(*order((a, b)), *data.values()) for a, b, data in reference.edges(data=True)]
    assert list(ours.edges().columns) == ["src", "dst", "weight"][: 2 + ours.weighted]
    assert rows(ours.edges()) == sorted(expected)

    some = list(reference)[::-7]
    for direction, lists in (
        ("out", reference.adj),
        ("in", getattr(reference, "pred", reference.adj)),
    ):
        expected = [(a, b, *data.values()) for a in some for b, data in lists[a].items()]
        assert rows(ours.neighbors(some * 2, direction=direction)) == sorted(expected)
    for given in None, some:
        expected = nx.to_numpy_array(reference, given or sorted(reference))
        assert np.array_equal(ours.to_scipy(given).toarray(), expected)


@pytest.mark.parametrize(("sample", "shape", "backend"), CASES)
def test_derived_graphs(session, sample, shape, backend):
    reference = sample()
    ours = Graph.from_networkx(session(*shape, backend), reference)
    some, hub = list(reference)[1::2], busiest(reference)
    check_same(ours.subgraph(lazy(pd.Series(some * 2), 3)), reference.subgraph(some))
    check_same(ours.ego_graph(hub, 2), nx.ego_graph(reference, hub, 2))
    options = {"center": False, "undirected": True}
    near = nx.ego_graph(reference, hub, **options)
    check_same(ours.ego_graph(hub, **options), near)
    check_same(graph.k_core(ours), reference.subgraph(nx.k_core(without_loops(reference))))
    backwards = ours.reverse()
    ours.close()
    expected = reference.reverse() if reference.is_directed() else reference
    check_same(backwards, expected)
    check_degrees(backwards, expected)


def test_the_extremes_of_subgraphs(session):
    reference = nx.lollipop_graph(4, 3)
    reference.add_node(9)
    ours = Graph.from_networkx(session(2, 2), reference)
    for k in 0, 1, 3, 2**70:
        check_same(graph.k_core(ours, k=k), nx.k_core(reference, k))
    check_same(ours.ego_graph((6, 9), 0), reference.subgraph([6, 9]))
    check_same(ours.ego_graph(6, 10**9), reference.subgraph(range(7)))
    assert rows(ours.neighbors(9)) == []
    nothing = ours.subgraph([])
    check_same(graph.k_core(nothing), nx.Graph())
    assert (nothing.to_scipy().shape, rows(nothing.edges())) == ((0, 0), [])


def test_opposite_edges_are_combined_by_to_undirected(session):
    ours = build(session(2, 2), [(1, 2, 3.0), (2, 1, 4.0), (3, 2, 5.0), (3, 3, 6.0)], vertices=[7])
    with pytest.raises(ValueError, match=r"edge \([12], [12]\).*duplicates='sum'"):
        ours.to_undirected()
    summed = ours.to_undirected(duplicates="sum")
    assert (summed.directed, summed.num_vertices) == (False, 4)
    for result in summed, summed.to_undirected(duplicates="sum"):
        assert rows(result.edges()) == [(1, 2, 7), (2, 3, 5), (3, 3, 6)]
    counted = ours.to_undirected(duplicates="count")
    assert rows(counted.subgraph([1, 2, 3]).edges()) == [(1, 2, 2), (2, 3, 1), (3, 3, 1)]
    plain = build(session(2, 2), [(1, 2), (2, 1)]).to_undirected()
    assert rows(plain.edges()) == [(1, 2)]


def test_bad_arguments_are_named(session):
    ours = build(session(2, 2), [(1, 2), (2, 3)])
    for call, error, words in [
        (lambda: ours.neighbors([1, 5]), ValueError, "the vertex 5 is not in the graph"),
        (lambda: ours.neighbors(None), ValueError, "vertex None is not in the graph"),
        (lambda: ours.neighbors(1, direction="up"), ValueError, "direction must be"),
        (lambda: ours.subgraph(["1"]), ValueError, "'1' is not in the graph, whose IDs are int64"),
        (lambda: ours.subgraph(lazy(pd.Series([1, 8]), 2)), ValueError, "8 is not in the graph"),
        (lambda: ours.subgraph(ours.edges()), TypeError, "must be a collection of IDs"),
        (lambda: ours.ego_graph(0), ValueError, "center vertex 0 is not in the graph"),
        (lambda: ours.ego_graph(1, -1), ValueError, "radius"),
        (lambda: ours.to_scipy([1, 2, 1]), ValueError, "vertex 1 more than once"),
        (lambda: ours.to_undirected(duplicates="mean"), ValueError, "duplicates must be"),
        (lambda: graph.k_core(ours, 1.5), TypeError, "k must be an integer"),
    ]:
        with pytest.raises(error, match=words):
            call()
    ours.close()
    with pytest.raises(ValueError, match="closed"):
        ours.reverse()


def test_a_mask_is_not_taken_for_the_vertices_0_and_1(session):
    ours = Graph.from_networkx(session(2, 2), nx.path_graph([0, 1, "two"]))
    with pytest.raises(TypeError, match="not a mask of bools"):
        ours.subgraph(graph.degrees(ours)["degree"] > 1)
