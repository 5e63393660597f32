"""Initial centres. A seed gives the same centres however the rows are partitioned."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.cluster import kmeans_plusplus

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._kmeans.assign import nearest, squared_distances
from ccl_session.ml._kmeans.gathering import gather_rows, smallest_rows
from ccl_session.ml._kmeans.sums import sum_by_label
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._random import uniform_at
from ccl_session.ml._rows import Rows

ROUNDS = 5
OVERSAMPLING = 2
# The candidates are few, so clustering them several times costs little.
CANDIDATE_TRIALS = 5
CANDIDATE_STEPS = 10


def _padded(centres: Array, count: int) -> Array:
    """Repeat centres up to ``count``, for data that has too few distinct rows."""
    return centres[np.arange(count) % len(centres)]


def random_rows(local: LocalMatrix, count: int, rng: np.random.Generator) -> Array:
    """Draw a weighted sample without replacement, as the rows of least exponential variates."""
    xp = local.rows.xp
    times = -xp.log(uniform_at(xp, local.positions, rng))
    if local.weights is not None:
        with np.errstate(divide="ignore"):
            times /= local.weights
    return _padded(smallest_rows(local, times, count), count)


def scalable_plus_plus(local: LocalMatrix, count: int, rng: np.random.Generator) -> Array:
    """Seed by k-means|| (Bahmani et al., 2012): oversample far rows, then cluster the sample."""
    rows, world, xp = local.rows, local.handle.world, local.rows.xp
    candidates = _Candidates(rows.is_sparse)
    new = candidates.add_unseen(random_rows(local, 1, rng))
    sq_dists, owners = xp.full(len(rows), np.inf, rows.dtype), xp.zeros(len(rows), np.int32)
    rounds = 0
    while True:
        if len(new):
            labels = nearest(rows, new)
            new_sq_dists = squared_distances(rows, new, labels)
            owners = xp.where(
                new_sq_dists < sq_dists, labels + (len(candidates) - len(new)), owners
            )
            xp.minimum(sq_dists, new_sq_dists, out=sq_dists)
        cost = checked_cost(local, sq_dists)
        if cost == 0 or (rounds >= ROUNDS and len(candidates) >= count):
            break
        thresholds = uniform_at(xp, local.positions, rng)
        thresholds *= cost / max(OVERSAMPLING * count, 8)
        chosen = thresholds < (sq_dists if local.weights is None else sq_dists * local.weights)
        new = candidates.add_unseen(gather_rows(local, xp.flatnonzero(chosen)))
        rounds += 1
        if rounds > 20 * ROUNDS:  # The remaining cost is only rounding error.
            break

    columns, points = candidates.used_columns()
    centres = np.zeros((count, rows.width))
    if len(candidates) <= count:
        centres[:, columns] = _padded(points, count)
        return centres
    weights = None if local.weights is None else to_host(local.weights)
    candidate_weights = np.bincount(to_host(owners), weights, len(candidates)).astype(np.float64)
    candidate_weights, seed = world.allreduce(candidate_weights), int(rng.integers(2**31))
    # One rank decides, since hosts with different processors may round differently.
    centres[:, columns] = world.broadcast(
        _cluster(points, candidate_weights, count, seed) if world.rank == 0 else None
    )
    return centres


def checked_cost(local: LocalMatrix, sq_dists: Array) -> float:
    """Return the weighted sum of squared distances over all ranks, and raise if it overflows."""
    cost: float = local.handle.world.allreduce(float(local.weighted_sum(sq_dists)))
    if not np.isfinite(cost):
        raise ValueError(f"X is too spread out: squared distances overflow {local.rows.dtype}")
    return cost


class _Candidates:
    """The distinct rows that have been sampled. Those of sparse data are kept sparse."""

    def __init__(self, is_sparse: bool) -> None:
        self._is_sparse = is_sparse
        self._parts: list[Any] = []
        self._digests: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._digests)

    def add_unseen(self, rows: Array) -> Array:
        """Add the rows that are new, and return them."""
        unseen = np.zeros(len(rows), bool)
        for number, row in enumerate(rows):
            digest = hashlib.sha256(row + 0.0).digest()  # The sum turns -0.0 into 0.0.
            unseen[number] = digest not in self._digests
            self._digests.add(digest)
        rows = rows[unseen]
        self._parts.append(scipy.sparse.csr_array(rows) if self._is_sparse else rows)
        return rows

    def used_columns(self) -> tuple[Array | slice, Array]:
        """Return the columns outside which all candidates are zero, and their values in those."""
        if not self._is_sparse:
            return slice(None), np.concatenate(self._parts)
        joined = scipy.sparse.vstack(self._parts, format="csr")
        columns = np.unique(joined.indices)
        return columns, joined[:, columns].toarray()


def _cluster(candidates: Array, candidate_weights: Array, count: int, seed: int) -> Array:
    """Return the best centres from a few short weighted k-means runs on the host."""
    origin, state = np.median(candidates, axis=0), np.random.RandomState(seed)
    points = Rows(candidates - origin, np, np.dtype(np.float64))
    best, least = None, np.inf
    for _ in range(CANDIDATE_TRIALS):
        centres, _ = kmeans_plusplus(
            points.data, count, sample_weight=candidate_weights, random_state=state
        )
        for _ in range(CANDIDATE_STEPS):
            labels = nearest(points, centres)
            sums = sum_by_label(points, labels, candidate_weights, count)
            used = sums[:, -1] > 0
            centres[used] = sums[used, :-1] / sums[used, -1:]
        cost = candidate_weights @ squared_distances(points, centres, labels)
        if cost < least * (1 - 1e-9):
            best, least = centres, cost
    return best + origin
