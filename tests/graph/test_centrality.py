"""Betweenness, closeness and harmonic centrality give NetworkX's answers."""

import functools
import random

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ccl_session import graph
from ccl_session.graph import Graph, _kernels
from ccl_session.graph._algorithms import distances, sources
from ccl_session.graph._kernels import plain
from tests.graph import samples
from tests.graph.test_scale import calls_and_bytes

CENTRALITIES = (
    graph.betweenness_centrality,
    graph.edge_betweenness_centrality,
    graph.closeness_centrality,
    graph.harmonic_centrality,
)


class Picking(random.Random):
    """Makes NetworkX sample the given vertices."""

    def sample(self, population, k):
        return self.vertices


@functools.cache
def sample(name):
    """A graph with few weights, so that many paths tie."""
    if name == "mesh":
        reference = nx.convert_node_labels_to_integers(nx.grid_2d_graph(16, 3))
    else:
        reference = getattr(samples, name)()
    return samples.with_weights(reference, [0.5, 1, 1.5])


@functools.cache
def from_networkx(name, reference, k=None, vertices=None, weighted=False, **options):
    if weighted:
        options["weight" if "betweenness" in name else "distance"] = "weight"
    if k is not None:
        options |= {"k": len(k), "seed": Picking()}
        options["seed"].vertices = k
    scores = getattr(nx, name)(reference, **options)
    return scores if vertices is None else {vertex: scores[vertex] for vertex in vertices}


def check(function, ours, reference, **options):
    table = function(ours, **options).compute()
    assert table.index.is_monotonic_increasing
    if options.get("vertices") is None:
        assert table.index.tolist() == list(range(len(table)))
    else:
        assert table["vertex"].equals(graph.degrees(ours).compute().loc[table.index, "vertex"])
    hashable = {name: tuple(x) if isinstance(x, list) else x for name, x in options.items()}
    expected = from_networkx(function.__name__, reference, **hashable)
    if "vertex" in table:
        keys = table["vertex"].tolist()
    else:
        edge = tuple if reference.is_directed() else frozenset
        keys = list(map(edge, zip(table["src"].tolist(), table["dst"].tolist(), strict=True)))
        expected = {edge(ends): score for ends, score in expected.items()}
    assert len(keys) == len(expected)
    assert set(keys) == set(expected)
    scores = table[function.__name__.removeprefix("edge_")]
    np.testing.assert_allclose(scores, [expected[key] for key in keys], rtol=1e-10)


def check_all(ours, reference, weighted):
    some, few = tuple(reference)[::3], tuple(reference)[1::20]
    compare = functools.partial(check, ours=ours, reference=reference, weighted=weighted)
    for function in CENTRALITIES:
        compare(function)
    compare(graph.betweenness_centrality, k=some, normalized=False)
    compare(graph.betweenness_centrality, k=few, endpoints=True)
    compare(graph.edge_betweenness_centrality, k=few, normalized=False)
    compare(graph.closeness_centrality, vertices=few, wf_improved=False)
    compare(graph.harmonic_centrality, vertices=few, sources=some)
    compare(graph.harmonic_centrality, vertices=some, sources=few)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("web", (1, 1)),
        ("social", (1, 3)),
        ("mesh", (2, 1)),
        pytest.param("web", (2, 3), marks=pytest.mark.slow),
        pytest.param("social", (2, 2), marks=pytest.mark.cluster),
    ],
)
def test_on_every_grid(session, name, grid, weighted):
    with Graph.from_networkx(session(*grid), sample(name)) as ours:
        check_all(ours, sample(name), weighted)


@pytest.mark.gpu
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["web", "social", "mesh"])
def test_on_four_gpu_ranks(session, name, weighted):
    with Graph.from_networkx(session(2, 2, "gpu"), sample(name)) as ours:
        check_all(ours, sample(name), weighted)


@pytest.mark.slow
def test_in_several_batches_of_plain_kernels(session, monkeypatch):
    monkeypatch.setattr(_kernels, "cpu", plain)
    for bound, value in {"_MAX_CELLS": 1, "_MAX_PAIRS": 3000}.items():
        monkeypatch.setattr(sources, bound, value)
    monkeypatch.setattr(distances, "_MAX_COPIED_EDGES", 2**14)
    reference = sample("web")
    with Graph.from_networkx(session(2, 1), reference) as ours:
        for weighted in False, True:
            for function in CENTRALITIES:
                check(function, ours, reference, weighted=weighted)
            check(function, ours, reference, weighted=weighted, vertices=tuple(reference)[1:])


@pytest.mark.parametrize("copied_edges", [pytest.param(1, marks=pytest.mark.slow), 800, 2**20])
@pytest.mark.parametrize("rounds", [2, 48])
def test_bellman_ford_or_else_searches(session, monkeypatch, rounds, copied_edges):
    monkeypatch.setattr(distances, "_MAX_COPIED_EDGES", copied_edges)
    monkeypatch.setattr(distances, "_MAX_ROUNDS", rounds)
    searches, search = [], distances.Copies.search
    monkeypatch.setattr(distances.Copies, "search", lambda *a: searches.append(1) or search(*a))
    reference = nx.gnm_random_graph(21, 130, seed=3, directed=True)
    reference = samples.with_weights(
        nx.disjoint_union(reference, nx.DiGraph([(0, 1)])), [0.5, 1, 2.5]
    )
    with Graph.from_networkx(session(2, 2), reference) as ours:
        for function in CENTRALITIES:
            check(function, ours, reference, weighted=True)
    assert bool(searches) == (rounds == 2)


@pytest.mark.parametrize(
    "reference",
    [
        pytest.param(nx.DiGraph(), id="no vertices"),
        pytest.param(nx.empty_graph(["a", "b", "c"], nx.DiGraph), id="no edges"),
        pytest.param(nx.Graph([(-1, 2**53 + 1, {"weight": 2})]), id="fewer vertices than ranks"),
        pytest.param(nx.Graph([(2**64 - 1, 2**64 - 1, {"weight": 2})]), id="only a loop"),
    ],
)
def test_degenerate_graphs(session, reference):
    with Graph.from_networkx(session(2, 2), reference) as ours:
        for function in CENTRALITIES:
            check(function, ours, reference)
            if nx.is_weighted(reference):
                check(function, ours, reference, weighted=True)


def test_tuples_as_ids(session):
    reference = nx.grid_2d_graph(2, 3)
    with Graph.from_networkx(session(1, 3), reference) as ours:
        check(graph.edge_betweenness_centrality, ours, reference, k=[(0, 0), (1, 1)])
        scores = graph.edge_betweenness_centrality(ours, 2).compute()
        assert scores[["src", "dst"]].equals(ours.edges().compute())
        scores = graph.closeness_centrality(ours, (0, 1)).compute()
        assert scores.to_numpy().tolist() == [[(0, 1), 5 / 7]]
        table = graph.betweenness_centrality(ours, ours.vertices()).compute()
        found = dict(table.to_numpy().tolist())
        assert found == pytest.approx(nx.betweenness_centrality(reference))


def test_zero_weights(session):
    reference = samples.web()
    with Graph.from_networkx(session(2, 1), reference) as ours:
        check(graph.closeness_centrality, ours, reference, weighted=True)
        check(graph.harmonic_centrality, ours, reference, weighted=True)
        with pytest.raises(ValueError, match="needs positive weights"):
            graph.betweenness_centrality(ours, weighted=True)
        check(graph.betweenness_centrality, ours, reference, k=("NA",))
    with samples.build(session(2, 1), [(0, 0, 0.0), (0, 1, 1.0)]) as ours:
        table = graph.edge_betweenness_centrality(ours, weighted=True).compute()
        assert table.sort_values("dst").to_numpy().tolist() == [[0, 0, 0], [0, 1, 0.5]]


def test_a_seed_samples_the_same_sources_on_any_grid(session):
    def sampled(ours, k, seed):
        """Without other vertices to reach, a source is known by its one edge."""
        table = graph.edge_betweenness_centrality(ours, k, normalized=False, seed=seed).compute()
        table = table[table["betweenness_centrality"] > 0]
        assert np.allclose(table["betweenness_centrality"], 40 / k)
        return frozenset(table["src"])

    edges = [(vertex, vertex ^ 1) for vertex in range(40)]
    with samples.build(session(1), edges) as one, samples.build(session(2, 2), edges) as four:
        drawn = [sampled(one, 20, seed) for seed in range(12)]
        assert {len(vertices) for vertices in drawn} == {20}
        assert len(set(drawn)) == 12
        assert len(frozenset.union(*drawn)) == 40
        assert sampled(four, 20, 3) == drawn[3]
        assert len(sampled(four, 40, 2**70)) == 40


@pytest.mark.slow
@pytest.mark.parametrize("layers", [450, 560])
def test_more_paths_than_a_float_can_count(session, layers):
    """There are 16**layers paths through layers of 16, and one along a chain beside them."""
    ids = 1 + np.arange(layers * 17).reshape(layers, 17)
    wide, chain = ids[:, :16], ids[:, 16]
    tails = np.concatenate([np.zeros(17, int), wide[:-1].repeat(16), chain[:-1]])
    heads = np.concatenate([ids[0], np.tile(wide[1:], 16).ravel(), chain[1:]])
    with Graph.from_edges(session(1), pd.DataFrame({"src": tails, "dst": heads})) as ours:
        table = graph.betweenness_centrality(ours, [0], normalized=False).compute()
    scores = table.sort_values("vertex")["betweenness_centrality"].to_numpy()
    assert np.isnan(scores[0])
    later_layers = np.arange(layers)[::-1].repeat(17)
    np.testing.assert_allclose(scores[1:], later_layers * ids.size, rtol=1e-10)


@pytest.mark.slow
def test_sources_share_their_rounds_and_send_only_frontiers(session):
    comms = session(2, 2)
    with Graph.from_networkx(comms, nx.cycle_graph(24)) as ours:

        def traffic(k):
            work = functools.partial(graph.betweenness_centrality, ours, k)
            return sum(calls_and_bytes(comms, work).values())

        (calls, size), (all_calls, _) = traffic([0]), traffic(range(24))
    assert all_calls == calls
    assert size < 24 * calls


def test_bad_arguments(session):
    with samples.build(session(2, 1), [(1, 2, 1.0), (2, 3, -1.0)]) as ours:
        for k, error, message in [
            (0, ValueError, "k must be between 1 and 3"),
            (4, ValueError, "k must be between 1 and 3"),
            (1.5, TypeError, "k must be a number of sources or a collection of IDs"),
            (True, TypeError, "k must be a number of sources"),
            ("12", TypeError, "k must be a number of sources"),
            ([], ValueError, "at least one vertex"),
            ([1, 9], ValueError, "vertex 9 is not in the graph"),
            ([1, "a"], ValueError, "vertex 'a' is not in the graph"),
        ]:
            with pytest.raises(error, match=message):
                graph.betweenness_centrality(ours, k)
        with pytest.raises(ValueError, match="vertex 9 is not in the graph"):
            graph.closeness_centrality(ours, 9)
        for function in CENTRALITIES:
            with pytest.raises(ValueError, match=f"{function.__name__} takes no negative weight"):
                function(ours, weighted=True)
            with pytest.raises(TypeError, match="weighted must be True or False"):
                function(ours, weighted="weight")
        repeated = graph.harmonic_centrality(ours, np.array([3, 3]), sources=pd.Series([1, 1]))
        assert repeated.compute().to_numpy().tolist() == [[3, 0.5]]
        assert graph.harmonic_centrality(ours, []).compute().empty
