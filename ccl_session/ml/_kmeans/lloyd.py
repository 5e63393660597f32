"""The job that fits k-means."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._kmeans import seeding
from ccl_session.ml._kmeans.assign import assign, nearest, squared_gaps
from ccl_session.ml._kmeans.picking import smallest_rows, typical_row
from ccl_session.ml._kmeans.sums import RunningSums
from ccl_session.ml._moments import moments
from ccl_session.ml._rows import Rows
from ccl_session.ml._share import Share, with_weights


class Settings(NamedTuple):
    clusters: int
    init: Any
    runs: int
    max_iter: int
    tol: float
    seed: int


class Clustering(NamedTuple):
    centres: Array
    inertia: float
    steps: int
    clusters_used: int


def fit(share: Share, weights: Any, settings: Settings) -> tuple[Clustering, Array]:
    """The best of several runs, and this rank's labels."""
    # As in scikit-learn, the tolerance doesn't depend on the weights.
    tolerance = settings.tol * moments(share).variance.mean() if settings.tol else 0.0
    share = with_weights(share, weights)
    rows, rng = share.rows, np.random.default_rng(settings.seed)
    centred = rows.about(typical_row(share))
    # Runs that find one clustering differ by rounding, which must not choose between them.
    margin = 1 - 8 * float(np.finfo(rows.dtype).eps) - 1e-12

    def run() -> tuple[float, Array, int, Array]:
        start = _start(share, settings, rng)
        centres, steps = _iterate(share, centred, start, settings.max_iter, tolerance)
        labels = nearest(rows, centres)
        inertia = seeding.checked_cost(share, squared_gaps(rows, centres, labels))
        return inertia, centres, steps, labels

    best = run()
    for _ in range(settings.runs - 1):
        other = run()
        best = other if other[0] < best[0] * margin else best
    inertia, centres, steps, labels = best
    used = rows.xp.zeros(settings.clusters, np.int32)
    used[labels] = 1
    clusters_used = int(share.handle.world.allreduce(used, "max").sum())
    return Clustering(centres, inertia, steps, clusters_used), labels


def _start(share: Share, settings: Settings, rng: np.random.Generator) -> Array:
    if not isinstance(settings.init, str):
        return settings.init
    choose = seeding.random_rows if settings.init == "random" else seeding.scalable_plus_plus
    return choose(share, settings.clusters, rng)


def _iterate(
    share: Share, rows: Rows, start: Array, max_iter: int, tolerance: float
) -> tuple[Array, int]:
    """Lloyd's steps. Each is one allreduce, and the host reads three numbers at its end."""
    xp, origin = rows.xp, to_host(rows.origin)
    centres = xp.asarray(start.astype(np.float64) - origin)
    running = RunningSums(rows, share.weights, len(centres))
    message = xp.empty(len(centres) * (rows.width + 1) + 1)
    sums = message[:-1].reshape(len(centres), -1)
    for step in range(1, max_iter + 1):
        labels = assign(rows, centres)
        sums[...], message[-1] = running.update(labels)
        share.handle.world.allreduce(message, out=message)
        empty = sums[:, -1:] == 0
        moved = sums[:, :-1] / (sums[:, -1:] + empty)
        status = message[-1], xp.square(moved - centres).sum(), empty.sum(dtype=np.float64)
        changed, shift, empties = to_host(xp.stack(status))
        if empties:
            moved = xp.asarray(_refill(share, rows, centres, labels, to_host(sums)))
            shift = float(xp.square(moved - centres).sum())
        centres = moved
        progress(share.handle, step, max_iter)
        if not changed or shift <= tolerance:
            break
    return (to_host(centres) + origin).astype(rows.dtype), step


def _refill(share: Share, rows: Rows, centres: Array, labels: Array, sums: Array) -> Array:
    """The new centres, after each empty cluster has taken one of the rows farthest from theirs."""
    xp, empty = rows.xp, np.flatnonzero(sums[:, -1] == 0)
    weights = xp.ones(len(rows)) if share.weights is None else share.weights
    gaps = squared_gaps(rows, centres, labels)
    keys = xp.where((gaps > 0) & (weights > 0), -gaps, np.inf)
    farthest = smallest_rows(share, keys, len(empty), labels, weights)
    sums, before = sums.copy(), sums[:, -1].copy()
    for cluster, (*point, label, weight) in zip(empty, farthest, strict=False):
        sums[cluster] = weight * np.append(np.array(point) - to_host(rows.origin), 1)
        sums[int(label)] -= sums[cluster]
    # A cluster that gave all its rows away keeps only rounding. It joins the heaviest.
    sums[sums[:, -1] <= before * 1e-12] = sums[sums[:, -1].argmax()]
    return sums[:, :-1] / sums[:, -1:]
