"""Communities and their modularity."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import dask.dataframe as dd
import networkx as nx
from networkx.algorithms.community.quality import NotAPartition

from ccl_session import graph
from ccl_session._networkx.native import NativeGraph
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import integer, number, only_if, serves, weights

_SEARCH = weights(), number("resolution", 0), integer("max_level", optional=True)


def _communities(
    G: Operand,
    method: Callable[..., tuple[dd.DataFrame, float]],
    weight: Hashable | None,
    resolution: float,
    max_level: int | None,
    seed: Any,
) -> list[set[Any]]:
    if max_level is not None and max_level <= 0:
        raise ValueError("max_level argument must be a positive integer or None")
    generator: random.Random = nx.utils.create_py_random_state(seed)
    frame, _ = method(
        G.weighted(weight),
        resolution=resolution,
        max_level=max_level,
        seed=generator.randrange(2**31),
    )
    return G.groups(frame, "community")


def _promises_no_partition(call: SimpleNamespace) -> bool:
    """Whether there is no one answer of NetworkX's, which follows from its seed and node order."""
    global_generator = nx.utils.create_py_random_state(None)
    return call.seed in (None, global_generator) or isinstance(call.G, NativeGraph)


@serves(
    *_SEARCH,
    number("threshold", 0),
    only_if(_promises_no_partition, "a seed would give other communities than in NetworkX"),
)
def louvain_communities(
    G: Operand,
    weight: Hashable | None = "weight",
    resolution: float = 1,
    threshold: float = 1e-7,
    max_level: int | None = None,
    seed: Any = None,
) -> list[set[Any]]:
    method = partial(graph.louvain, threshold=threshold)
    return _communities(G, method, weight, resolution, max_level, seed)


@serves(*_SEARCH)
def leiden_communities(
    G: Operand,
    weight: Hashable | None = "weight",
    resolution: float = 1,
    max_level: int | None = None,
    seed: Any = None,
) -> list[set[Any]]:
    return _communities(G, graph.leiden, weight, resolution, max_level, seed)


@serves(
    weights(zero=False),
    number("resolution", 0),
    only_if(lambda call: call.G.num_edges, "a graph without edges has no modularity"),
)
def modularity(
    G: Operand,
    communities: Iterable[Collection[Any]],
    weight: Hashable | None = "weight",
    resolution: float = 1,
) -> float:
    communities = list(communities)
    listed = [node for community in communities for node in community]
    if len(listed) != len(G) or G.vertices.keys() != set(listed):
        raise NotAPartition(G, communities)
    groups = [G.vertices_of(community) for community in communities]
    return graph.modularity(G.weighted(weight), groups, resolution=resolution)
