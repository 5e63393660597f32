"""Clustering coefficients and trusses agree with NetworkX, and with Graphalytics' definition."""

from itertools import permutations

import networkx as nx
import numpy as np
import pytest

from ccl_session import graph
from ccl_session.graph import Graph
from tests.graph import samples
from tests.graph.test_queries import check_same

GRIDS = [(1, 1), (1, 2), (3, 1), (2, 3)]
ON_GPU = pytest.param((2, 2, "gpu"), marks=pytest.mark.gpu)


def graphalytics(reference, vertex):
    neighbours = set(nx.all_neighbors(reference, vertex)) - {vertex}
    linked = [reference.has_edge(*pair) for pair in permutations(neighbours, 2)]
    return np.mean(linked) if linked else 0


def check_clustering(ours, reference):
    by_form = {
        "networkx": nx.clustering(reference),
        "graphalytics": {vertex: graphalytics(reference, vertex) for vertex in reference},
    }
    for form, expected in by_form.items():
        found = graph.clustering(ours, directed_form=form).compute()
        assert len(found) == len(expected)
        assert dict(found.itertuples(index=False)) == pytest.approx(expected, rel=1e-12)


def check_truss(ours, reference, k):
    reference = reference.copy()
    reference.remove_edges_from(list(nx.selfloop_edges(reference)))
    with graph.k_truss(ours, k) as truss:
        check_same(truss, nx.k_truss(reference, k))


@pytest.mark.parametrize("grid", [*GRIDS, ON_GPU], ids=str)
def test_clustering(session, grid):
    two_way = nx.gnp_random_graph(20, 0.4, seed=0, directed=True)
    for reference in samples.social(), nx.compose(samples.web(), nx.relabel_nodes(two_way, hex)):
        with Graph.from_networkx(session(*grid), reference) as ours:
            check_clustering(ours, reference)


@pytest.mark.parametrize("grid", [*GRIDS, ON_GPU], ids=str)
def test_truss(session, grid):
    """The mesh of triangles falls apart from its rim, a few edges at a time."""
    mesh = nx.convert_node_labels_to_integers(nx.triangular_lattice_graph(8, 16), 1000)
    reference = nx.compose_all([samples.social(), mesh, nx.circulant_graph(150, [1, 2, 3])])
    if grid[1] > 1:
        name = str if grid[0] > 1 else lambda vertex: (vertex, "a")
        reference = samples.with_weights(nx.relabel_nodes(reference, name), [-1, 0, 2.5])
    with Graph.from_networkx(session(*grid), reference) as ours:
        for k in (0, 3, 4, 5, 2**70) if grid == (1, 2) else (4,):
            check_truss(ours, reference, k)


@pytest.mark.parametrize("reference", [nx.DiGraph(), nx.empty_graph(2), nx.Graph([(0, 0), (0, 1)])])
def test_ranks_without_edges(session, reference):
    with Graph.from_networkx(session(2, 2), reference) as ours:
        check_clustering(ours, reference)
        if not ours.directed:
            check_truss(ours, reference, 3)


def test_bad_arguments(session):
    with samples.build(session(1), [(0, 1)]) as directed:
        with pytest.raises(ValueError, match="directed_form must be 'networkx' or"):
            graph.clustering(directed, directed_form="ldbc")
        with pytest.raises(ValueError, match="k_truss needs an undirected graph"):
            graph.k_truss(directed, 3)
        with pytest.raises(TypeError, match="k must be an integer"):
            graph.k_truss(directed, 2.5)
