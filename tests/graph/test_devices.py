"""Every public function and method gives on a device what it gives with NumPy.

The device is a real GPU, or ``strict_cupy`` with the CUDA kernels or with the plain ones of ROCm.
"""

import functools
import inspect
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ccl_session import graph
from ccl_session.graph import Graph
from tests import cuda_on_cpu, strict_cupy
from tests.graph import samples
from tests.graph.test_gpu import nothing_on_the_host
from tests.threads import ThreadComms

pytestmark = pytest.mark.slow

MEASURES = "adamic_adar", "cosine", "jaccard", "overlap", "sorensen"
#: These make an edge list in Dask tasks. A device sees it only as ``from_edges`` gives it one.
ON_THE_HOST = {"read_edges", "rmat_edges"}
#: Which groups these find, or how they number them, differs from grid to grid.
DEPEND_ON_THE_GRID = frozenset(
    ["connected_components", "ecg", "leiden", "louvain", "strongly_connected_components"]
)


def towns():
    """Undirected and weighted, with a hub, loops, an isolated vertex and IDs that are far apart."""
    reference = nx.planted_partition_graph(3, 14, 0.5, 0.03, seed=1)
    reference.add_edges_from([(0, 0), (5, 5), *((0, vertex) for vertex in range(1, 36))])
    reference.add_node(42)
    reference = nx.relabel_nodes(reference, lambda vertex: (vertex - 3) * 2**54)
    return samples.with_weights(reference, [0.5, 1, 2.5])


def links():
    """Directed and unweighted, with string IDs, a loop and a tail."""
    reference = nx.gnm_random_graph(20, 60, seed=2, directed=True)
    reference.add_edges_from([(3, 3), (4, 20), (20, 21)])
    return nx.relabel_nodes(reference, str)


def one_edge():
    """Most ranks have no edge, and some no vertex."""
    return nx.Graph([(1, 2, {"weight": 2.0})])


def calls(s):
    """By the name of each function or method, the ways to call it on the scene ``s``."""
    g, few, call = s.g, s.vertices[:3], functools.partial
    pairs = pd.DataFrame({"first": s.vertices * 2, "second": s.vertices + s.vertices[::-1]})
    edges = nx.to_pandas_edgelist(s.reference, "src", "dst")
    repeats = edges.iloc[[0, 0, -1]]
    weight = "weight" if "weight" in repeats else None
    matrix = nx.to_scipy_sparse_array(s.reference)
    steps = {"tol": 0, "max_iter": 3}

    def saved():
        g.save(s.folder / "saved")
        return Graph.load(s.comms, s.folder / "saved")

    def closed():
        (copy := g.reverse()).close()
        return "closed" in repr(copy)

    def function(name, *args, **options):
        return call(getattr(graph, name), g, *args, **options)

    if_undirected = [
        *(function(name, pairs) for name in MEASURES),
        *(function(f"all_pairs_{name}", vertices=few) for name in MEASURES[1:]),
        function("all_pairs_adamic_adar", topk=5),
        function("k_truss", 4),
    ]
    functions = [
        function("betweenness_centrality", endpoints=True),
        function("betweenness_centrality", 2, weighted=True),
        function("bfs", few[:2], depth_limit=2),
        function("biased_random_walks", few, 3),
        function("closeness_centrality"),
        function("closeness_centrality", few[:1], weighted=True),
        function("clustering"),
        function("connected_components"),
        function("core_number"),
        function("degrees"),
        function("degrees", weighted=True),
        function("ecg", ensemble_size=1, max_iter=1, max_level=1),
        function("edge_betweenness_centrality", few),
        function("edge_betweenness_centrality", few, weighted=True),
        function("eigenvector_centrality", **steps),
        function("harmonic_centrality", few[:1]),
        function("harmonic_centrality", sources=few, weighted=True),
        function("hits", **steps),
        function("k_core", 2),
        function("katz_centrality", 0.01, **steps),
        function("label_propagation", max_iter=3),
        function("leiden", max_iter=1, n_iterations=1),
        function("louvain", max_iter=2),
        function("modularity", [set(few), set(s.vertices[3:])]),
        function("node2vec_random_walks", few, 3, p=0.5, q=4),
        function("pagerank", personalization={few[0]: 1}, **steps),
        function("sssp", few[:2], cutoff=3),
        function("strongly_connected_components"),
        function("triangle_count"),
        function("uniform_neighbor_sample", s.vertices, [3, 1], with_replacement=False),
        function("uniform_neighbor_sample", few, [2, -1]),
        function("uniform_random_walks", few, 3),
        *([] if g.directed else if_undirected),
    ]
    methods = [
        call(g.edges),
        call(g.ego_graph, few[:1], 2, undirected=True),
        call(g.is_directed),
        call(g.is_multigraph),
        call(g.neighbors, few),
        call(g.reverse),
        call(g.subgraph, few),
        call(g.to_undirected, duplicates="sum"),
        call(g.vertices),
        call(Graph.from_edges, s.comms, repeats, weight=weight, duplicates="min"),
        call(Graph.from_edges, s.comms, samples.lazy(edges, 9), weight=weight),
        call(Graph.from_networkx, s.comms, nx.grid_2d_graph(2, 2)),
        call(Graph.from_scipy, s.comms, matrix, directed=False, duplicates="sum"),
    ]
    return [
        *((each.func.__name__, each) for each in functions + methods),
        ("close", closed),
        ("path_to", lambda: len(graph.path_to(graph.bfs(g, few[0]), few[1]))),
        ("save load", saved),
        ("to_networkx", lambda: nx.to_dict_of_dicts(g.to_networkx())),
        ("to_scipy", lambda: g.to_scipy(s.vertices).toarray().tolist()),
    ]


def computed(result):
    """Returns a list of values and of frames, whose rows are in an order of their own."""
    if isinstance(result, tuple):
        return [part for each in result for part in computed(each)]
    if isinstance(result, Graph):
        with result:
            return [result.num_vertices, *computed(result.edges())]
    if isinstance(result, dd.DataFrame | dd.Series):
        frame = pd.DataFrame(result.compute())
        if "predecessor" in frame:  # Any one on a shortest path is right.
            frame["predecessor"] = frame["predecessor"].isna()
        return [frame.sort_values(list(frame), ignore_index=True)]
    return [result]


@contextmanager
def scene(comms, make, folder):
    reference = make()
    with ExitStack() as stack:
        if isinstance(comms, ThreadComms):
            stack.enter_context(dask.config.set(scheduler="sync"))
        if make is not links:  # That one is built on the host, as small graphs are.
            stack.enter_context(nothing_on_the_host(comms))
        g = stack.enter_context(Graph.from_networkx(comms, reference))
        yield SimpleNamespace(
            comms=comms, g=g, reference=reference, vertices=list(reference), folder=folder
        )


@pytest.fixture(scope="module")
def with_numpy(tmp_path_factory):
    @functools.cache
    def results(make, grid, names=None):
        """By its position in ``calls``, the result of each call that has one of the names."""
        with ThreadComms(*grid) as comms, scene(comms, make, tmp_path_factory.mktemp("numpy")) as s:
            return {
                position: computed(call())
                for position, (name, call) in enumerate(calls(s))
                if names is None or name in names
            }

    # One rank is much the quickest.
    return lambda make, grid: results(make, (1, 1)) | results(make, grid, DEPEND_ON_THE_GRID)


@contextmanager
def device(name, grid, request):
    if name == "gpu":
        yield request.getfixturevalue("session")(*grid, "gpu")
        return
    with ExitStack() as stack:
        stack.enter_context(strict_cupy.installed(is_hip=name == "rocm"))
        if name == "cuda":
            stack.enter_context(cuda_on_cpu.emulated(strict_cupy.ndarray))
        yield stack.enter_context(strict_cupy.device_session(*grid))


@pytest.mark.parametrize(
    ("name", "make", "side"),
    [
        ("cuda", towns, 2),
        ("cuda", links, 1),
        ("cuda", one_edge, 2),
        ("rocm", towns, 1),
        ("rocm", links, 2),
        *(
            pytest.param("gpu", make, side, marks=pytest.mark.gpu)
            for make in (towns, links, one_edge)
            for side in (1, 2)
        ),
    ],
)
def test_a_device_agrees_with_numpy(name, make, side, with_numpy, request, tmp_path):
    expected = with_numpy(make, (side, side))
    with device(name, (side, side), request) as comms, scene(comms, make, tmp_path) as s:
        for position, (called, call) in enumerate(calls(s)):
            for ours, theirs in zip(computed(call()), expected[position], strict=True):
                assert_same(ours, theirs, called)


def assert_same(ours, theirs, called):
    if isinstance(theirs, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-9, atol=1e-12, obj=called)
    else:
        assert ours == (pytest.approx(theirs) if isinstance(theirs, float) else theirs), called


def test_every_function_and_method_is_called(tmp_path):
    functions = {name for name in graph.__all__ if inspect.isfunction(getattr(graph, name))}
    methods = {name for name, _ in inspect.getmembers(Graph, callable) if name[0] != "_"}
    with ThreadComms(1, 1) as comms, scene(comms, one_edge, tmp_path) as s:
        called = {name for names, _ in calls(s) for name in names.split()}
    assert called | ON_THE_HOST == functions | methods


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, x: np.asarray(x),
        lambda xp, x: pd.Series(x),
        lambda xp, x: x + np.arange(3),
        lambda xp, x: np.arange(3) + x,
        lambda xp, x: np.arange(3)[x],
        lambda xp, x: range(x.sum()),
        lambda xp, x: x.__setitem__(slice(None), np.arange(3)),
        lambda xp, x: x.max(initial=0),
        lambda xp, x: xp.concatenate([[0], x]),
        lambda xp, x: xp.lexsort((x, x)),
        lambda xp, x: xp.searchsorted(x, np.int64(1)),
        lambda xp, x: xp.add(x, x, where=x > 0),
        lambda xp, x: xp.add.at(x.astype("uint8"), x, 1),
        lambda xp, x: xp.minimum.at(x * 1.0, x, 1),
    ],
)
def test_the_stand_in_refuses(mistake):
    with pytest.raises(TypeError):
        mistake(strict_cupy.cupy, strict_cupy.cupy.arange(3))
