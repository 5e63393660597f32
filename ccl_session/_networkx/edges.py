"""A NetworkX graph's edges as arrays, in the order in which NetworkX visits them."""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ccl_session._common.arrays import Array

#: How the parallel edges of a multigraph become one.
Parallel: TypeAlias = Literal["min", "sum"]

_EXACT_INTEGERS = 2**53


class Edges(NamedTuple):
    """Edges between positions in ``list(G)``, sorted by source. Undirected ones go both ways."""

    sources: Array
    targets: Array
    weights: Array | None


def read_weights(G: Any, weight: Hashable) -> Array | None:
    """Return the weights of all edges, or None unless float64 can stand for them and their sums."""
    values = [value for _, _, value in G.edges(data=weight, default=1)]
    kinds = set(map(type, values))
    if not all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds):
        return None
    array = np.array(values)
    if array.dtype.kind not in "biuf":
        return None
    with np.errstate(over="ignore"):
        total = 2 * np.abs(array.astype("float64")).sum()
        over_all_pairs = total * len(G) ** 2
    fits = over_all_pairs < np.inf if array.dtype.kind == "f" else total < _EXACT_INTEGERS
    return array if fits else None


def read_edges(
    adjacency: Mapping[Any, Any],
    positions: Mapping[Any, int],
    weight: Hashable | None,
    parallel: Parallel | None,
) -> Edges:
    """Read ``G._adj`` or ``G._pred``. ``parallel`` is None unless G is a multigraph."""
    rows = [adjacency[node] for node in positions]
    sources = np.repeat(np.arange(len(rows)), np.fromiter(map(len, rows), "int64"))
    neighbours = itertools.chain.from_iterable(rows)
    targets = np.fromiter(map(positions.__getitem__, neighbours), "int64", len(sources))
    data = (entry for row in rows for entry in row.values())
    if weight is None:
        if parallel != "sum":
            return Edges(sources, targets, None)
        values: Any = map(len, data)
    elif parallel is None:
        values = (attributes.get(weight, 1) for attributes in data)
    else:
        combine: Any = sum if parallel == "sum" else min
        values = (combine(float(edge.get(weight, 1)) for edge in keys.values()) for keys in data)
    return Edges(sources, targets, np.fromiter(values, "float64", len(sources)))


def sinks_first(edges: Edges, labels: Array, count: int) -> list[int]:
    """Order the labels of strong components so that each comes after those it has edges to."""
    sources, targets = labels[edges.sources], labels[edges.targets]
    crossing = np.unique((sources * count + targets)[sources != targets])
    successors: dict[int, list[int]] = {label: [] for label in range(count)}
    for pair in crossing.tolist():
        successors[pair // count].append(pair % count)
    return list(graphlib.TopologicalSorter(successors).static_order())


def first_found_tree(edges: Edges, distance: Array, sources: Sequence[int]) -> dict[int, int]:
    """Choose among equally short paths as NetworkX does, given each vertex's distance.

    It settles vertices by distance, and then by the time of their discovery. A vertex's parent is
    the first settled vertex that has an edge on a shortest path to it, so no other edge is read.
    The result has each reached vertex's parent, or -1, in the order of settling.
    """
    ends = distance[edges.targets]
    lengths = 1 if edges.weights is None else edges.weights
    tight = np.isfinite(ends) & (distance[edges.sources] + lengths == ends)
    indptr = np.searchsorted(edges.sources[tight], np.arange(len(distance) + 1)).tolist()
    targets, distances = edges.targets[tight].tolist(), distance.tolist()

    queue = [(0.0, order, source, -1) for order, source in enumerate(sources)]
    found, parents = set(sources), {}
    while queue:
        _, _, vertex, parent = heapq.heappop(queue)
        parents[vertex] = parent
        for target in targets[indptr[vertex] : indptr[vertex + 1]]:
            if target not in found:
                heapq.heappush(queue, (distances[target], len(found), target, vertex))
                found.add(target)
    return parents
