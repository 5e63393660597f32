"""Louvain communities."""

from __future__ import annotations

import uuid

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import Handle
from ccl_session._common.validation import check_integer, check_real
from ccl_session.graph._algorithms.louvain.level import Level
from ccl_session.graph._algorithms.louvain.search import search
from ccl_session.graph._graph import Graph, ready
from ccl_session.graph._partition.local import LocalGraph


def louvain(
    g: Graph, *, resolution: float = 1.0, threshold: float = 1e-7, seed: int = 0
) -> tuple[dd.DataFrame, float]:
    """Gives a frame of ``vertex`` and ``community``, which counts from 0, and the modularity.

    Weights and directions are used. A ``resolution`` above 1 favours smaller communities. Vertices
    stop moving when the modularity has less than ``threshold`` to gain. The same ``seed`` on the
    same grid gives the same communities.
    """
    options = check_real("resolution", resolution, 0), check_real("threshold", threshold, 0)
    seed = check_integer("seed", seed, 0)
    resident = ready(g)
    resident.refuse_negative_weights("louvain")
    # A job's result is the frame, so the modularity waits in the ranks' state.
    key = f"modularity-{uuid.uuid4().hex}"
    try:
        communities = resident.compute("louvain", _job, *options, seed, key)
        return communities, resident.comms.run(_stored, key)[0]
    finally:
        resident.comms.release(key)


def _stored(handle: Handle, key: str) -> float:
    return float(handle.state[key])


def _job(
    graph: LocalGraph, resolution: float, threshold: float, seed: int, key: str
) -> pd.DataFrame:
    grid = graph.grid
    random = np.random.default_rng([seed, grid.world.rank])
    finest = Level.of_graph(graph, resolution)
    labels = search(finest, random, threshold)
    grid.handle.state[key] = finest.assess(labels).modularity
    used = finest.used(labels[: len(graph.part.ids)])
    return graph.result(community=grid.fetch(labels, grid.count_off(used))[0])
