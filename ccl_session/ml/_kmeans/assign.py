"""The assignment half of a k-means step: each row's nearest centre, and its distance."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.ml._cuda import kmeans as kernels
from ccl_session.ml._cuda import launch
from ccl_session.ml._cuda.nearest import nearest_point
from ccl_session.ml._kmeans import sparse
from ccl_session.ml._kmeans.argmin import least_scores
from ccl_session.ml._rows import Rows, squared_norms


def has_kmeans_kernels(rows: Rows) -> bool:
    """Return whether the CUDA kernels of k-means, which compute in the rows' type, can run."""
    return launch.supports(rows.xp, rows.data) and rows.data.dtype == rows.dtype


def assign(rows: Rows, centres: Array) -> Array:
    """Return each row's nearest centre, or the first of a tie.

    ``centres`` are relative to ``rows.origin``.
    """
    if rows.is_sparse:
        return sparse.scores(rows, centres).argmin(axis=1).astype(np.int32)
    if has_kmeans_kernels(rows):
        return nearest_point(rows.data, rows.origin, centres)

    xp, labels = rows.xp, rows.xp.empty(len(rows), np.int32)
    # A score, factors @ x + norms, is the squared distance minus |x|^2.
    factors = (-2 * centres).astype(rows.dtype, order="C")
    norms = squared_norms(xp, centres).astype(rows.dtype)
    blocks = list(rows.batches(len(centres), min_rows=64))
    height = blocks[0].stop if blocks else 0
    # Repeat it, as broadcasting would make NumPy run a short inner loop for each row.
    origin = xp.repeat(xp.asarray(rows.origin)[None], height, axis=0)
    centred, buffer = xp.empty_like(origin), xp.empty(len(centres) * height, rows.dtype)
    for batch in blocks:
        used = batch.stop - batch.start
        products = buffer[: len(centres) * used].reshape(-1, used)
        xp.subtract(rows.data[batch], origin[:used], out=centred[:used])
        xp.matmul(factors, centred[:used].T, out=products)
        if xp is np:
            least_scores(products, norms, labels[batch])
        else:
            labels[batch] = (products + norms[:, None]).argmin(axis=0)
    return labels


def shift_to_centres(rows: Rows, centres: Array) -> tuple[Rows, Array]:
    """Move the origin of rows and host centres to the centres' median, to limit cancellation."""
    origin = (np.zeros(rows.width) if rows.is_sparse else np.median(centres, axis=0)).astype(
        rows.dtype
    )
    return rows.centred_at(origin), rows.xp.asarray(centres.astype(np.float64) - origin)


def nearest(rows: Rows, centres: Array) -> Array:
    """Return each row's nearest centre, for centres on the host."""
    return assign(*shift_to_centres(rows, centres))


def squared_distances(rows: Rows, centres: Array, labels: Array) -> Array:
    """Return each row's squared distance to its centre, from differences to avoid cancellation."""
    if rows.is_sparse:
        return sparse.squared_distances(rows, centres, labels)
    xp = rows.xp
    if has_kmeans_kernels(rows):
        centres = xp.asarray(centres, np.float64, order="C")
        return kernels.squared_distances(rows.data, rows.origin, centres, labels)
    centres, sq_dists = xp.asarray(centres).astype(rows.dtype), xp.empty(len(rows), rows.dtype)
    for batch in rows.batches():
        differences = centres.take(labels[batch], axis=0)
        differences -= rows.block(batch, rows.dtype)
        sq_dists[batch] = squared_norms(xp, differences)
    return sq_dists


def distances(rows: Rows, centres: Array) -> Array:
    """Return the distance from each row to each centre, for centres on the host."""
    xp = rows.xp
    rows, centres = shift_to_centres(rows, centres)
    if rows.is_sparse:
        norms = xp.asarray(sparse.row_sums(rows, np.square(rows.data.data, dtype=np.float64)))
        return xp.sqrt(xp.maximum(sparse.scores(rows, centres) + norms[:, None], 0)).astype(
            rows.dtype
        )
    centre_norms = squared_norms(xp, centres)

    def of_block(block: Array) -> Array:
        squares = squared_norms(xp, block)[:, None] - 2 * (block @ centres.T) + centre_norms
        return xp.sqrt(xp.maximum(squares, 0))

    return rows.map(of_block, len(centres))
