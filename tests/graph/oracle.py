"""Compares each algorithm with NetworkX. A check takes our graph and the same one in NetworkX."""

import math
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ccl_session import graph


def column(result, name):
    """A result's column as a dict by vertex."""
    frame = result if isinstance(result, pd.DataFrame) else result.compute()
    assert frame["vertex"].is_unique
    values = [None if pd.isna(value) else value for value in frame[name].tolist()]
    return dict(zip(frame["vertex"].tolist(), values, strict=True))


def groups(result, name):
    members = {}
    for vertex, label in column(result, name).items():
        members.setdefault(label, set()).add(vertex)
    assert sorted(members) == list(range(len(members)))
    return {frozenset(group) for group in members.values()}


def close_to(expected, tolerance=1e-7):
    return pytest.approx(expected, abs=tolerance)


def busiest(reference):
    return max(reference, key=lambda vertex: len(reference[vertex]))


def without_loops(reference):
    simple = reference.copy()
    simple.remove_edges_from(list(nx.selfloop_edges(simple)))
    return simple


def check_degrees(ours, reference):
    assert (ours.num_vertices, ours.num_edges) == (len(reference), reference.number_of_edges())
    result = graph.degrees(ours).compute()
    names = ["degree", "in_degree", "out_degree"] if reference.is_directed() else ["degree"]
    assert list(result) == ["vertex", *names]
    for name in names:
        assert column(result, name) == dict(getattr(reference, name))


def check_pagerank(ours, reference, personalization=None):
    options = {"personalization": personalization, "max_iter": 500}
    expected = nx.pagerank(reference, tol=1e-13, **options)
    assert column(graph.pagerank(ours, tol=1e-8, **options), "pagerank") == close_to(expected)


def check_paths(result, reference, source, expected, unreachable, weight):
    result = result.compute()
    distance, predecessor = column(result, "distance"), column(result, "predecessor")
    assert distance == pytest.approx(dict.fromkeys(reference, unreachable) | expected)
    tree = nx.DiGraph((before, v) for v, before in predecessor.items() if before is not None)
    tree.add_node(source)
    assert set(tree) == set(expected)
    assert nx.is_arborescence(tree)
    for before, vertex in tree.edges:
        step = reference.edges[before, vertex].get(weight, 1)
        assert distance[before] + step == pytest.approx(distance[vertex])


def check_bfs(ours, reference):
    source = busiest(reference)
    expected = nx.single_source_shortest_path_length(reference, source)
    check_paths(graph.bfs(ours, source), reference, source, expected, None, None)


def check_sssp(ours, reference):
    source = busiest(reference)
    expected = nx.single_source_dijkstra_path_length(reference, source)
    check_paths(graph.sssp(ours, source), reference, source, expected, math.inf, "weight")


def check_components(ours, reference):
    expected = set(map(frozenset, nx.connected_components(reference.to_undirected())))
    assert groups(graph.connected_components(ours), "label") == expected


def check_cores(ours, reference):
    expected = nx.core_number(without_loops(reference))
    assert column(graph.core_number(ours), "core_number") == expected


def check_triangles(ours, reference):
    expected = nx.triangles(reference.to_undirected())
    assert column(graph.triangle_count(ours), "triangle_count") == expected


def check_katz(ours, reference):
    radius = np.abs(np.linalg.eigvals(nx.to_numpy_array(reference))).max()
    alpha = 0.5 / max(radius, 1)
    expected = nx.katz_centrality(reference, alpha, tol=1e-13, weight="weight")
    result = graph.katz_centrality(ours, alpha, tol=1e-9)
    assert column(result, "katz_centrality") == close_to(expected)


def check_eigenvector(ours, reference):
    expected = nx.eigenvector_centrality(reference, 100_000, tol=1e-12, weight="weight")
    result = graph.eigenvector_centrality(ours, tol=1e-8, max_iter=5000)
    assert column(result, "eigenvector_centrality") == close_to(expected, 1e-5)


def check_hits(ours, reference):
    hubs, authorities = nx.hits(reference, max_iter=5000, tol=1e-12)
    result = graph.hits(ours, tol=1e-8, max_iter=5000).compute()
    assert column(result, "hubs") == close_to(hubs, 1e-5)
    assert column(result, "authorities") == close_to(authorities, 1e-5)


_LOUVAIN_SCORES = {}


def check_louvain(ours, reference, resolution=1):
    result, modularity = graph.louvain(ours, resolution=resolution)
    communities = groups(result, "community")
    if not reference.size("weight"):
        assert (len(communities), modularity) == (len(reference), 0)
        return

    def score(partition):
        return nx.community.modularity(reference, partition, resolution=resolution)

    assert modularity == close_to(score(communities), 1e-9)
    # Many tests ask about equal graphs, and NetworkX takes longer than we do.
    key = type(reference), tuple(reference), tuple(reference.edges(data="weight")), resolution
    if key not in _LOUVAIN_SCORES:
        search = partial(nx.community.louvain_communities, reference, resolution=resolution)
        _LOUVAIN_SCORES[key] = np.median([score(search(seed=seed)) for seed in range(5)])
    theirs = _LOUVAIN_SCORES[key]
    assert modularity >= theirs - 0.02 * abs(theirs) - 1e-9


# These have one right answer on any graph.
EXACT = [
    check_degrees,
    check_pagerank,
    check_bfs,
    check_sssp,
    check_components,
    check_cores,
    check_triangles,
    check_katz,
]
# These need a single leading eigenvector.
SPECTRAL = [check_eigenvector, check_hits]
ALL = [*EXACT, *SPECTRAL, check_louvain]
