"""The Cholesky factor of a Gram matrix, where that is as good as a QR of the rows."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from ccl_session._common.arrays import Array

# A Gram matrix loses as many digits as its condition number has. This leaves nine.
MAX_CONDITION = 1e7


def scaled_cholesky(gram: Array, penalty: float = 0) -> tuple[Array, Array] | None:
    """Factorise ``gram + penalty * I``, or return None if that is inexact.

    Return the upper factor of the matrix with a unit diagonal, whose condition number is the one
    that matters, and the scales that give it that diagonal.
    """
    scales = 1 / np.sqrt(gram.diagonal() + penalty)
    scaled = gram * scales
    scaled *= scales[:, None]
    np.fill_diagonal(scaled, 1)
    try:
        upper = np.linalg.cholesky(scaled.T).T  # Unlike SciPy's, it releases the GIL.
    except np.linalg.LinAlgError:
        return None
    norm = np.abs(scaled, out=scaled).sum(axis=1).max()
    is_accurate = scipy.linalg.lapack.dpocon(upper, norm)[0] * MAX_CONDITION > 1
    return (upper, scales) if is_accurate else None


def r_from_gram(gram: Array) -> Array | None:
    """Return the R of a QR of the rows whose Gram matrix this is, or None if that is inexact."""
    used = np.flatnonzero(gram.any(axis=0))
    squares, limits = gram.diagonal()[used], np.finfo(np.float64)
    # Squares leave the range of floats sooner than a QR's values do.
    if not len(used) or not (squares.min() > limits.tiny**0.5 and squares.max() < limits.max):
        return None
    if (found := scaled_cholesky(gram[np.ix_(used, used)])) is None:
        return None
    factor = np.zeros_like(gram)
    factor[np.ix_(used, used)] = found[0] / found[1]
    return factor
