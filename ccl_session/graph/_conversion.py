"""Bringing a whole graph to the client, as a SciPy matrix or a NetworkX graph."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session.graph._partition.ids import IdType
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._proxy import GraphProxy
from ccl_session.graph._queries import EdgeRows, edge_rows


def to_scipy(proxy: GraphProxy, order: pd.Series | None = None) -> scipy.sparse.csr_array:
    """Return the adjacency matrix. ``order`` has the IDs of all vertices, if it is given."""
    if order is not None:
        converted = proxy.info.id_type.convert(order)
        for vertex in order[converted.duplicated().to_numpy()]:
            raise ValueError(f"vertices names vertex {vertex!r} more than once")
        order = converted
    ids, rows, columns, weights = _gather(proxy, order)
    weights = np.ones(len(rows)) if weights is None else weights
    if not proxy.spec.directed:
        back = rows != columns
        rows, columns = np.append(rows, columns[back]), np.append(columns, rows[back])
        weights = np.append(weights, weights[back])
    return scipy.sparse.csr_array((weights, (rows, columns)), shape=(len(ids), len(ids)))


def to_networkx(proxy: GraphProxy) -> Any:
    import networkx as nx  # It is not a dependency.

    ids, sources, targets, weights = _gather(proxy, None)
    nodes, order = proxy.info.id_type.to_objects(ids), np.lexsort((targets, sources))
    ends = nodes[sources[order]], nodes[targets[order]]
    graph = nx.DiGraph() if proxy.spec.directed else nx.Graph()
    # With attributes, so that a node which is a pair is not taken for a node and its attributes.
    graph.add_nodes_from((node, {}) for node in nodes)
    if weights is None:
        graph.add_edges_from(zip(*ends, strict=True))
    else:
        graph.add_weighted_edges_from(zip(*ends, weights[order].tolist(), strict=True))
    return graph


def _gather(proxy: GraphProxy, order: pd.Series | None) -> EdgeRows:
    """Return all edges, with all IDs in the given order, or else in ascending order."""
    owned, parts = zip(*proxy.gather("gather-graph", _own_share), strict=True)
    ids = _ascending(proxy.info.id_type, pd.concat(owned)) if order is None else order
    index, sources, targets = pd.Index(ids), [], []
    for part in parts:
        positions = index.get_indexer(part.ids)
        sources.append(positions[part.sources])
        targets.append(positions[part.targets])
    weights = np.concatenate([part.weights for part in parts]) if proxy.spec.weighted else None
    return EdgeRows(ids, np.concatenate(sources), np.concatenate(targets), weights)


def _ascending(id_type: IdType, ids: pd.Series) -> pd.Series:
    """Sort IDs as Python does. If it cannot, they are in the order of their encodings."""
    ids = ids.sort_values()
    if id_type.is_encoded:
        objects = id_type.to_objects(ids)
        with suppress(TypeError, ArithmeticError):
            return ids.take(sorted(range(len(ids)), key=objects.__getitem__))
    return ids


def _own_share(graph: LocalGraph) -> tuple[pd.Series, EdgeRows]:
    return graph.partition.ids, edge_rows(graph)
