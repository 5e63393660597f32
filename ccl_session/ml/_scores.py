"""Scores of a model: summed on the ranks, or here where the data is on none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ccl_session import Comms
from ccl_session.ml._input import Input
from ccl_session.ml._pairing import computed_together
from ccl_session.ml._rowwise import RowFunction, apply_without_session, place_if_live
from ccl_session.ml._share import Expected, Share, checked_columns, with_weights


def score_here(metric: Callable[..., float], y: Any, predicted: Any, sample_weight: Any) -> float:
    """One of scikit-learn's metrics, of data of any kind."""
    y, predicted, sample_weight = computed_together(y, predicted, sample_weight)
    return float(metric(y, predicted, sample_weight=sample_weight))


def weighted_total(
    comms: Comms | None, given: Input, fn: RowFunction, sample_weight: Any = None
) -> tuple[float, int]:
    """The weighted sum of a value of each row, and the number of rows."""
    placed = place_if_live(comms, given, "score")
    if placed is not None:
        placed.require_rows(1, "a score")
        return placed.summarise(_total_job, fn, placed.weights(sample_weight)), placed.total

    values, weights = computed_together(apply_without_session(given, fn, None), sample_weight)
    values = np.asarray(values, np.float64)
    weights = np.asarray(1.0 if weights is None else weights)
    if weights.shape not in ((), values.shape):
        raise ValueError(f"sample_weight has the shape {weights.shape}, not {values.shape}")
    expected = Expected(1, values.dtype, "sample_weight", non_negative=True)
    checked = checked_columns(np, np.atleast_1d(weights), expected).data[:, 0]
    return float((values * checked).sum()), len(values)


def _total_job(share: Share, fn: RowFunction, weights: Any) -> float:
    share = with_weights(share, weights)
    total: float = share.handle.world.allreduce(float(share.weighted_sum(fn(share.rows))))
    return total
