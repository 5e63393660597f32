"""Searches from several sources and up to a limit, and the paths in their results."""

import math
import uuid

import dask
import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ccl_session import graph
from ccl_session.graph import Graph
from ccl_session.graph._algorithms import paths
from ccl_session.graph._kernels import cpu, plain
from ccl_session.graph._kernels.block import CsrBlock, Owned
from tests.graph import samples
from tests.graph.oracle import column


@pytest.fixture(scope="module")
def chain(session):
    return Graph.from_networkx(session(2, 2), nx.path_graph(6, nx.DiGraph))


def check_search(ours, reference, sources, limit, weight):
    if weight:
        result, unreachable = graph.sssp(ours, sources, cutoff=limit).compute(), math.inf
    else:
        result, unreachable = graph.bfs(ours, sources, depth_limit=limit).compute(), None
    expected = nx.multi_source_dijkstra_path_length(reference, sources, limit, weight)
    assert column(result, "distance") == dict.fromkeys(reference, unreachable) | expected
    before = {v: u for v, u in column(result, "predecessor").items() if u is not None}
    assert set(before) == set(expected) - set(sources)
    for v, u in before.items():
        assert expected[u] + reference.edges[u, v].get(weight, 1) == expected[v]


@pytest.mark.parametrize(
    ("make", "grid"),
    [
        (samples.web, (2, 3)),
        (samples.social, (1, 2)),
        (samples.roads, (3, 1)),
        (samples.comet, (1, 1)),
        (samples.comet, (2, 2)),
        pytest.param(samples.web, (2, 2, "gpu"), marks=pytest.mark.gpu),
    ],
)
def test_several_sources_and_limits(session, make, grid):
    reference = make()
    ours, vertices = Graph.from_networkx(session(*grid), reference), list(reference)
    for sources in vertices[1:2], vertices[6::37]:
        for limit in None, 0, 1, 2, 30:
            check_search(ours, reference, sources, limit, None)
        for limit in None, 0, 2.5:
            check_search(ours, reference, sources, limit, "weight")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sources", [[7], [260], [3, 64, 299]])
def test_the_compiled_levels_are_the_plain_ones(monkeypatch, threads, sources):
    monkeypatch.setattr(cpu.frontiers, "thread_count", lambda edges: threads)
    matrix = nx.to_scipy_sparse_array(nx.gnm_random_graph(300, 900, 1, True)).sorted_indices()
    block = CsrBlock(matrix.indptr.astype("int64"), matrix.indices.astype("int32"), None, 300)
    numbers = np.arange(300, dtype="int32") * 3
    ours, theirs = (form.Levels(block, Owned(70, 70, 200), numbers) for form in (cpu, plain))
    frontier = np.isin(range(300), sources)
    found, level = plain.frontiers.to_bitmap(frontier), 0
    while frontier.any():
        assert ours.reach(found, level) == theirs.reach(found, level)
        found = theirs.pull(frontier)[0]
        assert_array_equal(ours.pull(frontier)[0], found)
        for name in "parent", "level", "unreached", "frontier":
            assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
        frontier = np.unpackbits(found.view("uint8"), count=300, bitorder="little").view(bool)
        level += 1
    assert level > 3


@pytest.mark.parametrize(
    ("dtype", "middle"),
    [
        ("int64", 2**31 - 2),
        ("int64", 2**31 - 1),
        ("int64", -(2**31) - 1),
        ("uint8", 255),
        ("int8", -128),
        ("Int32", -1),
    ],
)
def test_predecessors_have_the_type_of_the_ids(session, dtype, middle):
    edges = pd.DataFrame({"src": [1, middle], "dst": [middle, 0]}, dtype=dtype)
    ours = Graph.from_edges(session(2, 2), edges)
    for search in graph.bfs, graph.sssp:
        result = search(ours, 1).compute()
        assert result["predecessor"].dtype.numpy_dtype == dtype.lower()
        assert column(result, "predecessor") == {1: None, middle: 1, 0: middle}


@pytest.mark.parametrize(
    "name", [lambda v: (v, "a"), lambda v: frozenset([v, -1]), lambda v: uuid.UUID(int=v)]
)
def test_an_id_may_be_a_collection(session, name):
    reference = nx.relabel_nodes(nx.path_graph(6, nx.DiGraph), name)
    ours = Graph.from_networkx(session(2, 2), reference)
    assert graph.path_to(graph.bfs(ours, name(1)), name(3)) == [name(1), name(2), name(3)]
    result = graph.sssp(ours, [name(0), name(4)])
    assert graph.path_to(result, name(5)) == [name(4), name(5)]


def test_collections_of_sources(chain):
    series = pd.Series([4, 1, 4], [0, 2, 3], "uint8")
    collections = [(1, 4, 1), {1, 4}, range(1, 5, 3), iter([1, 4]), {1: 4, 4: 1}.values()]
    arrays = [np.array([1, 4]), series, pd.Index(series), samples.lazy(series)]
    for sources in collections + arrays:
        distances = column(graph.bfs(chain, sources), "distance")
        assert distances == {0: None, 1: 0, 2: 1, 3: 2, 4: 0, 5: 1}
    assert column(graph.bfs(chain, np.int32(4), depth_limit=10**400), "distance")[5] == 1


@pytest.mark.parametrize(
    ("search", "source", "options", "error", "words"),
    [
        (graph.bfs, [], {}, ValueError, "at least one vertex"),
        (graph.bfs, [1, 9], {}, ValueError, "source vertex 9 is not in the graph"),
        (graph.sssp, [1, "2"], {}, ValueError, "source vertex '2' is not in the graph"),
        (graph.sssp, (1, 9), {}, ValueError, "source vertex 9 is not in the graph"),
        (graph.sssp, [[1, 2]], {}, ValueError, r"source vertex \[1, 2\] is not in the graph"),
        (graph.bfs, 1, {"depth_limit": -1}, ValueError, "depth_limit must be at least 0"),
        (graph.bfs, 1, {"depth_limit": 1.5}, TypeError, "depth_limit must be an integer"),
        (graph.sssp, 1, {"cutoff": -1}, ValueError, "cutoff must be at least 0"),
        (graph.sssp, 1, {"cutoff": math.nan}, ValueError, "cutoff must be at least 0, not nan"),
    ],
)
def test_bad_arguments_are_named(chain, search, source, options, error, words):
    with pytest.raises(error, match=words):
        search(chain, source, **options)


@pytest.mark.parametrize("make", [samples.web, samples.social, samples.roads])
@pytest.mark.parametrize(("search", "weight"), [(graph.bfs, None), (graph.sssp, "weight")])
def test_paths_are_shortest(session, monkeypatch, make, search, weight):
    monkeypatch.setattr(paths, "_ROWS_PER_ROUND", 24)
    reference = make()
    sources = list(reference)[5:8]
    with Graph.from_networkx(session(2, 2), reference) as ours:
        result = search(ours, sources)
    lengths = nx.multi_source_dijkstra_path_length(reference, sources, weight=weight)
    for target in sources[1], max(lengths, key=lengths.get):
        path = graph.path_to(result, target)
        assert (path[0] in sources, path[-1]) == (True, target)
        steps = (reference.edges[edge].get(weight, 1) for edge in nx.utils.pairwise(path))
        assert sum(steps) == pytest.approx(lengths[target])
        assert graph.path_to(result.compute(), target) == path


def test_a_long_path_takes_few_rounds_of_few_rows(monkeypatch):
    order = np.random.default_rng(0).permutation(1000)
    table = pd.DataFrame({"vertex": order, "distance": order, "predecessor": order - 1})
    table["predecessor"] = table["predecessor"].astype("Int64").mask(order == 0)
    follow, sizes = paths._follow, []

    def record(wanted, *parts):
        sizes.append(sum(map(len, parts)))
        return follow(wanted, *parts)

    monkeypatch.setattr(paths, "_ROWS_PER_ROUND", 200)
    monkeypatch.setattr(paths, "_follow", record)
    with dask.config.set(scheduler="sync"):
        assert graph.path_to(dd.from_pandas(table, 4), 900) == list(range(901))
    assert len(sizes) < 10
    assert max(sizes) <= 201


def test_a_missing_path_is_explained(chain):
    result = graph.bfs(chain, 1)
    table = result.compute()
    for frame, vertex, error, words in [
        (result, 0, ValueError, "no path to vertex 0"),
        (graph.sssp(chain, 1, cutoff=2), 4, ValueError, "no path to vertex 4"),
        (result, 9, ValueError, "vertex 9 is not in the result"),
        (result, "2", ValueError, "vertex '2' is not in the result"),
        (result, [2], TypeError, "one vertex's ID, not list"),
        (result[result["vertex"] != 2], 4, ValueError, "vertex 2, which is on the path, is not"),
        (table.fillna({"predecessor": 3}), 4, ValueError, "form a cycle"),
        (graph.degrees(chain), 1, ValueError, "no column 'distance'"),
        (chain, 1, TypeError, "DataFrame from bfs or sssp, not ccl_session.Graph"),
    ]:
        with pytest.raises(error, match=words):
            graph.path_to(frame, vertex)
