"""The NetworkX backend. ``make test-networkx`` runs NetworkX's own tests on it as well."""

import copy
import gc
import inspect
import math
import pickle
import random
import subprocess
import sys
import weakref
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path

import networkx as nx
import pandas as pd
import pytest

from _ccl_session_networkx import get_info
from ccl_session import Comms, SessionClosedError, graph
from ccl_session._networkx import backend, sessions
from ccl_session._networkx.converted import ConvertedGraph
from ccl_session._networkx.registry import FUNCTIONS
from ccl_session.session.client import live
from tests.threads import ThreadComms

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Note. conversions to backend graphs"),
]

OURS = {"backend": "ccl_session"}
NX = {name: ChainMap(*map(vars, [nx, nx.community, nx.dag]))[name] for name in FUNCTIONS}
RANDOM = {"louvain_communities", "leiden_communities"}
UNORDERED = {"strongly_connected_components", "kosaraju_strongly_connected_components"}
#: Their choice among equally short paths need not be NetworkX's.
ANY_PATH = {name for name in NX if "bellman" in name or "bidirectional" in name} | {"shortest_path"}


@pytest.fixture
def comms(session):
    with nx.config.backends.ccl_session(comms=session(1, 2)):
        yield session(1, 2)


@pytest.fixture
def sent(monkeypatch):
    """Weak references to the graphs that were sent to the ranks."""
    graphs, send = [], ConvertedGraph._send

    def record(*args):
        graphs.append(weakref.ref(g := send(*args)))
        return g

    monkeypatch.setattr(ConvertedGraph, "_send", record)
    return graphs


def sample(kind, seed=1, size=6, ties=False):
    """A graph with a cycle through all nodes, which are of several types and in no order."""
    draw = random.Random(seed)
    nodes = [(0, 1), "a", 2.5, frozenset([1]), *range(3, size)][:size]
    draw.shuffle(nodes)
    G = kind(name="sample")
    pairs = [*nx.utils.pairwise(nodes, cyclic=True), nodes[:3:2]]
    pairs += [draw.sample(nodes, 2) for _ in range(size)]
    for u, v in draw.sample(pairs, len(pairs)):
        G.add_edge(u, v, weight=draw.randint(1, 2) if ties else draw.uniform(1, 2), colour="red")
    return G


def arguments(name, G, **options):
    """Those of the options that the function takes, and what else it must have."""
    first, *_, last = nodes = list(G)
    values = {"source": first, "target": last, "n": first, "sources": [first, nodes[1]]}
    values |= {"k": 2, "distance": 1, "communities": [nodes[:2], nodes[2:]]}
    parameters = inspect.signature(FUNCTIONS[name].run).parameters
    needed = {key for key, parameter in parameters.items() if parameter.default is parameter.empty}
    chosen = {key: value for key, value in options.items() if key in parameters}
    return chosen | {key: values[key] for key in needed - {"G"}}


def outcome(name, G, **kwargs):
    try:
        result = NX[name](G, **kwargs)
        result = list(result) if isinstance(result, Iterator) else result
    except (nx.NetworkXException, ArithmeticError, KeyError, ValueError) as error:
        return type(error)
    return set(map(frozenset, result)) if name in UNORDERED else result


def same(ours, theirs):
    if isinstance(theirs, nx.Graph):
        return type(ours) is type(theirs) and nx.utils.graphs_equal(ours, theirs)
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(same(ours[k], theirs[k]) for k in theirs)
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(theirs, float):
        return math.isclose(ours, theirs, abs_tol=1e-9) or (math.isnan(ours) and math.isnan(theirs))
    return ours == theirs


def differences(names, G, **options):
    """Return the functions that disagree with NetworkX, and those that decline."""
    wrong, declined = [], set()
    for name in sorted(names):
        kwargs = arguments(name, G, **options)
        if backend.can_run(name, [G], kwargs) is not True:
            declined.add(name)
        elif not same(outcome(name, G, **kwargs, **OURS), outcome(name, G, **kwargs)):
            wrong.append(name)
    return wrong, declined


def test_the_functions_have_networkx_signatures_and_are_announced():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in found if not p.name.startswith("backend")]

    for name, function in FUNCTIONS.items():
        assert parameters(function.run) == parameters(NX[name]), name
    assert set(get_info()["functions"]) == set(FUNCTIONS)
    assert nx.utils.backends.backend_info["ccl_session"] == get_info()


def test_networkx_imports_only_the_description():
    code = "import sys, networkx; print(*sys.modules)"
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert "_ccl_session_networkx" in output.split()
    assert {"ccl_session", "dask", "numpy"}.isdisjoint(output.split())


def test_every_function_agrees_with_networkx(comms):
    names = set(NX) - RANDOM
    weighted = {"weight": "weight", "distance": "weight"}
    assert differences(names, sample(nx.DiGraph, size=4), **weighted) == (
        [],
        {"clustering", "average_clustering", "transitivity", "k_corona"},
    )
    names = {name for name in names - ANY_PATH if not name.startswith("all_pairs")}
    assert differences(names, sample(nx.Graph, ties=True), cutoff=2.5) == ([], {"has_cycle"})


def test_parallel_edges_and_loops(comms):
    G = sample(nx.MultiGraph)
    G.add_edges_from([("a", "a"), ("a", "a"), ("a", 3), ("a", 3)])
    names = {"pagerank", "degree_centrality", "single_source_dijkstra", "modularity"}
    assert differences(names, G, weight="weight") == ([], set())
    assert differences({"pagerank", "hits", "triangles"}, G, weight=None) == ([], set())


def test_betweenness_draws_the_sources_of_networkx(comms):
    names = {"betweenness_centrality", "edge_betweenness_centrality"}
    assert differences(names, sample(nx.Graph, size=12), k=4, seed=5) == ([], set())


@pytest.mark.parametrize("name", ["pagerank", "katz_centrality", "eigenvector_centrality"])
def test_an_iteration_fails_exactly_where_networkx_does(comms, name):
    G = sample(nx.Graph)
    failure = nx.PowerIterationFailedConvergence
    needed = next(steps for steps in range(100) if outcome(name, G, max_iter=steps) is not failure)
    for options in [{"max_iter": needed}, {"max_iter": needed - 1}, {"tol": 0}]:
        assert differences([name], G, **options) == ([], set())


def test_a_strong_component_comes_after_those_that_it_reaches(comms):
    G = nx.DiGraph([(0, 1), (1, 0), (1, 3), (2, 4), (3, 2), (0, 4)])
    assert list(nx.strongly_connected_components(G, **OURS)) == [{4}, {2}, {3}, {0, 1}]


def test_communities(comms):
    G = nx.relabel_nodes(nx.barbell_graph(4, 0), str)
    for name in RANDOM:
        assert NX[name](G, **OURS) == [set("0123"), set("4567")]


@pytest.mark.parametrize(
    ("name", "weight", "options", "reason"),
    [
        ("pagerank", 1, {"dangling": {0: 1}}, "dangling"),
        ("pagerank", 1, {"colour": 1}, "unexpected keyword"),
        ("pagerank", -1, {}, "negative"),
        ("pagerank", "heavy", {}, "finite numbers"),
        ("pagerank", math.inf, {}, "finite numbers"),
        ("single_source_dijkstra", 2**53 + 1, {"source": 0}, "exactly"),
        ("single_source_dijkstra", 1, {"source": 0, "weight": min}, "function"),
        ("betweenness_centrality", 0, {"weight": "weight"}, "zero"),
        ("louvain_communities", 1, {"seed": 1}, "seed"),
    ],
)
def test_declined_arguments(comms, name, weight, options, reason):
    G = nx.Graph([(0, 1, {"weight": weight})])
    assert reason in backend.can_run(name, [G], options)
    with pytest.raises(NotImplementedError, match="for the given arguments"):
        NX[name](G, **options, **OURS)


def test_a_graph_is_sent_once_until_it_changes(comms, sent):
    G = nx.path_graph(4)
    view = G.subgraph([0, 3])
    nx.pagerank(G, **OURS)
    assert nx.is_connected(G, **OURS)
    nx.pagerank(G, weight="other", **OURS)
    assert len(sent) == 1
    assert not nx.is_connected(view, **OURS)

    for duplicate in pickle.loads(pickle.dumps(G)), copy.deepcopy(G):
        assert nx.is_connected(duplicate, **OURS)
    assert b"_networkx.converted" not in pickle.dumps(G)

    G.add_edge(0, 3)
    assert sent[0]() is None
    assert not nx.is_tree(G, **OURS)
    assert nx.is_connected(view, **OURS)


def test_a_cached_graph_follows_the_session(comms):
    G = nx.path_graph(3)
    with ThreadComms(1) as other, nx.config.backends.ccl_session(comms=other):
        assert nx.is_connected(G, **OURS)
        other.destroy()
        with pytest.raises(SessionClosedError, match=r"ccl_session\.comms is closed"):
            nx.is_connected(G, **OURS)
    assert nx.is_connected(G, **OURS)
    with nx.config.backends.ccl_session(comms="tcp"), pytest.raises(TypeError, match="not str"):
        nx.is_connected(G, **OURS)


def test_without_a_session(monkeypatch):
    monkeypatch.setattr(live, "_formed", weakref.WeakValueDictionary())
    with pytest.raises(SessionClosedError, match=r"Comms\(client\)\.init\(\)"):
        nx.connected_components(nx.path_graph(2), **OURS)
    with nx.config.backend_priority(algos=["ccl_session"]):
        assert nx.is_connected(nx.path_graph(2))


def test_the_newest_live_session_is_used(client):
    G, workers = nx.path_graph(3), sorted(client.nthreads())[:2]
    with Comms(client, backend="tcp").init(workers) as older:
        newer = Comms(client, backend="tcp")
        assert sessions.find() is older
        newer.init(workers)
        assert sessions.find() is newer
        del newer
        gc.collect()
        assert sessions.find() is older
        assert nx.is_tree(G, **OURS)
        older.recover()
        assert nx.is_tree(G, **OURS)
    assert sessions.find() is not older


def test_our_own_graph_stays_on_the_ranks(session, monkeypatch):
    G = sample(nx.DiGraph)
    g = graph.Graph.from_networkx(session(1, 2), G)
    monkeypatch.delattr(graph.Graph, "edges")
    monkeypatch.delattr(graph.Graph, "to_networkx")
    for name, options in [
        ("pagerank", {"personalization": {(0, 1): 1, "absent": 1}}),
        ("pagerank", {"weight": None}),
        ("shortest_path", {"target": (0, 1), "weight": "weight"}),
        ("single_source_shortest_path_length", {"source": "absent"}),
        ("edge_betweenness_centrality", {"weight": "weight"}),
        ("is_directed_acyclic_graph", {}),
    ]:
        assert same(outcome(name, g, **options, **OURS), outcome(name, G, **options)), name
    ego = nx.ego_graph(g, "a", **OURS)
    assert isinstance(ego, graph.Graph)
    assert ego.num_edges == nx.ego_graph(G, "a").number_of_edges()


def test_networkx_dispatches_on_our_own_graph(session):
    g = graph.Graph.from_networkx(session(1, 2), nx.lollipop_graph(3, 2))
    assert nx.triangles(g) == {0: 1, 1: 1, 2: 1, 3: 0, 4: 0}
    assert nx.k_core(g).num_vertices == 3
    with pytest.raises(nx.NetworkXNotImplemented, match="undirected"):
        nx.is_strongly_connected(g)
    with pytest.raises(NotImplementedError, match="diameter"):
        nx.diameter(g)
    with nx.config(fallback_to_nx=True):
        assert nx.diameter(g) == 3
    with pytest.raises(TypeError, match="must be a NetworkX graph"):
        graph.Graph.from_networkx(g.comms, g)


def test_our_own_graph_has_one_name_for_its_weights(session):
    edges = pd.DataFrame({"src": [0, 1, 0], "dst": [1, 2, 2], "km": [1, 1, 5.0]})
    g = graph.Graph.from_edges(session(1, 2), edges, weight="km")
    assert nx.dijkstra_path(g, 0, 2) == [0, 1, 2]
    with pytest.raises(ValueError, match="no edge attribute 'km': its weights are 'weight'"):
        nx.dijkstra_path(g, 0, 2, weight="km")


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("betweenness_centrality", [1.0, 1.0, 1e-17]),
        ("edge_betweenness_centrality", [1.0, 1.0, 1e-17]),
        ("wiener_index", [7e306] * 11),
    ],
)
def test_weights_beyond_float64_are_left_to_networkx(comms, name, weights):
    G = nx.Graph((n, n + 1, {"weight": weight}) for n, weight in enumerate(weights))
    expected = NX[name](G, weight="weight")
    with pytest.raises(NotImplementedError):
        NX[name](G, weight="weight", **OURS)
    with nx.config.backend_priority(algos=["ccl_session"]):
        assert NX[name](G, weight="weight") == expected
