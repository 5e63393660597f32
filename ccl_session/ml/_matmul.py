"""The matrix product on the session's grid."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from typing import Any

import numpy as np
import pandas as pd

from ccl_session import Comms, Shards, progress
from ccl_session._common.arrays import Array
from ccl_session.ml._blocks import BlockMatrix, LocalBlock, Output, distribute_blocks, load_block
from ccl_session.ml._distributed import session_for
from ccl_session.ml._input import MatrixInput, column_types, is_distributed, is_sparse, meta_of
from ccl_session.ml._local import MatrixSpec
from ccl_session.ml._rows import batches, block_elements

# With narrower panels, the local product would be bound by memory bandwidth.
MIN_PANEL_WIDTH = 256


def matmul(a: Any, b: Any, *, comms: Comms | None = None) -> Any:
    """Multiply two dense matrices on the session's grid, by the SUMMA algorithm.

    A rank holds only its 2D blocks of the three matrices, and one panel of each operand. Frames are
    multiplied by position, not by label. Operands from ``comms.distribute(x, layout="blocks")`` are
    used where they are.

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
        those of ``a``. If that is in blocks, so is a matrix result.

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
    is_vector, columns = b_meta.ndim == 1, getattr(b_meta, "columns", None)
    blocks = distribute_blocks(comms, _as_column(b) if is_vector else b, right)
    if blocks.shape[0] != left.width:
        raise ValueError(f"a has {left.width} columns, but b has {blocks.shape[0]} rows")
    index = a.index if isinstance(a, pd.DataFrame) else None
    matrix = BlockMatrix(comms, MatrixInput(a, a_meta, left, index), "matmul")
    arguments = blocks, right, is_vector, columns
    return matrix.run_with_output(_job, *arguments, in_blocks=not is_vector, columns=columns)[1]


def _as_column(vector: Any) -> Any:
    vector = vector.to_dask() if isinstance(vector, Shards) else vector
    return vector.to_frame() if hasattr(vector, "to_frame") else vector[:, None]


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


def _job(
    a: LocalBlock, part: Any, spec: MatrixSpec, is_vector: bool, names: pd.Index | None
) -> tuple[None, Output]:
    b = load_block(a.handle, part, spec)
    product = _summa(a, b, spec.dtype)
    if is_vector:  # The first grid column has all of it.
        return None, Output(product.ravel())
    names = pd.RangeIndex(spec.width) if names is None else names
    return None, Output(product, columns=names[b.columns])


def _summa(a: LocalBlock, b: LocalBlock, dtype: np.dtype[Any]) -> Array:
    """Return this rank's block of the product."""
    handle, xp, (row, col) = a.handle, a.block.xp, a.handle.coords
    (m, k), n, height, width = a.shape, b.shape[1], len(a.block), b.block.width

    # The width depends only on sizes that every rank knows, so all ranks use the same panels.
    panel = max(MIN_PANEL_WIDTH, 8 * block_elements(xp) // max(m, n, 1))
    edges = sorted({*a.column_edges, *b.row_edges, *range(0, k, panel)})
    product = xp.zeros((height, width), dtype)
    for start, stop in itertools.pairwise(edges):
        a_root = bisect_right(a.column_edges, start) - 1
        b_root = bisect_right(b.row_edges, start) - 1
        a_panel = xp.empty((height, stop - start), dtype)
        b_panel = xp.empty((stop - start, width), dtype)
        if col == a_root:
            a_panel[...] = a.block.data[:, start - a.columns.start : stop - a.columns.start]
        if row == b_root:
            b_panel[...] = b.block.data[start - b.rows.start : stop - b.rows.start]
        handle.row.broadcast(a_panel, root=a_root, out=a_panel)
        handle.col.broadcast(b_panel, root=b_root, out=b_panel)
        for batch in batches(height, max(MIN_PANEL_WIDTH, block_elements(xp) // max(width, 1))):
            product[batch] += a_panel[batch] @ b_panel
        progress(handle, stop, k)
    return product
