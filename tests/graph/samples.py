"""NetworkX graphs to test on, and ways to look at what the ranks hold."""

import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd

from ccl_session.graph import Graph

GRIDS = [(1, 1), (2, 1), (1, 3), (2, 2), (2, 3)]


def with_weights(reference, choices, seed=0):
    random = np.random.default_rng(seed)
    for _, _, attributes in reference.edges(data=True):
        attributes["weight"] = float(random.choice(choices))
    return reference


def web():
    """Directed and weighted, with string IDs, loops, dangling and isolated vertices."""
    reference = nx.gnm_random_graph(80, 400, seed=1, directed=True)
    reference.add_edges_from([(3, 3), (7, 7), (5, 80), (81, 6), (82, 83)])
    reference.add_nodes_from([84, 85])
    names = {0: "", 1: "NA", 2: "007", 3: "7", 4: "größe", 5: "x" * 3000, 6: "a\0b", 7: "a\0c"}
    reference = nx.relabel_nodes(reference, lambda vertex: names.get(vertex, f"page {vertex}"))
    return with_weights(reference, [0, 0.1, 1, 2.5, 7])


def social():
    """Undirected and skewed, with loops, several components and IDs that a float would round."""
    parts = nx.powerlaw_cluster_graph(90, 4, 0.6, seed=2), nx.path_graph(4), nx.empty_graph(2)
    reference = nx.disjoint_union_all(parts)
    reference.add_edges_from([(0, 0), (50, 50), (95, 95)])
    extremes = {0: -1, 1: -(2**63), 2: 2**63 - 1, 3: 0}
    return nx.relabel_nodes(reference, lambda vertex: extremes.get(vertex, 2**53 + vertex))


def roads():
    """A weighted mesh whose neighbours have close IDs, so that ranks own ranges of them."""
    reference = nx.convert_node_labels_to_integers(nx.grid_2d_graph(40, 6), -100)
    return with_weights(reference, [0, 0.1, 1, 2.5, 70])


def comet():
    """A directed clique with a long tail: a search begins by pulling, and ends by pushing."""
    reference = nx.complete_graph(20, nx.DiGraph)
    nx.add_path(reference, [0, *(20 + np.random.default_rng(4).permutation(50)).tolist()])
    return reference


def towns(directed):
    """Weighted communities."""
    reference = nx.planted_partition_graph(10, 30, 0.4, 0.03, seed=3, directed=directed)
    reference.add_edge(0, 0)
    return with_weights(reference, [0.3, 1, 1.7])


def frame(edges, columns=("src", "dst", "weight")):
    return pd.DataFrame(edges, columns=columns[: len(edges[0])])


def build(comms, edges, **options):
    weight = "weight" if len(edges[0]) == 3 else None
    return Graph.from_edges(comms, frame(edges), weight=weight, **options)


def lazy(table, partitions=5):
    return dd.from_pandas(table, npartitions=partitions, sort=False)


def faint(comms):
    """A graph whose weights are a few times the smallest float, and its like with whole ones."""
    edges = [(1, 2, 1), (1, 3, 3), (2, 3, 1), (3, 1, 2), (3, 4, 1), (4, 1, 5)]
    reference = nx.DiGraph()
    reference.add_weighted_edges_from(edges)
    return build(comms, [(a, b, weight * 5e-324) for a, b, weight in edges]), reference


def state_keys(handle):
    return set(handle.state)


def stored_parts(handle, other_keys):
    return [value for key, value in handle.state.items() if key not in other_keys]
