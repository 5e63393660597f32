"""The first half of a k-means step: each row's nearest centre, and how far that is."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.ml._kmeans import fused
from ccl_session.ml._rows import Rows, squared_norms


def assign(rows: Rows, centres: Array) -> Array:
    """Each row's nearest centre, the first of equals. Centres are relative to ``rows.origin``."""
    xp, labels = rows.xp, rows.xp.empty(len(rows), np.int32)
    if fused.applies(rows):
        fused.assign(rows, centres, labels)
        return labels

    # A score, x @ factors + norms, is the squared distance less |x|^2.
    factors = (-2 * centres.T).astype(rows.dtype, order="C")
    origin: Array = rows.origin
    norms = squared_norms(xp, centres).astype(rows.dtype)
    blocks = list(rows.spans(len(centres), least=64))
    height = blocks[0].stop if blocks else 0
    # Repeated, so that NumPy runs one long loop over a block, not a short one over each row.
    origin, norms = (xp.repeat(each[None], height, axis=0) for each in (origin, norms))
    centred, scores = xp.empty_like(origin), xp.empty_like(norms)
    for span in blocks:
        used = slice(span.stop - span.start)
        xp.subtract(rows.data[span], origin[used], out=centred[used])
        xp.matmul(centred[used], factors, out=scores[used])
        scores[used] += norms[used]
        labels[span] = scores[used].argmin(axis=1)
    return labels


def about_centres(rows: Rows, centres: Array) -> tuple[Rows, Array]:
    """Rows and host centres, both measured from amid the centres, where little cancels."""
    origin = np.median(centres, axis=0).astype(rows.dtype)
    return rows.about(origin), rows.xp.asarray(centres.astype(np.float64) - origin)


def nearest(rows: Rows, centres: Array) -> Array:
    """Each row's nearest of some host centres."""
    return assign(*about_centres(rows, centres))


def squared_gaps(rows: Rows, centres: Array, labels: Array) -> Array:
    """Each row's squared distance to its centre, from differences, which don't cancel."""
    xp = rows.xp
    centres, gaps = xp.asarray(centres).astype(rows.dtype), xp.empty(len(rows), rows.dtype)
    for span in rows.spans():
        differences = centres.take(labels[span], axis=0)
        differences -= rows.block(span, rows.dtype)
        gaps[span] = squared_norms(xp, differences)
    return gaps


def distances(rows: Rows, centres: Array) -> Array:
    """The distance from each row to each of some host centres."""
    xp = rows.xp
    rows, centres = about_centres(rows, centres)
    centre_norms = squared_norms(xp, centres)

    def of_block(block: Array) -> Array:
        squares = squared_norms(xp, block)[:, None] - 2 * (block @ centres.T) + centre_norms
        return xp.sqrt(xp.maximum(squares, 0))

    return rows.map(of_block, len(centres))
