"""Leiden, ECG, label propagation and modularity, and the limits on Louvain's search."""

from collections import Counter
from dataclasses import replace
from datetime import date
from itertools import product
from uuid import UUID

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ccl_session import graph
from ccl_session._common.arrays import to_host
from ccl_session.graph import Graph, _kernels
from ccl_session.graph._algorithms.louvain import local_moving, multilevel
from ccl_session.graph._kernels import plain
from ccl_session.graph._kernels.arrays import pack_keys
from ccl_session.graph._kernels.block import Communities
from tests.graph import oracle, samples
from tests.graph.oracle import close_to, column, groups
from tests.graph.test_gpu import nothing_on_the_host
from tests.graph.test_kernels import (
    assert_same,
    both_weightings,
    check,
    form,  # noqa: F401
    in_order,
    make_block,
)
from tests.progress import progress_reports


def score(reference, communities, resolution=1):
    if not reference.size("weight"):
        return 0
    return nx.community.modularity(reference, communities, resolution=resolution)


def disconnected(reference, communities):
    undirected = nx.Graph(reference.edges)
    return [
        group
        for group in communities
        if len(group) > 1 and not nx.is_connected(undirected.subgraph(group))
    ]


def check_leiden(ours, reference, resolution=1):
    result, modularity = graph.leiden(ours, resolution=resolution)
    communities = groups(result, "community")
    assert modularity == close_to(score(reference, communities, resolution), 1e-9)
    assert not disconnected(reference, communities)
    if reference.size("weight"):
        theirs = nx.community.louvain_communities(reference, resolution=resolution, seed=0)
        assert modularity >= 0.98 * score(reference, theirs, resolution) - 1e-9


def networkx_ecg(reference, runs, min_weight=0.05):
    voters = [next(nx.community.louvain_partitions(reference, seed=seed)) for seed in range(runs)]
    labels = [{v: i for i, group in enumerate(voter) for v in group} for voter in voters]
    voted = reference.copy()
    for a, b, edge in voted.edges(data=True):
        share = sum(label[a] == label[b] for label in labels) / runs
        edge["weight"] = edge.get("weight", 1) * (min_weight + (1 - min_weight) * share)
    return nx.community.louvain_communities(voted, seed=0)


def check_ecg(ours, reference):
    result, modularity = graph.ecg(ours, ensemble_size=3)
    assert modularity == close_to(score(reference, groups(result, "community")), 1e-9)
    if reference.size("weight"):
        assert modularity >= 0.9 * score(reference, networkx_ecg(reference, 3)) - 1e-9


def cdlp(reference, steps):
    simple = oracle.without_loops(reference)
    labels = {vertex: vertex for vertex in simple}
    for _ in range(steps):
        votes = {v: Counter(labels[u] for u in nx.all_neighbors(simple, v)) for v in simple}
        labels = {
            vertex: min(counts, key=lambda label: (-counts[label], label), default=labels[vertex])
            for vertex, counts in votes.items()
        }
    return labels


def check_label_propagation(ours, reference, steps=(2, 10)):
    for count in steps:
        result = graph.label_propagation(ours, max_iter=count).compute()
        assert column(result, "label") == cdlp(reference, count)
        assert result["label"].dtype == result["vertex"].dtype


def check_modularity(ours, reference):
    names = {vertex: f"group {i % 7 // 2}" for i, vertex in enumerate(reference)}
    expected = score(reference, nx.utils.groups(names).values(), 0.7)
    assert graph.modularity(ours, names, resolution=0.7) == close_to(expected, 1e-12)


def any_objects():
    """IDs that have no order, two of which no copy equals."""
    ids = [object(), object(), "a", "b", 3, (1, "c"), (1, 2, 3), UUID(int=5), 2.5, date(2020, 1, 1)]
    return nx.relabel_nodes(nx.ring_of_cliques(2, 5), dict(enumerate(ids)))


CHECKS = check_leiden, check_ecg, check_label_propagation, check_modularity


@pytest.mark.parametrize(
    ("make", "grid"),
    [
        (samples.web, (1, 1)),
        (samples.social, (2, 1)),
        (samples.roads, (3, 1)),
        pytest.param(samples.web, (2, 3), marks=pytest.mark.slow),
        pytest.param(lambda: nx.empty_graph(["a", "b", "c"], nx.DiGraph), (2, 1), id="no edges"),
        pytest.param(lambda: nx.DiGraph([(-1, 2**53 + 1)]), (2, 2), id="fewer vertices than ranks"),
        pytest.param(lambda: nx.Graph([(2**64 - 1,) * 2]), (2, 1), id="only a loop"),
        pytest.param(nx.Graph, (2, 1), id="no vertices"),
        pytest.param(lambda: nx.grid_2d_graph(range(-2, 3), range(253, 259)), (1, 2), id="tuples"),
    ],
)
def test_against_networkx(session, make, grid):
    reference = make()
    with Graph.from_networkx(session(*grid), reference) as ours:
        for check_one in CHECKS:
            check_one(ours, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [samples.web, samples.social, lambda: samples.towns(True)])
def test_on_four_gpu_ranks(session, make):
    reference = make()
    with nothing_on_the_host(session(2, 2, "gpu")) as comms:
        with Graph.from_networkx(comms, reference) as ours:
            for check_one in CHECKS:
                check_one(ours, reference)


@pytest.mark.parametrize(
    ("directed", "replicated", "kernels"), [(False, 0, plain), (True, 2**10, _kernels.cpu)]
)
def test_leiden_across_ranks(session, monkeypatch, directed, replicated, kernels):
    monkeypatch.setattr(multilevel, "_MAX_REPLICATED_EDGES", replicated)
    monkeypatch.setattr(_kernels, "cpu", kernels)
    reference = samples.towns(directed)
    with Graph.from_networkx(session(2, 1), reference) as ours:
        check_leiden(ours, reference, 1 + directed)


def test_leiden_is_connected_where_louvain_is_not(session, monkeypatch):
    """With two batches, many neighbours move at once."""
    monkeypatch.setattr(multilevel, "_MAX_REPLICATED_EDGES", 0)
    monkeypatch.setattr(local_moving, "_BATCHES", 2)
    reference = nx.barabasi_albert_graph(1500, 2, seed=0)
    with Graph.from_networkx(session(2, 1), reference) as ours:
        assert disconnected(reference, groups(graph.louvain(ours, max_level=1)[0], "community"))
        limits = {}, {"max_level": 1}, {"max_iter": 1, "n_iterations": 1}
        for replicated, options in product([0, 2**16], limits):
            monkeypatch.setattr(multilevel, "_MAX_REPLICATED_EDGES", replicated)
            result, modularity = graph.leiden(ours, **options)
            assert modularity > 0.3
            assert not disconnected(reference, groups(result, "community"))


@pytest.fixture(scope="module")
def mesh(session):
    with Graph.from_networkx(session(2, 1), nx.Graph(samples.roads().edges)) as ours:
        yield ours


@pytest.mark.parametrize("search", [graph.louvain, graph.leiden])
def test_more_levels_give_fewer_communities(mesh, search):
    counts = [len(groups(search(mesh, max_level=n)[0], "community")) for n in (1, 2, None)]
    assert counts[0] > counts[1] > counts[2]


def test_max_iter_limits_the_sweeps(mesh, monkeypatch):
    monkeypatch.setattr(multilevel, "_MAX_REPLICATED_EDGES", 0)
    for sweeps in 1, 2:
        reports = progress_reports(
            mesh.comms,
            graph.louvain.__module__,
            lambda sweeps=sweeps: graph.louvain(mesh, max_level=1, max_iter=sweeps),
        )
        assert len(reports) == sweeps


def test_leiden_is_seeded_and_gains_by_iterating(mesh):
    once, again, other = (graph.leiden(mesh, seed=seed, n_iterations=1) for seed in (1, 1, 2))
    assert column(once[0], "community") == column(again[0], "community")
    assert groups(once[0], "community") != groups(other[0], "community")
    assert graph.leiden(mesh, seed=1, n_iterations=4)[1] > once[1]


def test_ecg_finds_the_small_communities_that_louvain_merges(session):
    with Graph.from_networkx(session(1, 1), nx.ring_of_cliques(40, 4)) as ours:
        cliques = {frozenset(range(first, first + 4)) for first in range(0, 160, 4)}
        assert groups(graph.ecg(ours)[0], "community") == cliques
        assert len(groups(graph.ecg(ours, min_weight=1)[0], "community")) < 30


def test_labels_that_alternate_for_ever(session):
    reference = nx.star_graph(3)
    with Graph.from_networkx(session(2, 1), reference) as ours:
        check_label_propagation(ours, reference, range(6))
        late = graph.label_propagation(ours, max_iter=10**12 + 1)
        assert column(late, "label") == cdlp(reference, 5)


def test_modularity_takes_every_form_of_communities(session):
    reference = nx.karate_club_graph()
    reference.add_weighted_edges_from([(0, 0, 3), (0, 33, -2)])
    clubs = pd.Series(dict(reference.nodes(data="club")), name="index")
    table = pd.DataFrame({"community": clubs, "vertex": clubs.index, "label": 0})[::-1]
    sets = list(nx.utils.groups(clubs.to_dict()).values())
    labels = pd.DataFrame({"vertex": clubs.index.astype("uint8"), "label": pd.Categorical(clubs)})
    with Graph.from_networkx(session(2, 1), reference) as ours:
        for given in table, samples.lazy(table), clubs, samples.lazy(clubs), iter(sets), labels:
            assert graph.modularity(ours, given) == close_to(score(reference, sets), 1e-12)
        by_vertex = table.set_index("vertex")["community"]
        assert graph.modularity(ours, by_vertex) == close_to(score(reference, sets), 1e-12)
        for column_alone in table["community"], samples.lazy(labels)["label"]:
            with pytest.raises(ValueError, match="pass the whole frame"):
                graph.modularity(ours, column_alone)


@pytest.mark.cluster
def test_ids_of_any_class(session):
    reference = any_objects()
    cliques = {frozenset(list(reference)[:5]), frozenset(list(reference)[5:])}
    with Graph.from_networkx(session(2, 2), reference) as ours:
        assert groups(graph.leiden(ours)[0], "community") == cliques
        labels = graph.label_propagation(ours)
        assert set(map(frozenset, nx.utils.groups(column(labels, "label")).values())) == cliques
        for given in labels, labels.compute(), column(labels, "label"), cliques:
            assert graph.modularity(ours, given) == close_to(score(reference, cliques))


def test_the_smallest_and_largest_weights(session):
    comms = session(2, 1)
    ours, reference = samples.faint(comms)
    check_modularity(ours, reference)
    check_ecg(ours, reference)
    ours = samples.build(comms, [(1, 1, 1e308), (2, 3, 2.5e307)], directed=False)
    assert graph.modularity(ours, [[1], [2, 3]]) == close_to(1 - 0.8**2 - 0.2**2)


def test_bad_arguments_are_named(session):
    ours = samples.build(session(2, 1), [(1, 2, 1), (2, 3, -1)])
    for communities, error, message in [
        ({1: 0, 2: 0}, ValueError, "vertex 3 is given no community"),
        ({1: 0, 2: None, 3: 0}, ValueError, "vertex 2 is given no community"),
        ([{1, 2}, {2, 3}], ValueError, "vertex 2 is given more than one community"),
        ([{1, 2, 3, 4}], ValueError, "vertex 4 is not in the graph"),
        ([{1, 2, "3"}], ValueError, "vertex '3' is not in the graph, whose IDs are int64"),
        (pd.DataFrame({"vertex": [1]}), ValueError, "needs the columns"),
        ([0, 0, 1], TypeError, "not list of int"),
        (None, TypeError, "not NoneType$"),
    ]:
        with pytest.raises(error, match=message):
            graph.modularity(ours, communities)
    for function, name, value in [
        (graph.louvain, "max_iter", 0),
        (graph.louvain, "max_level", 0),
        (graph.leiden, "n_iterations", 0),
        (graph.ecg, "min_weight", 2),
        (graph.ecg, "ensemble_size", 0),
        (graph.label_propagation, "max_iter", -1),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            function(ours, **{name: value})
    for function in graph.leiden, graph.ecg:
        with pytest.raises(ValueError, match=f"{function.__name__} takes no negative weight"):
            function(ours)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["skewed", "stars", "no edges"])
def test_the_kernels(form, kind):  # noqa: F811
    block = make_block(kind, form.is_large)
    random, size = np.random.default_rng(8), block.width
    labels, bounds = (random.integers(0, n, size).astype("int32") for n in (size // 3 + 1, 3))
    check(
        form, "commonest_labels", replace(block, weights=None, indptr=block.indptr[1:]), labels, 1
    )

    def merged_rows(kernels, put, block):
        rows, columns = put(1 + labels.astype("int64")), put(2 + bounds.astype("int64"))
        merged = kernels.merge_rows(put(block), rows, columns, slice(1, size + 2), size + 5)
        keys = pack_keys(merged.majors(), merged.indices)
        return to_host(merged.indptr), in_order((keys, merged.weights))

    for one in both_weightings(block):
        assert_same(merged_rows(form.kernels, form.put, one), merged_rows(plain, lambda x: x, one))

    def bounded_moves(kernels, put):
        strengths = np.ones((size, 2))
        arrays = np.arange(size, dtype="int32"), strengths, strengths, np.zeros(size, "uint8")
        state = Communities(*map(put, arrays), first=0, penalty=1 / 70, scale=1000.0)
        moves, gain = kernels.best_moves(put(block), state, put(bounds))(state.labels)
        assert not state.disturbed.any()
        assert (bounds[to_host(moves[:, 0])] == bounds[to_host(moves[:, 1])]).all()
        return gain, in_order(moves.T)

    assert_same(bounded_moves(form.kernels, form.put), bounded_moves(plain, lambda value: value))
