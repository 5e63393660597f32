"""The job that runs DBSCAN.

Every rank gets all points, and searches the neighbourhoods of its share of them. The clusters are
the components of a union-find forest, in which a parent always precedes its child.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ccl_session import Handle, progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._local import (
    LocalMatrix,
    MatrixSpec,
    checked_columns,
    errors_on_all_ranks,
)
from ccl_session.ml._radius_search import RadiusSearch, TreeSearch, radius_search
from ccl_session.ml._rows import Rows

# A cell with this many core points is joined to its surroundings without listing all its pairs.
CROWDED = 64


class DBSCANParams(NamedTuple):
    eps: float
    min_samples: int
    metric: str


class CoreSamples(NamedTuple):
    indices: Array
    rows: Any


def fit(local: LocalMatrix, weights: Any, params: DBSCANParams) -> tuple[CoreSamples, Array]:
    """Return the core samples, and this rank's labels."""
    handle, world = local.handle, local.handle.world
    order = np.argsort(world.allgatherv(np.asarray(local.positions, np.int64)))
    points = _all_points(local)[order]
    if weights is not None:
        # Unlike other estimators' weights, these may be negative.
        spec = MatrixSpec(1, np.dtype(np.float64), "sample_weight")
        with errors_on_all_ranks(handle):
            weights = checked_columns(np, weights, spec).block(slice(None))[:, 0]
        weights = world.allgatherv(np.ascontiguousarray(weights))[order]
        if not weights.any():
            raise ValueError("sample_weight is zero for all rows: at least one must be non-zero")
    rows = Rows(points, local.rows.xp, local.rows.dtype)
    search = radius_search(world, rows, params.metric, params.eps)
    everyone = np.arange(local.total)

    is_core, own = np.zeros(local.total, np.uint8), _share(handle, everyone)
    is_core[own] = search.has_neighbours(own, params.min_samples, weights)
    is_core = world.allreduce(is_core, "max").astype(bool)
    is_alone = np.zeros(local.total, bool)
    if params.metric == "cosine" and params.eps < 1:
        is_alone = _has_no_direction(points)
        is_core[is_alone] = (1 if weights is None else weights[is_alone]) >= params.min_samples
    cores, linked = everyone[is_core], everyone[is_core & ~is_alone]
    progress(handle, 1, 3)

    roots = _components(handle, search, linked, local.total)
    progress(handle, 2, 3)

    # scikit-learn grows clusters in the order of their first core points, and the first cluster
    # to reach a border point keeps it.
    labels = np.full(local.total, local.total)
    labels[cores] = np.unique(roots[cores], return_inverse=True)[1]
    for border, core in search.pairs(_share(handle, everyone[~is_core]), linked):
        np.minimum.at(labels, border, labels[core])
    labels = world.allreduce(labels, "min")[local.positions]
    labels[labels == local.total] = -1
    progress(handle, 3, 3)
    return CoreSamples(cores, points[cores].astype(local.rows.dtype)), labels


def _all_points(local: LocalMatrix) -> Any:
    world, rows = local.handle.world, local.rows
    if rows.is_sparse:
        return scipy.sparse.vstack(world.allgather_object(rows.data), format="csr")
    return to_host(world.allgatherv(rows.xp.ascontiguousarray(rows.block(slice(None), rows.dtype))))


def _has_no_direction(points: Any) -> Array:
    """Find the zero rows. To scikit-learn, their cosine distance is 1 even to one another."""
    return np.asarray((points != 0).sum(axis=1)).ravel() == 0


def _share(handle: Handle, items: Any) -> Any:
    return items[handle.rank :: handle.size]


def _components(handle: Handle, search: RadiusSearch, cores: Array, total: int) -> Array:
    """Return, for each core point, the first core point of its cluster."""
    parents, nodes, scattered = np.arange(total), np.arange(total), cores
    if isinstance(search, TreeSearch):
        cells = search.cliques(cores, CROWDED)
        is_scattered = np.ones(total, bool)
        for cell in cells:
            parents[cell], is_scattered[cell] = cell[0], False
        scattered = cores[is_scattered[cores]]
        for cell, near in search.surroundings(_share(handle, cells), cores):
            near = near[_find(parents, near) != _find(parents, cell[:1])]
            near = search.reached(near, cell)
            _union(parents, near, np.full(len(near), cell[0]))
    for first, second in search.distinct_pairs(scattered, handle.rank, handle.size):
        _union(parents, first, second)

    while True:
        roots = _find(parents, nodes)
        least = handle.world.allreduce(roots, "min")
        if not handle.world.allreduce(int((least != roots).any()), "max"):
            return roots
        _union(parents, roots, least)


def _find(parents: Array, nodes: Array) -> Array:
    roots = parents[nodes]
    while ((above := parents[roots]) != roots).any():
        parents[roots] = parents[above]  # Halving the paths keeps long chains cheap.
        roots = parents[roots]
    return roots


def _union(parents: Array, first: Array, second: Array) -> None:
    while len(first):
        first, second = _find(parents, first), _find(parents, second)
        apart = np.flatnonzero(first != second)
        first, second = first[apart], second[apart]
        np.minimum.at(parents, np.maximum(first, second), np.minimum(first, second))
