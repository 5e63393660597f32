"""The job that fits k-means."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._kmeans import seeding
from ccl_session.ml._kmeans.assign import assign, nearest, squared_distances
from ccl_session.ml._kmeans.gathering import sample_median, smallest_rows
from ccl_session.ml._kmeans.sums import RunningSums
from ccl_session.ml._local import LocalMatrix, with_weights
from ccl_session.ml._moments import moments
from ccl_session.ml._rows import Rows


class LloydParams(NamedTuple):
    clusters: int
    init: Any
    runs: int
    max_iter: int
    tol: float
    seed: int


class KMeansResult(NamedTuple):
    centres: Array
    inertia: float
    steps: int
    clusters_used: int


def fit(local: LocalMatrix, weights: Any, params: LloydParams) -> tuple[KMeansResult, Array]:
    """Return the result of the best run, and this rank's labels."""
    # As in scikit-learn, the tolerance doesn't depend on the weights.
    tolerance = params.tol * moments(local).variance.mean() if params.tol else 0.0
    local = with_weights(local, weights)
    rows, rng = local.rows, np.random.default_rng(params.seed)
    centred = rows.centred_at(sample_median(local))
    # Runs that find the same clustering differ by rounding, so a later run must win by a margin.
    margin = 1 - 8 * float(np.finfo(rows.dtype).eps) - 1e-12

    def run(number: int) -> tuple[float, Array, int, Array]:
        def on_step(step: int) -> None:
            progress(local.handle, number * params.max_iter + step, params.runs * params.max_iter)

        start = _initial_centres(local, params, rng)
        centres, steps = _iterate(local, centred, start, params.max_iter, tolerance, on_step)
        labels = nearest(rows, centres)
        inertia = seeding.checked_cost(local, squared_distances(rows, centres, labels))
        return inertia, centres, steps, labels

    best = run(0)
    for number in range(1, params.runs):
        other = run(number)
        best = other if other[0] < best[0] * margin else best
    inertia, centres, steps, labels = best
    used = rows.xp.zeros(params.clusters, np.int32)
    used[labels] = 1
    clusters_used = int(local.handle.world.allreduce(used, "max").sum())
    return KMeansResult(centres, inertia, steps, clusters_used), labels


def _initial_centres(local: LocalMatrix, params: LloydParams, rng: np.random.Generator) -> Array:
    if not isinstance(params.init, str):
        return params.init
    choose = seeding.random_rows if params.init == "random" else seeding.scalable_plus_plus
    return choose(local, params.clusters, rng)


def _iterate(
    local: LocalMatrix,
    rows: Rows,
    start: Array,
    max_iter: int,
    tolerance: float,
    on_step: Callable[[int], None],
) -> tuple[Array, int]:
    """Run Lloyd's iteration. A step has one allreduce, and copies three numbers to the host."""
    xp, origin = rows.xp, to_host(rows.origin)
    centres = xp.asarray(start.astype(np.float64) - origin)
    running = RunningSums(rows, local.weights, len(centres))
    message = xp.empty(len(centres) * (rows.width + 1) + 1)
    sums = message[:-1].reshape(len(centres), -1)
    for step in range(1, max_iter + 1):
        labels = assign(rows, centres)
        sums[...], message[-1] = running.update(labels)
        local.handle.world.allreduce(message, out=message)
        empty = sums[:, -1:] == 0
        moved = sums[:, :-1] / (sums[:, -1:] + empty)
        status = message[-1], xp.square(moved - centres).sum(), empty.sum(dtype=np.float64)
        changed, shift, empties = to_host(xp.stack(status))
        if empties:
            moved = xp.asarray(
                _relocate_empty_clusters(local, rows, centres, labels, to_host(sums))
            )
            shift = float(xp.square(moved - centres).sum())
        centres = moved
        on_step(step)
        if not changed or shift <= tolerance:
            break
    return (to_host(centres) + origin).astype(rows.dtype), step


def _relocate_empty_clusters(
    local: LocalMatrix, rows: Rows, centres: Array, labels: Array, sums: Array
) -> Array:
    """Move empty clusters to the rows farthest from their centres, and return all centres."""
    xp, empty = rows.xp, np.flatnonzero(sums[:, -1] == 0)
    weights = xp.ones(len(rows)) if local.weights is None else local.weights
    sq_dists = squared_distances(rows, centres, labels)
    keys = xp.where((sq_dists > 0) & (weights > 0), -sq_dists, np.inf)
    farthest = smallest_rows(local, keys, len(empty), labels, weights)
    sums, before = sums.copy(), sums[:, -1].copy()
    for cluster, (*point, label, weight) in zip(empty, farthest, strict=False):
        sums[cluster] = weight * np.append(np.array(point) - to_host(rows.origin), 1)
        sums[int(label)] -= sums[cluster]
    # A cluster that lost all its rows has only rounding errors left. It copies the heaviest one.
    sums[sums[:, -1] <= before * 1e-12] = sums[sums[:, -1].argmax()]
    return sums[:, :-1] / sums[:, -1:]
