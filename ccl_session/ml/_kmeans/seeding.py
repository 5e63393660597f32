"""Initial centres. A seed gives the same centres however the rows are partitioned."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.cluster import kmeans_plusplus

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda import kmeans as kernels
from ccl_session.ml._kmeans.assign import has_kmeans_kernels, nearest, squared_distances
from ccl_session.ml._kmeans.gathering import gather_rows, keys_up_to, smallest_rows
from ccl_session.ml._kmeans.sums import sum_by_label
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._random import stream_key, uniform_at
from ccl_session.ml._rows import Rows

ROUNDS = 5
OVERSAMPLING = 2
# The candidates are few, so clustering them several times costs little.
CANDIDATE_TRIALS = 5
CANDIDATE_STEPS = 10


def _padded(centres: Array, count: int) -> Array:
    """Repeat centres up to ``count``, for data that has too few distinct rows."""
    return centres[np.arange(count) % len(centres)]


class _Sampler:
    """Draws a random key for each row, and gives heavier rows smaller ones."""

    def __init__(self, local: LocalMatrix, rng: np.random.Generator) -> None:
        self._rows, self._weights, self._rng = local.rows, local.weights, rng
        self._positions = local.rows.xp.asarray(local.positions)

    def keys(self, sq_dists: Array | None = None, unit: float = 1.0) -> Array:
        """Divide exponential variates by the weights, or uniform ones by the weighted distances.

        The distances count in multiples of ``unit``, so that tiny ones cause no overflow.
        """
        rows, weights, key = self._rows, self._weights, stream_key(self._rng)
        if has_kmeans_kernels(rows):
            return kernels.sampling_keys(rows.dtype, self._positions, key, weights, sq_dists, unit)
        keys = uniform_at(rows.xp, self._positions, key)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            keys = -rows.xp.log(keys) if sq_dists is None else keys * unit / sq_dists
            return keys if weights is None else keys / weights


def random_rows(local: LocalMatrix, count: int, rng: np.random.Generator) -> Array:
    """Draw a weighted sample without replacement, as the rows of least exponential variates."""
    return _padded(smallest_rows(local, _Sampler(local, rng).keys(), count), count)


def _keep_nearer(rows: Rows, sq_dists: Array, owners: Array, new: Array, first: int) -> None:
    """Give the rows that are nearer to one of the new candidates to it. These follow ``first``."""
    labels = nearest(rows, new)
    new_sq_dists = squared_distances(rows, new, labels)
    if has_kmeans_kernels(rows):
        kernels.keep_nearer(sq_dists, owners, new_sq_dists, labels, first)
    else:
        owners[...] = rows.xp.where(new_sq_dists < sq_dists, labels + first, owners)
        rows.xp.minimum(sq_dists, new_sq_dists, out=sq_dists)


def scalable_plus_plus(local: LocalMatrix, count: int, rng: np.random.Generator) -> Array:
    """Seed by k-means|| (Bahmani et al., 2012): oversample far rows, then cluster the sample."""
    rows, world, sampler = local.rows, local.handle.world, _Sampler(local, rng)
    candidates, owners = _Candidates(rows.is_sparse), rows.xp.zeros(len(rows), np.int32)
    first = candidates.add_unseen(smallest_rows(local, sampler.keys(), 1))
    sq_dists, rounds = squared_distances(rows, first, owners), 0
    while True:
        cost = checked_cost(local, sq_dists)
        if cost == 0 or (rounds >= ROUNDS and len(candidates) >= count):
            break
        keys = sampler.keys(sq_dists, unit=cost / max(OVERSAMPLING * count, 8))
        chosen, _ = keys_up_to(rows, keys, 1.0)
        new = candidates.add_unseen(gather_rows(local, chosen))
        if len(new):
            _keep_nearer(rows, sq_dists, owners, new, len(candidates) - len(new))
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
