"""The matrix product on the session's grid."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd

from ccl_session import Comms, progress
from ccl_session._common.arrays import Array
from ccl_session.ml import _grid
from ccl_session.ml._distributed import DistributedMatrix, distribute, session_for
from ccl_session.ml._input import MatrixInput, column_types, is_distributed, is_sparse, meta_of
from ccl_session.ml._local import LocalMatrix, MatrixSpec, checked_columns, errors_on_all_ranks
from ccl_session.ml._rows import batches, block_elements

# With narrower panels, the local product would be bound by memory bandwidth.
MIN_PANEL_WIDTH = 256


def matmul(a: Any, b: Any, *, comms: Comms | None = None) -> Any:
    """Multiply two dense matrices on the session's grid, by the SUMMA algorithm.

    A rank holds only its 2D blocks of the three matrices, and one panel of each operand. Frames are
    multiplied by position, not by label.

    Parameters
    ----------
    a : array-like, Dask collection or Shards of shape (m, k)
        The left operand.
    b : array-like, Dask collection or Shards of shape (k, n) or (k,)
        The right operand.
    comms : Comms, optional
        The session to multiply on. It may be left out if an operand is ``Shards``.

    Returns
    -------
    array, frame or Shards of shape (m, n) or (m,)
        ``a @ b``, in the type that NumPy would give. The container, row order and partitions are
        those of ``a``.

    Raises
    ------
    TypeError
        If an operand is sparse, or the session's client is asynchronous.
    ValueError
        If there is no session, an operand is not numeric, or the shapes don't match.

    Examples
    --------
    >>> from ccl_session import ml
    >>> ml.matmul([[1, 2], [3, 4]], [[1, 0], [1, 1]], comms=comms).tolist()
    [[3, 2], [7, 4]]
    """
    comms = session_for("matmul", comms, a, b)
    (a, a_meta), (b, b_meta) = _read(a, "a", (2,)), _read(b, "b", (1, 2))
    types = [*column_types(a_meta, "a"), *column_types(b_meta, "b")]
    if (dtype := np.result_type(*types)).kind not in "biufc":
        raise ValueError(f"a and b must hold numbers, but their common type is {dtype}")

    left = MatrixSpec(a_meta.shape[1], dtype, "a", finite=False)
    right = MatrixSpec(b_meta.shape[1] if b_meta.ndim == 2 else 1, dtype, "b", finite=False)
    shards = distribute(comms, b)
    if sum(shards.counts) != left.width:
        raise ValueError(f"a has {left.width} columns, but b has {sum(shards.counts)} rows")
    index = a.index if isinstance(a, pd.DataFrame) else None
    matrix = DistributedMatrix(comms, MatrixInput(a, a_meta, left, index), "matmul")
    arguments = shards, shards.positions, right, b_meta.ndim == 1
    return matrix.map_rows(_summa, *arguments, columns=getattr(b_meta, "columns", None))


def _read(data: Any, name: str, dimensions: tuple[int, ...]) -> tuple[Any, Any]:
    """Check an operand. Return it, and a host array or frame with the same columns."""
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, but matmul needs dense data")
    if not is_distributed(data) and not isinstance(data, pd.DataFrame):
        data = np.asarray(data)
    meta = meta_of(data) if is_distributed(data) else data
    if meta.ndim not in dimensions or 0 in meta.shape[1:]:
        wanted = " or ".join(f"{count}D" for count in dimensions)
        found = "no columns" if meta.ndim in dimensions else f"{meta.ndim} dimension(s)"
        raise ValueError(f"{name} must be {wanted} and have columns, but has {found}")
    return data, meta


def _summa(
    local: LocalMatrix, part: Any, positions: Array, spec: MatrixSpec, vector: bool
) -> Array:
    handle, xp, dtype = local.handle, local.rows.xp, spec.dtype
    (row, col), pcols = handle.coords, handle.shape[1]
    with errors_on_all_ranks(handle):
        b_rows = checked_columns(xp, part, spec)

    # The inner dimension is summed in the order in which b's rows lie on the ranks.
    counts = _grid.row_counts(handle.world, len(positions))
    inner = handle.world.allgatherv(positions, counts)
    a_bands, b_bands = _grid.split_evenly(len(inner), pcols), _grid.split_evenly(spec.width, pcols)
    a = _grid.dense_block(
        handle, local.rows.data, [_slice_if_contiguous(inner[band]) for band in a_bands], dtype
    )
    b = _grid.dense_block(handle, b_rows.data, b_bands, dtype)
    a_starts = np.array([band.start for band in a_bands])
    b_starts = np.cumsum([0, *counts])[:-1:pcols]

    # The width depends only on sizes that every rank knows, so all ranks use the same panels.
    panel = max(MIN_PANEL_WIDTH, 8 * block_elements(xp) // max(local.total, spec.width, 1))
    edges = np.unique([*a_starts, *b_starts, *range(0, len(inner), panel), len(inner)]).tolist()
    product = xp.zeros((len(a), b.shape[1]), dtype)
    for start, stop in itertools.pairwise(edges):
        a_root = int(np.searchsorted(a_starts, start, "right")) - 1
        b_root = int(np.searchsorted(b_starts, start, "right")) - 1
        a_panel = xp.empty((len(a), stop - start), dtype)
        b_panel = xp.empty((stop - start, b.shape[1]), dtype)
        if col == a_root:
            a_panel[...] = a[:, start - a_starts[col] : stop - a_starts[col]]
        if row == b_root:
            b_panel[...] = b[start - b_starts[row] : stop - b_starts[row]]
        handle.row.broadcast(a_panel, root=a_root, out=a_panel)
        handle.col.broadcast(b_panel, root=b_root, out=b_panel)
        for batch in batches(
            len(a), max(MIN_PANEL_WIDTH, block_elements(xp) // max(b.shape[1], 1))
        ):
            product[batch] += a_panel[batch] @ b_panel
        progress(handle, stop, len(inner))

    result = _grid.own_rows(handle, product, len(local.rows), b_bands)
    return result[:, 0] if vector else result


def _slice_if_contiguous(columns: Array) -> slice | Array:
    """Return consecutive indices as a slice, since indexing with a slice makes no copy."""
    if len(columns) and (np.diff(columns) == 1).all():
        return slice(int(columns[0]), int(columns[-1]) + 1)
    return columns
