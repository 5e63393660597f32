"""The algorithms' options, refusals and hard cases."""

import re

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ccl_session import graph
from ccl_session.graph import ConvergenceError, Graph
from tests.graph import oracle, samples
from tests.graph.oracle import close_to, column
from tests.graph.samples import build
from tests.progress import progress_reports

ITERATION = "ccl_session.graph._algorithms.iteration"


@pytest.fixture(scope="module")
def comms(session):
    return session(2, 2)


@pytest.fixture(scope="module")
def alone(session):
    """One rank, on which thousands of steps take little time."""
    return session(1, 1)


@pytest.fixture(scope="module")
def web(comms):
    return Graph.from_networkx(comms, samples.web())


def test_personalized_pagerank(web):
    favoured = {"NA": 3, "page 80": 1, "page 84": 0.5, "7": 0}
    oracle.check_pagerank(web, samples.web(), favoured)
    expected = nx.pagerank(samples.web(), 0.5, favoured, tol=1e-12)
    result = graph.pagerank(web, 0.5, pd.Series(favoured), dtype=np.float32).compute()
    assert result["pagerank"].dtype == "float32"
    assert column(result, "pagerank") == close_to(expected, 1e-6)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e60), ("float64", 1e300)])
def test_pagerank_takes_weights_of_any_size(comms, dtype, scale):
    edges = [(1, 2, 1), (1, 3, 3), (2, 3, 1), (3, 1, 2), (3, 4, 1), (4, 1, 0)]
    reference = nx.DiGraph()
    reference.add_weighted_edges_from(edges)
    factors = {1: scale, 2: 1e-20 / scale, 3: 1, 4: 1}
    ours = build(comms, [(a, b, weight * factors[a]) for a, b, weight in edges])
    expected = nx.pagerank(reference, tol=1e-10)
    assert column(graph.pagerank(ours, dtype=dtype), "pagerank") == close_to(expected, 1e-5)


@pytest.mark.parametrize("check", [oracle.check_hits, oracle.check_eigenvector])
def test_centralities_with_the_smallest_weights(comms, check):
    check(*samples.faint(comms))


def test_louvain_with_the_largest_weights(comms):
    ours = build(comms, [(1, 1, 1e308), (2, 3, 2.5e307)], directed=False)
    result, modularity = graph.louvain(ours)
    assert oracle.groups(result, "community") == {frozenset([1]), frozenset([2, 3])}
    assert modularity == close_to(1 - 0.8**2 - 0.2**2)


def test_zero_tol_runs_exactly_max_iter_steps(web):
    reference = samples.web()
    three_steps = np.linalg.matrix_power(nx.google_matrix(reference), 3).mean(axis=0)
    result = graph.pagerank(web, tol=0, max_iter=3)
    assert column(result, "pagerank") == close_to(dict(zip(reference, three_steps, strict=True)))


@pytest.mark.parametrize("algorithm", [graph.pagerank, graph.eigenvector_centrality, graph.hits])
def test_running_out_of_steps_is_an_error(web, algorithm):
    with pytest.raises(ConvergenceError, match=f"{algorithm.__name__} did not converge.*=2 steps"):
        algorithm(web, max_iter=2)


def advised_alpha(ours, words="alpha must be below", **options):
    """The alpha that Katz's error names, which has to work with the same other options."""
    with pytest.raises(ConvergenceError, match=words) as caught:
        graph.katz_centrality(ours, **options)
    alpha = float(re.search(r"alpha=(\S+) would work", str(caught.value))[1])
    graph.katz_centrality(ours, **options | {"alpha": alpha})
    return alpha


@pytest.mark.parametrize("options", [{"max_iter": 20}, {"alpha": 1e30}, {"alpha": 1e30, "tol": 0}])
def test_divergence_is_an_error(web, options):
    assert advised_alpha(web, **{"alpha": 1, "max_iter": 50} | options) > 0


@pytest.mark.parametrize(
    "reference",
    [
        nx.star_graph(101),
        samples.web(),
        samples.social(),
        samples.with_weights(nx.cycle_graph(9, nx.DiGraph), [-1e200]),
    ],
)
def test_the_advised_alpha_is_near_the_limit(alone, reference):
    limit = 1 / abs(np.linalg.eigvals(nx.to_numpy_array(reference))).max()
    alpha = advised_alpha(Graph.from_networkx(alone, reference), alpha=1.001 * limit)
    assert 0.8 * limit < alpha < limit


def test_katz_near_the_limit_takes_the_steps_it_needs(alone):
    reference = nx.star_graph(100)
    ours, expected = (
        Graph.from_networkx(alone, reference),
        nx.katz_centrality_numpy(reference, 0.0995),
    )
    assert column(graph.katz_centrality(ours, 0.0995), "katz_centrality") == close_to(expected)
    advised_alpha(ours, "needs a greater max_iter", alpha=0.0995, max_iter=1000)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("alpha", [0, 0.9, 0.99])
def test_pagerank_takes_the_steps_that_tol_needs(alone, alpha, dtype):
    reference = nx.star_graph(100)
    expected = nx.pagerank(reference, alpha, max_iter=5000, tol=1e-11)
    result = graph.pagerank(Graph.from_networkx(alone, reference), alpha, dtype=dtype)
    assert column(result, "pagerank") == close_to(expected, 1e-6 if dtype == "float64" else 1e-5)


def test_what_cannot_converge_is_given_up(alone):
    star = Graph.from_networkx(alone, nx.star_graph(100))
    for options in {"alpha": 0.9, "max_iter": 100}, {"alpha": 1, "tol": 0.1}:
        with pytest.raises(ConvergenceError, match="did not converge in max_iter"):
            graph.pagerank(star, **options)
    with pytest.raises(ConvergenceError, match=r"after 1000 steps .* has stopped falling"):
        graph.katz_centrality(star, 0.1)


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        (graph.pagerank, 100),
        (graph.hits, 1000),
        (graph.eigenvector_centrality, 1000),
        (graph.katz_centrality, 1000),
    ],
)
def test_zero_tol_alone_runs_a_fixed_number_of_steps(alone, algorithm, steps):
    ours = build(alone, [(1, 2)])
    reports = progress_reports(alone, ITERATION, lambda: algorithm(ours, tol=0))
    assert reports[-1] == (steps, steps)


@pytest.mark.parametrize("size", [100, 400])
@pytest.mark.parametrize(
    ("algorithm", "name", "norm"),
    [(graph.hits, "hubs", 1), (graph.eigenvector_centrality, "eigenvector_centrality", 2)],
)
def test_a_long_path_converges_in_few_steps(alone, size, algorithm, name, norm):
    ours, results = Graph.from_networkx(alone, nx.path_graph(size)), []
    reports = progress_reports(alone, ITERATION, lambda: results.append(algorithm(ours, tol=1e-9)))
    expected = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    expected /= np.linalg.norm(expected, norm)
    assert column(results[0], name) == close_to(dict(enumerate(expected)), 1e-5)
    assert 1000 < len(reports) < 1000 + 10 * size


def test_a_long_directed_cycle_converges(alone):
    reference = nx.cycle_graph(40, nx.DiGraph)
    reference.add_edge(0, 2)
    result = graph.eigenvector_centrality(Graph.from_networkx(alone, reference))
    expected = nx.eigenvector_centrality_numpy(reference, max_iter=10_000)
    assert column(result, "eigenvector_centrality") == close_to(expected, 1e-5)


def test_normalized_katz_depends_only_on_the_sign_of_beta(web):
    scores = column(graph.katz_centrality(web, 0.01), "katz_centrality")
    negated = column(graph.katz_centrality(web, 0.01, -1e308), "katz_centrality")
    assert negated == close_to({vertex: -score for vertex, score in scores.items()})


def test_katz_without_normalization(web):
    expected = nx.katz_centrality_numpy(samples.web(), 0.01, 2, normalized=False, weight="weight")
    result = graph.katz_centrality(web, 0.01, 2, tol=1e-10, normalized=False)
    assert column(result, "katz_centrality") == close_to(expected)


@pytest.mark.parametrize("weight", [1e-12, 1e12])
def test_eigenvector_of_a_bipartite_graph_at_any_scale(comms, weight):
    star = build(comms, [(0, leaf, weight) for leaf in range(1, 5)], directed=False)
    expected = {0: 0.5**0.5} | dict.fromkeys(range(1, 5), 0.125**0.5)
    result = graph.eigenvector_centrality(star)
    assert column(result, "eigenvector_centrality") == close_to(expected, 1e-5)


@pytest.mark.parametrize("search", [graph.bfs, graph.sssp])
@pytest.mark.parametrize("source", [3, "1", 2**70, 1.5, None])
def test_an_absent_source_is_named(comms, search, source):
    with pytest.raises(ValueError, match=f"source vertex {source!r} is not in the graph"):
        search(build(comms, [(1, 2)]), source)


def test_a_source_of_another_type_is_told_the_type(comms):
    with pytest.raises(ValueError, match=r"vertex 1\.0 is not in the graph, whose IDs are int64"):
        graph.bfs(build(comms, [(1, 2)]), 1.0)


def test_negative_weights_are_refused_where_they_have_no_meaning(comms):
    ours = build(comms, [(1, 2, 1.0), (2, 3, -0.5)])
    for algorithm in lambda g: graph.sssp(g, 1), graph.pagerank, graph.hits, graph.louvain:
        with pytest.raises(ValueError, match=r"negative weight.*edge \(2, 3\) has weight -0.5"):
            algorithm(ours)
    assert column(graph.bfs(ours, 1), "distance") == {1: 0, 2: 1, 3: 2}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"alpha": 1.5}, ValueError, "alpha must be between 0 and 1, not 1.5"),
        ({"tol": float("nan")}, ValueError, "tol must be finite"),
        ({"max_iter": 0}, ValueError, "max_iter must be at least 1"),
        ({"max_iter": 2.5}, TypeError, "max_iter must be an integer"),
        ({"dtype": "int32"}, ValueError, "dtype must be float32 or float64"),
        ({"personalization": {"nobody": 1}}, ValueError, "vertex 'nobody' is not in the graph"),
        ({"personalization": {"NA": -1}}, ValueError, "vertex 'NA' has -1"),
        ({"personalization": {"NA": 0}}, ValueError, "above zero"),
        ({"personalization": pd.Series(1, ["NA", "NA"])}, ValueError, "'NA' more than once"),
        ({"personalization": ["NA"]}, TypeError, "dict or a pandas Series"),
    ],
)
def test_bad_pagerank_arguments_are_named(web, options, error, words):
    with pytest.raises(error, match=words):
        graph.pagerank(web, **options)


def test_equal_paths_of_weight_zero_leave_a_tree_of_predecessors(comms):
    reference = samples.with_weights(nx.complete_graph(9), [0])
    oracle.check_sssp(Graph.from_networkx(comms, reference), reference)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
@pytest.mark.parametrize("weights", [None, [-2, 0, 0.25, 7]])
def test_weighted_degrees(comms, kind, weights):
    reference = kind(samples.social())
    reference = samples.with_weights(reference, weights) if weights else reference
    result = graph.degrees(Graph.from_networkx(comms, reference), weighted=True).compute()
    names = ["degree", "in_degree", "out_degree"] if reference.is_directed() else ["degree"]
    assert list(result) == ["vertex", *names]
    for name in names:
        assert result[name].dtype == "float64"
        assert column(result, name) == dict(getattr(reference, name)(weight="weight"))


def test_louvain_is_seeded(comms):
    ours = Graph.from_edges(comms, graph.rmat_edges(9, 8))
    first, again, other = (
        oracle.groups(graph.louvain(ours, seed=seed)[0], "community") for seed in (1, 1, 2)
    )
    assert first == again != other


def test_results_have_one_row_label_for_each_vertex(web):
    assert graph.degrees(web).compute().index.tolist() == list(range(web.num_vertices))


@pytest.mark.parametrize("reference", [nx.karate_club_graph(), samples.towns(directed=True)])
def test_louvain_reports_every_step_from_the_first_level_on(comms, reference):
    ours = Graph.from_networkx(comms, reference)
    reports = progress_reports(comms, graph.louvain.__module__, lambda: graph.louvain(ours))
    assert len(reports) > 5
    assert reports == [(step + 1, None) for step in range(len(reports))]


@pytest.mark.parametrize(
    ("name", "module", "args"),
    [
        ("bfs", "sssp", [0]),
        ("sssp", "sssp", [0]),
        ("connected_components", "components", []),
        ("core_number", "cores", []),
        ("triangle_count", "triangles", []),
        ("pagerank", "iteration", []),
    ],
)
def test_progress_starts_above_zero_and_rises(comms, name, module, args):
    ours = Graph.from_networkx(comms, nx.lollipop_graph(4, 30))
    reports = progress_reports(
        comms, f"ccl_session.graph._algorithms.{module}", lambda: getattr(graph, name)(ours, *args)
    )
    done = [0, *(done for done, _ in reports)]
    assert len(reports) > 1
    assert done == sorted(set(done))
