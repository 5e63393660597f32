"""Starting centres. A seed gives the same ones however the rows are spread."""

from __future__ import annotations

import numpy as np
from sklearn.cluster import kmeans_plusplus

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._kmeans.assign import nearest, squared_gaps
from ccl_session.ml._kmeans.picking import gather_rows, smallest_rows
from ccl_session.ml._kmeans.sums import sum_by_label
from ccl_session.ml._random import uniform_at
from ccl_session.ml._rows import Rows
from ccl_session.ml._share import Share

ROUNDS = 5
OVERSAMPLING = 2
# The candidates are few, so clustering them several times costs little.
CANDIDATE_TRIALS = 5
CANDIDATE_STEPS = 10


def _padded(centres: Array, count: int) -> Array:
    """Repeats centres when the data has too few distinct rows."""
    return centres[np.arange(count) % len(centres)]


def random_rows(share: Share, count: int, rng: np.random.Generator) -> Array:
    """A weighted sample without replacement: the first arrivals of exponential clocks."""
    xp = share.rows.xp
    times = -xp.log(uniform_at(xp, share.positions, rng))
    if share.weights is not None:
        with np.errstate(divide="ignore"):
            times /= share.weights
    return _padded(smallest_rows(share, times, count), count)


def scalable_plus_plus(share: Share, count: int, rng: np.random.Generator) -> Array:
    """k-means|| (Bahmani et al., 2012): oversample far rows, then cluster the sample."""
    rows, world, xp = share.rows, share.handle.world, share.rows.xp
    candidates = fresh = random_rows(share, 1, rng)
    gaps, owners = xp.full(len(rows), np.inf, rows.dtype), xp.zeros(len(rows), np.int32)
    rounds = 0
    while True:
        if len(fresh):
            labels = nearest(rows, fresh)
            fresh_gaps = squared_gaps(rows, fresh, labels)
            owners = xp.where(fresh_gaps < gaps, labels + (len(candidates) - len(fresh)), owners)
            xp.minimum(gaps, fresh_gaps, out=gaps)
        cost = checked_cost(share, gaps)
        if cost == 0 or (rounds >= ROUNDS and len(candidates) >= count):
            break
        thresholds = uniform_at(xp, share.positions, rng)
        thresholds *= cost / max(OVERSAMPLING * count, 8)
        chosen = thresholds < (gaps if share.weights is None else gaps * share.weights)
        fresh = _unseen(gather_rows(share, xp.flatnonzero(chosen)), candidates)
        candidates = np.concatenate([candidates, fresh])
        rounds += 1
        if rounds > 20 * ROUNDS:  # what is left of the cost is rounding
            break

    if len(candidates) <= count:
        return _padded(candidates, count)
    weights = None if share.weights is None else to_host(share.weights)
    masses = np.bincount(to_host(owners), weights, len(candidates)).astype(np.float64)
    masses, seed = world.allreduce(masses), int(rng.integers(2**31))
    # One rank decides, since hosts with different processors may round differently.
    return world.broadcast(_cluster(candidates, masses, count, seed) if world.rank == 0 else None)


def checked_cost(share: Share, gaps: Array) -> float:
    """The weighted sum of squared distances over all ranks."""
    cost: float = share.handle.world.allreduce(float(share.weighted_sum(gaps)))
    if not np.isfinite(cost):
        raise ValueError(f"X is too spread out: squared distances overflow {share.rows.dtype}")
    return cost


def _unseen(fresh: Array, known: Array) -> Array:
    _, firsts = np.unique(np.concatenate([known, fresh]), axis=0, return_index=True)
    return fresh[np.sort(firsts[firsts >= len(known)]) - len(known)]


def _cluster(candidates: Array, masses: Array, count: int, seed: int) -> Array:
    """The best of a few short weighted k-means runs on the host."""
    origin, state = np.median(candidates, axis=0), np.random.RandomState(seed)
    points = Rows(candidates - origin, np, np.dtype(np.float64))
    best, least = None, np.inf
    for _ in range(CANDIDATE_TRIALS):
        centres, _ = kmeans_plusplus(points.data, count, sample_weight=masses, random_state=state)
        for _ in range(CANDIDATE_STEPS):
            labels = nearest(points, centres)
            sums = sum_by_label(points, labels, masses, count)
            used = sums[:, -1] > 0
            centres[used] = sums[used, :-1] / sums[used, -1:]
        cost = masses @ squared_gaps(points, centres, labels)
        if cost < least * (1 - 1e-9):
            best, least = centres, cost
    return best + origin
