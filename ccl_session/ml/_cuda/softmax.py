"""Launches the kernels of ``softmax.cu``, each of which does what its caller's array form does."""

from __future__ import annotations

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.ml._cuda.launch import source


def loss_and_errors(
    logits: Array, intercepts: Array, codes: Array, weights: Array
) -> tuple[Array, Array]:
    """Return each row's loss, and the errors, which may overwrite the logits."""
    xp = get_array_module(logits)
    errors, losses = xp.ascontiguousarray(logits), xp.empty(len(codes))
    arguments = errors, *errors.shape, intercepts, codes, weights, losses
    source(errors.dtype, "softmax.cu").for_each("loss_and_errors", len(codes), *arguments)
    return losses, errors


def curvature_weights(logits: Array, intercepts: Array, weights: Array) -> Array:
    xp = get_array_module(logits)
    out = xp.empty(len(weights))
    arguments = xp.ascontiguousarray(logits), *logits.shape, intercepts, weights, out
    source(logits.dtype, "softmax.cu").for_each("curvature_weights", len(out), *arguments)
    return out
