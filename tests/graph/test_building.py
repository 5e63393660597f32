"""Edge lists in all their forms become graphs, or errors that name the cause."""

from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from ccl_session import graph
from ccl_session.graph import Graph
from ccl_session.graph._partition import build as building
from tests.graph.oracle import check_degrees, check_sssp, close_to, column
from tests.graph.samples import build, frame, lazy
from tests.graph.test_queries import rows


@pytest.fixture
def comms(session):
    """Whatever a test gets wrong, the session must need no repair."""
    comms = session(2, 2)
    before = [rank["communicators_created"] for rank in comms.stats()]
    yield comms
    assert [rank["communicators_created"] for rank in comms.stats()] == before


@pytest.mark.cluster
@pytest.mark.parametrize(("directed", "kind"), [(True, nx.DiGraph), (False, nx.Graph)])
def test_repeats_in_any_partitions_count_once(comms, directed, kind):
    ends = np.random.default_rng(0).integers(0, 12, (300, 2))
    table = pd.DataFrame(ends, columns=["from", "to"]).assign(note="unused")
    ours = Graph.from_edges(comms, lazy(table), source="from", target="to", directed=directed)
    check_degrees(ours, kind(ends.tolist()))


@pytest.mark.cluster
@pytest.mark.parametrize("ids", ["int8", "uint64", ">i4", "Int32", "string", "category"])
@pytest.mark.parametrize("weights", ["int16", "float32", "Float64", "object"])
def test_many_partitions_on_each_rank(comms, ids, weights):
    def partition(number):
        part = frame([(number, number + 1, 3), (number + 1, number, number)])
        return part.astype({"src": ids, "dst": ids, "weight": weights})

    with dask.config.set({"dataframe.convert-string": False}):
        ours = Graph.from_edges(comms, dd.from_map(partition, range(12)), weight="weight")
    expected = [row for number in range(12) for row in partition(number).to_dict("split")["data"]]
    assert rows(ours.edges()) == sorted(map(tuple, expected))


def test_the_last_of_many_partitions_counts_too(comms):
    table = frame([(number, number + 1, 1.0) for number in range(23)] + [(5, 300, np.inf)])
    with pytest.raises(ValueError, match=r"edge \(5, 300\) has weight inf"):
        Graph.from_edges(comms, lazy(table, 12), weight="weight")
    with pytest.raises(ValueError, match="null vertex ID in column 'dst'"):
        Graph.from_edges(comms, lazy(table.replace(300, np.nan), 12))
    ours = Graph.from_edges(comms, lazy(table.astype({"src": "int8"}), 12))
    assert ours.vertices().max().compute() == 300


@pytest.mark.parametrize(("duplicates", "expected"), [("sum", 8), ("min", 1), ("max", 5)])
def test_duplicates_combine_weights(comms, duplicates, expected):
    table = lazy(frame([(1, 2, 1), (2, 1, 5), (1, 2, 1), (1, 2, 1)]), 4)
    ours = Graph.from_edges(comms, table, weight="weight", directed=False, duplicates=duplicates)
    assert ours.num_edges == 1
    assert column(graph.sssp(ours, 2), "distance") == {1: expected, 2: 0}


@pytest.mark.parametrize("duplicates", ["sum", "count"])
def test_edges_without_weights_weigh_1_each(comms, duplicates):
    edges = [(0, 1), (0, 1), (0, 2), (0, 1)]
    ours = Graph.from_edges(comms, lazy(frame(edges), 4), duplicates=duplicates)
    expected = {0: 0.2597, 1: 0.4253, 2: 0.3149}
    assert column(graph.pagerank(ours), "pagerank") == close_to(expected, 1e-4)
    assert ours.weighted
    assert "weighted by repeats" in repr(ours)
    parallel = nx.MultiGraph([*edges, (1, 0), (2, 2), (2, 2)])
    ours = Graph.from_networkx(comms, parallel, duplicates=duplicates)
    assert rows(ours.edges()) == [(0, 1, 4), (0, 2, 1), (2, 2, 2)]


def test_counting_ignores_weights_and_extremes_add_none(comms):
    counted = build(comms, [(1, 2, 5.0), (1, 2, 7.0), (2, 1, np.nan)], duplicates="count")
    assert rows(counted.edges()) == [(1, 2, 2), (2, 1, 1)]
    assert not build(comms, [(1, 2), (1, 2)], duplicates="max").weighted


@pytest.mark.parametrize(
    ("entries", "options", "expected"),
    [
        ({(0, 1): 3, (1, 0): 3}, {}, [(0, 1, 3)]),
        ({(0, 1): 3, (1, 0): 3, (2, 2): 5}, {"duplicates": "count"}, [(0, 1, 1), (2, 2, 1)]),
        ({(0, 1): True, (1, 0): True}, {}, [(0, 1, 1)]),
        ({(0, 1): 3, (1, 0): 3, (2, 0): 0}, {}, [(0, 1, 3), (0, 2, 0)]),
        ({(0, 1): 3, (1, 0): 3}, {"directed": True}, [(0, 1, 3), (1, 0, 3)]),
        ({(0, 1): 3, (1, 0): 4}, {}, [(0, 1, 7)]),
        ({(0, 1): 3, (1, 0): 4}, {"duplicates": "count"}, [(0, 1, 2)]),
        ({(0, 1): 3, (1, 0): 3, (2, 1): 1}, {}, [(0, 1, 6), (1, 2, 1)]),
    ],
)
def test_only_a_wholly_symmetric_matrix_has_no_repeats(comms, entries, options, expected):
    places = tuple(zip(*entries, strict=True))
    matrix = scipy.sparse.coo_array((list(entries.values()), places), shape=(3, 3))
    ours = Graph.from_scipy(comms, matrix, **{"directed": False, "duplicates": "sum"} | options)
    assert rows(ours.edges()) == expected


@pytest.mark.parametrize("dtype", ["int64", "string"])
def test_differing_weights_are_found_before_the_graph_is_built(comms, monkeypatch, dtype):
    sources = np.arange(20_000)
    forward = pd.DataFrame({"src": sources, "dst": sources // 2}).astype(dtype).assign(weight=1.0)
    backward = forward.rename(columns={"src": "dst", "dst": "src"})
    table = pd.concat([forward[1:], backward[1:].assign(weight=2.0)])  # Far from their repeats.
    assert Graph.from_edges(comms, table, weight="weight").num_edges == len(table)
    monkeypatch.delattr(building, "renumber")
    with pytest.raises(ValueError, match=r"edge \('?\d+'?, '?\d+'?\) has weight 2.0.*duplicates="):
        Graph.from_edges(comms, table, weight="weight", directed=False)


def test_an_undirected_loop_is_summed_once(comms):
    ours = build(comms, [(1, 1, 1.0), (1, 1, 2.0), (1, 2, 5.0)], directed=False, duplicates="sum")
    scores = graph.katz_centrality(ours, 1, tol=0, max_iter=1, normalized=False)
    assert column(scores, "katz_centrality") == {1: 1 + 3 + 5, 2: 1 + 5}


def test_repeats_need_a_choice_only_if_their_weights_differ(comms):
    edges = [("a", "b", 2.0), ("b", "c", 1.0), ("a", "b", 2.0)]
    assert build(comms, edges).num_edges == 2
    with pytest.raises(ValueError, match=r"edge \('b', 'c'\).*duplicates="):
        build(comms, [*edges, ("b", "c", 3.0)])


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("dtype", "ids", "nullable"),
    [
        ("int32", [-(2**31), -1, 2**31 - 1], "Int32"),
        ("uint64", [2**64 - 1, 2**63, 0], "UInt64"),
        ("Int64", [2**53 + 1, 2**53, -1], "Int64"),
        ("int64[pyarrow]", [2**53 + 1, 2**53, -1], "int64[pyarrow]"),
        ("string", ["007", "7", "NA"], "string"),
    ],
)
def test_ids_keep_their_type(comms, dtype, ids, nullable):
    table = pd.DataFrame({"src": ids[:2], "dst": ids[1:]}, dtype=dtype)
    result = graph.bfs(Graph.from_edges(comms, table), ids[0])
    for types in result.dtypes, result.compute().dtypes:
        assert types.tolist() == [dtype, "Int64", nullable]
    assert column(result, "predecessor") == dict(zip(ids, [None, *ids[:2]], strict=True))


def arrow_dictionary(values):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values).dictionary_encode()))


@pytest.mark.parametrize(
    ("sources", "targets"),
    [
        (pd.Series([1, 2], dtype="int64"), pd.Series([2, 2**64 - 1], dtype="uint64")),
        (pd.Series([-1, 2], dtype="int8"), pd.Series([2, 2**53 + 1], dtype="uint64")),
        (pd.Series(["a", "b"], dtype="category"), pd.Series(["b", "c"], dtype=object)),
        (pd.Series([5, 2**53 + 1], dtype="category"), pd.Series([5, 6], dtype=object)),
        (arrow_dictionary(["a", "b"]), pd.Series(["b", "c"])),
        (arrow_dictionary([5, 2**53 + 1]), pd.Series([5, 6])),
        (pd.Series([0, 2**53 + 1], dtype="Sparse[int64]"), pd.Series([5, 0])),
        (pd.Series(["a", "b"], dtype="Sparse[object]"), pd.Series(["b", "c"])),
        (pd.Series(np.array([1, 256], ">i4")), pd.Series([256, 2])),
        (pd.Series(["a", "b"], dtype=pd.ArrowDtype(pa.string_view())), pd.Series(["b", "c"])),
    ],
)
def test_columns_of_different_types_meet_without_loss(comms, sources, targets):
    ours = Graph.from_edges(comms, pd.DataFrame({"src": sources, "dst": targets}))
    check_degrees(ours, nx.DiGraph(zip(sources.tolist(), targets.tolist(), strict=True)))


@pytest.mark.cluster
@pytest.mark.parametrize(
    "form",
    [
        lambda ids: ids,
        set,
        np.array,
        pd.Series,
        lambda ids: lazy(pd.Series(ids), 2),
        lambda ids: lazy(pd.Series(0, ids), 2).index,
        lambda ids: da.from_array(np.array(ids), chunks=3),
    ],
    ids=["range", "set", "array", "Series", "Dask Series", "Dask Index", "Dask array"],
)
def test_vertices_adds_isolated_ones(comms, form):
    ours = build(comms, [(1, 9)], vertices=form(range(1, 6)))
    assert column(graph.degrees(ours), "degree") == {1: 1, 2: 0, 3: 0, 4: 0, 5: 0, 9: 1}


@pytest.mark.cluster
def test_a_graph_without_vertices_gives_empty_results(comms):
    ours = Graph.from_edges(comms, pd.DataFrame({"src": [], "dst": []}))
    assert (ours.num_vertices, ours.num_edges) == (0, 0)
    for algorithm in (
        graph.pagerank,
        graph.hits,
        graph.eigenvector_centrality,
        graph.katz_centrality,
        graph.connected_components,
        graph.core_number,
        graph.triangle_count,
        lambda ours: graph.louvain(ours)[0],
    ):
        assert algorithm(ours).compute().empty


@pytest.mark.parametrize(
    ("edges", "options", "error", "words"),
    [
        ([(1, 2), (3, None)], {}, ValueError, "null vertex ID in column 'dst'"),
        ([("a", "b"), (None, "c")], {}, ValueError, "null vertex ID in column 'src'"),
        ([(1, 2)], {"vertices": [3, None]}, ValueError, "null vertex ID in vertices"),
        ([(1, 2, 1.0), (3, 4, np.nan)], {}, ValueError, r"\(3, 4\) has weight NaN.*'weight'"),
        ([(1, 2, np.inf)], {}, ValueError, "finite"),
        ([(1, 2, 1e308), (1, 3, 1e308)], {}, ValueError, "add up to beyond float64"),
        ([(1, 2, "heavy")], {}, TypeError, "weights must be real numbers"),
        ([(1.5, 2.0)], {}, TypeError, "not float64 as in column 'src'"),
        ([("a", 2)], {}, TypeError, "strings in column 'src' and integers in column 'dst'"),
        ([(-1, 2**63)], {}, ValueError, "no 64-bit integer type"),
        ([(1, 2)], {"target": "to"}, ValueError, r"no column 'to' for target.*\['src', 'dst'\]"),
        ([(1, 2)], {"duplicates": "mean"}, ValueError, "duplicates.*'mean'"),
        ([(1, 2)], {"vertices": 5}, TypeError, "vertices must be a collection"),
        ([(1, 2)], {"vertices": range(2**70)}, ValueError, "too many vertices"),
        ([(1, 2)], {"directed": None}, TypeError, "directed must be True or False, not None"),
        ([(1, 2)], {"source": True}, TypeError, "source must be a column's name, not bool"),
        ([(1, 2)], {"target": pd.Series([2])}, TypeError, "target .* name, not pandas.Series"),
        ([(1, 2, Decimal(1)), (3, 4, None)], {}, ValueError, r"\(3, 4\) has weight NaN"),
    ],
)
def test_bad_input_is_named(comms, edges, options, error, words):
    with pytest.raises(error, match=words):
        build(comms, edges, **options)


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.decimal128(5, 2))])
def test_decimal_weights(comms, dtype):
    table = frame([(1, 2)]).assign(cost=pd.Series([Decimal("1.25")], dtype=dtype))
    ours = Graph.from_edges(comms, table, weight="cost")
    assert column(graph.sssp(ours, 1), "distance") == {1: 0, 2: 1.25}


def test_weights_of_several_numeric_types(comms):
    weights = pd.Series([True, 0.5, Decimal(2)], dtype=object)
    table = frame([(1, 2), (2, 3), (3, 4)]).assign(cost=weights)
    ours = Graph.from_edges(comms, table, weight="cost")
    assert column(graph.sssp(ours, 1), "distance") == {1: 0, 2: 1, 3: 1.5, 4: 3.5}


def test_from_scipy(comms):
    lines, columns = [0, 0, 0, 1, 2], [1, 1, 2, 2, 0]
    matrix = scipy.sparse.coo_array(([1.0, 2.0, 9.0, 0.0, 4.0], (lines, columns)), shape=(5, 5))
    reference = nx.from_scipy_sparse_array(matrix.tocsr(), create_using=nx.DiGraph)
    ours = Graph.from_scipy(comms, matrix)
    check_degrees(ours, reference)
    check_sssp(ours, reference)
    assert matrix.nnz == 5

    pattern = Graph.from_scipy(comms, matrix > 0, directed=False)
    assert (pattern.weighted, pattern.num_vertices, pattern.num_edges) == (False, 5, 2)
    with pytest.raises(ValueError, match=r"square, not of shape \(2, 3\)"):
        Graph.from_scipy(comms, scipy.sparse.csr_array((2, 3)))


def test_from_networkx(comms):
    roads = nx.MultiGraph([("a", "b", {"km": 2}), ("a", "b", {"km": 3}), ("b", "c", {})])
    ours = Graph.from_networkx(comms, roads, weight="km", duplicates="min")
    assert column(graph.sssp(ours, "c"), "distance") == {"a": 3, "b": 1, "c": 0}
    assert not Graph.from_networkx(comms, roads).weighted
    with pytest.raises(TypeError, match="weight must be an edge attribute's name"):
        Graph.from_networkx(comms, roads, weight=True)
    check_degrees(Graph.from_networkx(comms, nx.grid_2d_graph(2, 2)), nx.grid_2d_graph(2, 2))


def test_other_objects_are_not_taken_for_graphs(comms):
    with pytest.raises(TypeError, match="not networkx"):
        graph.pagerank(nx.path_graph(2))
    with pytest.raises(TypeError, match="from_edges"):
        Graph(comms)
