"""One rank's terms of a logistic regression's loss, and of its first two derivatives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda import softmax as kernels
from ccl_session.ml._gram import WeightedRows
from ccl_session.ml._rows import Rows, batches, block_elements, column_sums


def log_probabilities(xp: Any, logits: Array) -> Array:
    """Return the log-softmax of logits with a row for each class, or one row for two classes."""
    if len(logits) == 1:
        return xp.minimum(xp.concatenate([-logits, logits]), 0) - xp.log1p(xp.exp(-abs(logits)))
    logits = logits - logits.max(axis=0)
    return logits - xp.log(xp.exp(logits).sum(axis=0))


class LocalLoss:
    """The weighted loss of centred rows, whose classes are ``codes``.

    A point is on the host. It has a row of coefficients for each logit, and then the intercept.
    """

    def __init__(self, rows: Rows, codes: Array, weights: Array) -> None:
        self._rows, self._weights = rows, weights
        self._codes = rows.xp.asarray(codes, np.int64)

    def value_and_gradient(self, point: Array) -> Array:
        """Return the loss, followed by the flattened gradient."""
        xp = self._rows.xp
        value, slopes, offsets = xp.zeros(1), xp.zeros(point[:, :-1].shape), xp.zeros(len(point))
        for batch, block, logits, intercepts in self._blocks(point):
            loss, errors = self._loss_and_errors(batch, logits, intercepts)
            value += loss
            is_rows = isinstance(block, Rows)
            slopes += block.transposed_matmul(errors.T).T if is_rows else errors @ block
            offsets += column_sums(xp, errors.T)
        return np.append(to_host(value), np.column_stack([to_host(slopes), to_host(offsets)]))

    def curvature(self, point: Array, is_dense: bool) -> Array:
        """Return the mean of the Hessian's diagonal blocks, or only its diagonal."""
        rows, xp = self._rows, self._rows.xp
        weights = xp.empty(len(rows))
        for batch, _, logits, intercepts in self._blocks(point):
            weights[batch] = self._curvature_weights(batch, logits, intercepts)
        if not is_dense:
            squares = self._sparse_squares if rows.is_sparse else self._dense_squares
            return np.append(squares(weights), float(weights.sum()))
        ones = Rows(xp.ones((len(rows), 1), rows.dtype), xp, rows.dtype)
        return to_host(WeightedRows(rows, ones, weights).gram())

    def _blocks(self, point: Array) -> Iterator[tuple[slice, Any, Array, Array]]:
        """Yield batches, with their rows, their logits without the intercepts, and those.

        The rows are a dense block, or ``Rows`` that are best multiplied as they are stored.
        """
        rows, xp = self._rows, self._rows.xp
        factors, intercepts = (xp.asarray(np.array(x)) for x in (point[:, :-1], point[:, -1]))
        if rows.is_sparse:
            yield slice(None), rows, rows.matmul(factors.T).T, intercepts
        elif rows.has_kernels and len(point) == 1:
            for batch in batches(len(rows), block_elements(xp)):
                part = dataclasses.replace(rows, data=rows.data[batch])
                yield batch, part, part.matmul(factors.T).T, intercepts
        else:
            for batch, block in rows.blocks(len(point) + 1):
                yield batch, block, factors @ block.T, intercepts

    def _loss_and_errors(
        self, batch: slice, logits: Array, intercepts: Array
    ) -> tuple[Array, Array]:
        """Return the batch's loss, and its derivative by each logit."""
        xp, codes, weights = self._rows.xp, self._codes[batch], self._weights[batch]
        if cuda.kernels_available(xp):
            losses, errors = kernels.loss_and_errors(logits, intercepts, codes, weights)
            return column_sums(xp, losses), errors
        logs = log_probabilities(xp, logits + intercepts[:, None])
        truth, last = (codes == xp.arange(len(logs))[:, None]) * weights, -len(logits)
        return -(logs * truth).sum(), xp.exp(logs[last:]) * weights - truth[last:]

    def _curvature_weights(self, batch: slice, logits: Array, intercepts: Array) -> Array:
        xp, weights = self._rows.xp, self._weights[batch]
        if cuda.kernels_available(xp):
            return kernels.curvature_weights(logits, intercepts, weights)
        logs = log_probabilities(xp, logits + intercepts[:, None])
        return (xp.exp(logs) * -xp.expm1(logs)).mean(axis=0) * weights

    def _dense_squares(self, weights: Array) -> Array:
        return to_host(self._rows.power_sums(weights))[1]

    def _sparse_squares(self, weights: Array) -> Array:
        data, width, weights = self._rows.data, self._rows.width, to_host(weights)
        origin, factors = to_host(self._rows.origin), np.repeat(weights, np.diff(data.indptr))
        squares = (data.data - origin[data.indices]) ** 2
        zeros = np.maximum(weights.sum() - np.bincount(data.indices, factors, width), 0)
        return np.bincount(data.indices, factors * squares, width) + zeros * origin**2
