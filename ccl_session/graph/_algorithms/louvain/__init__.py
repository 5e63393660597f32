"""Louvain communities."""

from __future__ import annotations

import uuid

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import Handle
from ccl_session._common.validation import check_integer, check_real
from ccl_session.graph._algorithms.louvain.level import Level
from ccl_session.graph._algorithms.louvain.multilevel import search
from ccl_session.graph._graph import Graph, get_proxy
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
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("louvain")
    # The job returns the frame, so it leaves the modularity in handle.state for a second job.
    key = f"modularity-{uuid.uuid4().hex}"
    try:
        communities = proxy.compute("louvain", _job, *options, seed, key)
        return communities, proxy.comms.run(_read_modularity, key)[0]
    finally:
        proxy.comms.release(key)


def _read_modularity(handle: Handle, key: str) -> float:
    return float(handle.state[key])


def _job(
    graph: LocalGraph, resolution: float, threshold: float, seed: int, key: str
) -> pd.DataFrame:
    grid = graph.grid
    random = np.random.default_rng([seed, grid.world.rank])
    finest = Level.from_graph(graph, resolution)
    labels = search(finest, random, threshold)
    grid.handle.state[key] = finest.evaluate(labels).modularity
    used = finest.used(labels[: len(graph.partition.ids)])
    return graph.result(community=grid.fetch(labels, grid.enumerate_selected(used))[0])
