"""The matrix product on the session's grid."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd

from ccl_session import Comms, progress
from ccl_session._common.arrays import Array
from ccl_session.ml import _grid
from ccl_session.ml._input import Input, column_types, is_distributed, is_sparse, meta_of
from ccl_session.ml._placed import Placed, distribute, session_for
from ccl_session.ml._rows import block_elements, spans
from ccl_session.ml._share import Expected, Share, agreed, checked_columns

# Narrower panels would leave the local product waiting for memory.
LEAST_PANEL = 256


def matmul(a: Any, b: Any, *, comms: Comms | None = None) -> Any:
    """``a @ b`` by SUMMA, of the same kind and with the same rows and partitions as ``a``.

    ``a`` is a dense matrix, and ``b`` a dense matrix or vector. Each may be a NumPy or Dask array,
    a frame or Shards. Frames are multiplied by position, not by label. No rank holds more than its
    blocks of the three matrices and a pair of panels.
    """
    comms = session_for("matmul", comms, a, b)
    (a, a_header), (b, b_header) = _read(a, "a", (2,)), _read(b, "b", (1, 2))
    types = [*column_types(a_header, "a"), *column_types(b_header, "b")]
    if (dtype := np.result_type(*types)).kind not in "biufc":
        raise ValueError(f"a and b must hold numbers, but their common type is {dtype}")

    left = Expected(a_header.shape[1], dtype, "a", finite=False)
    right = Expected(b_header.shape[1] if b_header.ndim == 2 else 1, dtype, "b", finite=False)
    shards = distribute(comms, b)
    if sum(shards.counts) != left.width:
        raise ValueError(f"a has {left.width} columns, but b has {sum(shards.counts)} rows")
    index = a.index if isinstance(a, pd.DataFrame) else None
    placed = Placed(comms, Input(a, a_header, left, index), "matmul")
    arguments = shards, shards.positions, right, b_header.ndim == 1
    return placed.map_rows(_summa, *arguments, columns=getattr(b_header, "columns", None))


def _read(data: Any, name: str, dimensions: tuple[int, ...]) -> tuple[Any, Any]:
    """The data, and host data that shows its columns."""
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, but matmul needs dense data")
    if not is_distributed(data) and not isinstance(data, pd.DataFrame):
        data = np.asarray(data)
    header = meta_of(data) if is_distributed(data) else data
    if header.ndim not in dimensions or 0 in header.shape[1:]:
        wanted = " or ".join(f"{count}D" for count in dimensions)
        found = "no columns" if header.ndim in dimensions else f"{header.ndim} dimension(s)"
        raise ValueError(f"{name} must be {wanted} and have columns, but has {found}")
    return data, header


def _summa(share: Share, part: Any, positions: Array, expected: Expected, vector: bool) -> Array:
    handle, xp, dtype = share.handle, share.rows.xp, expected.dtype
    (row, col), pcols = handle.coords, handle.shape[1]
    with agreed(handle):
        b_rows = checked_columns(xp, part, expected)

    # The inner dimension is summed in the order in which b's rows lie on the ranks.
    counts = _grid.heights(handle.world, len(positions))
    inner = handle.world.allgatherv(positions, counts)
    a_bands, b_bands = _grid.bands(len(inner), pcols), _grid.bands(expected.width, pcols)
    a = _grid.dense_block(
        handle, share.rows.data, [_run_or(inner[band]) for band in a_bands], dtype
    )
    b = _grid.dense_block(handle, b_rows.data, b_bands, dtype)
    a_starts = np.array([band.start for band in a_bands])
    b_starts = np.cumsum([0, *counts])[:-1:pcols]

    # Sizes that every rank knows, so that all cut the same panels.
    panel = max(LEAST_PANEL, 8 * block_elements(xp) // max(share.total, expected.width, 1))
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
        for span in spans(len(a), max(LEAST_PANEL, block_elements(xp) // max(b.shape[1], 1))):
            product[span] += a_panel[span] @ b_panel
        progress(handle, stop, len(inner))

    result = _grid.own_rows(handle, product, len(share.rows), b_bands)
    return result[:, 0] if vector else result


def _run_or(columns: Array) -> slice | Array:
    """A slice where that selects the same, since it copies nothing."""
    if len(columns) and (np.diff(columns) == 1).all():
        return slice(int(columns[0]), int(columns[-1]) + 1)
    return columns
