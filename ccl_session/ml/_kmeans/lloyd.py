"""The job that fits k-means."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.checkpoints import CheckpointTimer
from ccl_session.ml._cuda import kmeans as kernels
from ccl_session.ml._cuda.launch import compile_together
from ccl_session.ml._kmeans import seeding
from ccl_session.ml._kmeans.assign import assign, has_kmeans_kernels, nearest, squared_distances
from ccl_session.ml._kmeans.gathering import sample_median, smallest_rows
from ccl_session.ml._kmeans.sums import RunningSums, move_centres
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


class _Run(NamedTuple):
    """A finished run from one start."""

    inertia: float
    centres: Array
    steps: int


class _Checkpoint(NamedTuple):
    """How far the fit has come. None of it depends on how the rows are spread."""

    best: _Run | None
    rng: np.random.Generator
    run: int = 0
    #: The steps done in that run, and the centres after them.
    step: int = 0
    centres: Array = None


def fit(local: LocalMatrix, weights: Any, params: LloydParams) -> tuple[KMeansResult, Array]:
    """Return the result of the best run, and this rank's labels."""
    if has_kmeans_kernels(local.rows):
        files = "kmeans.cu", "nearest_point.cu", "rows.cu"
        compile_together(*((local.rows.dtype, file) for file in files))
    # As in scikit-learn, the tolerance doesn't depend on the weights.
    tolerance = params.tol * moments(local).variance.mean() if params.tol else 0.0
    local = with_weights(local, weights)
    rows, handle = local.rows, local.handle
    centred = rows.centred_at(sample_median(local))
    # Runs that find the same clustering differ by rounding, so a later run must win by a margin.
    margin = 1 - 8 * float(np.finfo(rows.dtype).eps) - 1e-12
    resumed = handle.checkpoint.load() or _Checkpoint(None, np.random.default_rng(params.seed))
    best, rng, checkpoints = resumed.best, resumed.rng, CheckpointTimer(handle)

    def run(number: int) -> tuple[_Run, Array]:
        def on_step(step: int, centres: Array, is_last: bool) -> None:
            progress(handle, number * params.max_iter + step, params.runs * params.max_iter)
            if not is_last and checkpoints.is_due():
                uncentred = to_host(centres) + to_host(centred.origin)
                checkpoints.save(_Checkpoint(best, rng, number, step, uncentred))

        done = resumed.step if number == resumed.run else 0
        start = resumed.centres if done else _initial_centres(local, params, rng)
        steps = range(done + 1, params.max_iter + 1)
        centres, last_step = _iterate(local, centred, start, steps, tolerance, on_step)
        labels = nearest(rows, centres)
        inertia = seeding.checked_cost(local, squared_distances(rows, centres, labels))
        return _Run(inertia, centres, last_step), labels

    labels = None
    for number in range(resumed.run, params.runs):
        other, other_labels = run(number)
        if best is None or other.inertia < best.inertia * margin:
            best, labels = other, other_labels
    assert best is not None
    if labels is None:  # The best run was an earlier attempt's.
        labels = nearest(rows, best.centres)
    clusters_used = int(
        handle.world.allreduce(_is_used(rows, labels, params.clusters), "max").sum()
    )
    return KMeansResult(best.centres, best.inertia, best.steps, clusters_used), labels


def _is_used(rows: Rows, labels: Array, count: int) -> Array:
    is_used = rows.xp.zeros(count, np.int32)
    if has_kmeans_kernels(rows):
        kernels.mark_used(rows.dtype, labels, is_used)
    else:
        is_used[labels] = 1
    return to_host(is_used)


def _initial_centres(local: LocalMatrix, params: LloydParams, rng: np.random.Generator) -> Array:
    if not isinstance(params.init, str):
        return params.init
    choose = seeding.random_rows if params.init == "random" else seeding.scalable_plus_plus
    return choose(local, params.clusters, rng)


def _iterate(
    local: LocalMatrix,
    rows: Rows,
    start: Array,
    steps: range,
    tolerance: float,
    on_step: Callable[[int, Array, bool], None],
) -> tuple[Array, int]:
    """Run Lloyd's iteration. A step has one allreduce, and waits for the GPU once."""
    xp, origin = rows.xp, to_host(rows.origin)
    centres = xp.asarray(start.astype(np.float64) - origin)
    running = RunningSums(rows, local.weights, len(centres))
    for step in steps:
        labels = assign(rows, centres)
        totals = local.handle.world.allreduce(running.update(labels))
        moved, shift, changed = move_centres(rows, totals, centres)
        if shift is None:
            sums = to_host(totals)[:-1].reshape(len(centres), -1)
            moved = xp.asarray(_relocate_empty_clusters(local, rows, centres, labels, sums))
            shift = float(xp.square(moved - centres).sum())
        centres = moved
        is_last = not changed or shift <= tolerance or step == steps[-1]
        on_step(step, centres, is_last)
        if is_last:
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
