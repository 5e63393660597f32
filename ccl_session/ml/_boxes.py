"""Carries whole partitions, such as sparse ones, as the elements of a vector of objects.

A session places rows of dense arrays. Boxed, a partition is one such row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse

from ccl_session.ml._rows import Array, to_host


def box(parts: Sequence[Any]) -> Array:
    boxes = np.empty(len(parts), object)
    for number, part in enumerate(parts):
        boxes[number] = part
    return boxes


def _box_band(*blocks: Any) -> Array:
    if scipy.sparse.issparse(blocks[0]):
        return box([scipy.sparse.hstack(blocks, format="csr")])
    return box([np.hstack(blocks)])


def box_rows(matrix: Any, heights: Sequence[int]) -> Any:
    """One box for each band of rows of a host or Dask matrix."""
    if not isinstance(matrix, da.Array):
        stops = np.cumsum(heights)
        return box([matrix[start:stop] for start, stop in zip(stops - heights, stops, strict=True)])
    bands = matrix.rechunk({0: tuple(heights)}).to_delayed()
    delayed = (dask.delayed(_box_band)(*band) for band in bands)
    return da.concatenate([da.from_delayed(band, (1,), object) for band in delayed])


def unbox(boxes: Array, width: int, sparse: bool = False) -> Any:
    """A rank's boxes as one matrix."""
    if not len(boxes):
        return (scipy.sparse.csr_array if sparse else np.empty)((0, width))
    widths = {part.shape[1] for part in boxes}
    if widths != {width}:
        raise ValueError(f"every partition should have {width} columns, but some have {widths}")
    if not sparse:
        return np.concatenate(list(boxes))
    parts = [scipy.sparse.csr_array(part) for part in boxes]
    return parts[0] if len(parts) == 1 else scipy.sparse.vstack(parts, format="csr")


def row_positions(numbers: Array, heights: Sequence[int]) -> Array:
    """The global numbers of the rows in the boxes with these numbers."""
    starts = np.cumsum([0, *heights])
    runs = [np.arange(starts[number], starts[number + 1]) for number in numbers]
    return np.concatenate([np.empty(0, np.int64), *runs])


def box_like(rows: Array, boxes: Array) -> Array:
    """A job's dense result for the rows of ``boxes``, boxed as they are."""
    stops = np.cumsum([part.shape[0] for part in boxes], dtype=np.int64)
    return box(np.split(to_host(rows), stops)[:-1])


def unbox_dask(boxes: Any, heights: Sequence[int], width: int, dtype: np.dtype[Any]) -> Any:
    chunks, meta = (tuple(heights), (width,)), np.empty((0, 0), dtype)
    return boxes.rechunk(1).map_blocks(unbox, width, new_axis=1, chunks=chunks, meta=meta)
