"""Scores of a model, computed on the ranks if the data is there, and else on the client."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ccl_session import Comms
from ccl_session.ml._alignment import compute_together
from ccl_session.ml._input import MatrixInput
from ccl_session.ml._local import LocalMatrix, MatrixSpec, checked_columns, with_weights
from ccl_session.ml._rowwise import RowFunction, apply_without_session, distribute_if_live


def score_on_client(
    metric: Callable[..., float], y: Any, predicted: Any, sample_weight: Any
) -> float:
    """Bring the data to the client, and apply one of scikit-learn's metrics."""
    y, predicted, sample_weight = compute_together(y, predicted, sample_weight)
    return float(metric(y, predicted, sample_weight=sample_weight))


def weighted_total(
    comms: Comms | None, checked: MatrixInput, fn: RowFunction, sample_weight: Any = None
) -> tuple[float, int]:
    """Return the weighted sum of ``fn`` over the rows, and the number of rows."""
    matrix = distribute_if_live(comms, checked, "score")
    if matrix is not None:
        matrix.require_rows(1, "a score")
        return matrix.run(_total_job, fn, matrix.weights(sample_weight)), matrix.total

    values, weights = compute_together(apply_without_session(checked, fn, None), sample_weight)
    values = np.asarray(values, np.float64)
    weights = np.asarray(1.0 if weights is None else weights)
    if weights.shape not in ((), values.shape):
        raise ValueError(f"sample_weight has the shape {weights.shape}, not {values.shape}")
    spec = MatrixSpec(1, values.dtype, "sample_weight", non_negative=True)
    weights = checked_columns(np, np.atleast_1d(weights), spec).data[:, 0]
    return float((values * weights).sum()), len(values)


def _total_job(local: LocalMatrix, fn: RowFunction, weights: Any) -> float:
    local = with_weights(local, weights)
    total: float = local.handle.world.allreduce(float(local.weighted_sum(fn(local.rows))))
    return total
