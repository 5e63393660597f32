"""Functions that treat the rows of arrays, sparse matrices and frames alike."""

from __future__ import annotations

import math
import re
import sys
import zlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from dask.sizeof import sizeof

Rows = Any
_SAMPLE_SIDE = 64
_DEVICE_TYPES = tuple(map(np.dtype, "?bBhHiIqQefdFD"))


def is_frame(rows: Rows) -> bool:
    return hasattr(rows, "iloc")


def is_sparse(rows: Rows) -> bool:
    return hasattr(rows, "tocsr")


def count(rows: Rows, what: str = "data") -> int:
    if not getattr(rows, "shape", None):
        raise TypeError(f"{what} must be an array or a frame with rows, not {type(rows).__name__}")
    return int(rows.shape[0])


def take(rows: Rows, start: int, stop: int) -> Rows:
    return rows if (start, stop) == (0, count(rows)) else _sliced(rows, slice(start, stop))


def _sliced(rows: Rows, which: slice) -> Rows:
    if is_frame(rows):
        return rows.iloc[which]
    return (rows.tocsr() if is_sparse(rows) else rows)[which]


def take_columns(rows: Rows, span: tuple[int, int] | None) -> Rows:
    """Return a range of the columns of a matrix. A ``span`` of None takes all, of any rows."""
    if span is None or span == (0, rows.shape[1]):
        return rows
    if is_frame(rows):
        return rows.iloc[:, slice(*span)]
    return (rows.tocsr() if is_sparse(rows) else rows)[:, slice(*span)]


def take_to_host(rows: Rows, start: int, stop: int) -> Rows:
    part = take(rows, start, stop)
    if is_frame(part):
        return part.to_pandas() if hasattr(part, "to_pandas") else part
    return part.get() if _is_on_device(part) else part


def _is_on_device(rows: Rows) -> bool:
    return type(rows).__module__.startswith("cupy")


def describe(rows: Rows, what: str = "a partition") -> tuple[int, Rows]:
    """Return the number of rows, and their meta: an empty host object of the same type."""
    return count(rows, what), take_to_host(rows, 0, 0).copy()


def nbytes(rows: Rows) -> int:
    """Estimate the size of a copy. Dask's own estimate of a broadcast array is that of one item."""
    return max(int(sizeof(rows)), rows.nbytes if isinstance(rows, np.ndarray) else 0)


def fingerprint(rows: Rows) -> int:
    """Return a checksum of evenly spaced rows and columns. Reading all would slow every load."""
    sample = _sliced(rows, slice(None, None, count(rows) // _SAMPLE_SIDE + 1))
    sample = take_to_host(sample, 0, count(sample))
    if is_sparse(sample):
        entries = sample.tocoo()
        values = np.column_stack([entries.row, entries.col, entries.data])
        values = values[:: len(values) // _SAMPLE_SIDE**2 + 1]
    else:
        values = sample.to_numpy() if is_frame(sample) else np.asarray(sample)
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    values = values[:, :: values.shape[1] // _SAMPLE_SIDE + 1]
    if values.dtype in _DEVICE_TYPES:
        return zlib.crc32(values.tobytes())
    # An object's address says nothing of its value.
    return zlib.crc32(re.sub(r" at 0x\w+", "", ascii(values.tolist())).encode())


def join(parts: Sequence[Rows]) -> Rows:
    """Concatenate the parts. A single part is returned without a copy."""
    first = parts[0]
    if is_sparse(first):
        import scipy.sparse

        return scipy.sparse.vstack(parts, format="csr") if len(parts) > 1 else first.tocsr()
    if len(parts) == 1:
        return first
    if is_frame(first):
        from dask.dataframe.dispatch import concat

        return concat(list(parts))
    if hasattr(first, "append"):  # A frame's index.
        return first.append(list(parts[1:]))
    return _concatenate(parts, axis=0)


def pieces_of(part: Rows | list[Rows]) -> list[Rows]:
    """Return a rank's part as a list, which it is already if it was placed with ``join=False``."""
    return part if isinstance(part, list) else [part]


def _concatenate(arrays: Sequence[Rows], axis: int) -> Rows:
    # NumPy's plain function drops masks.
    is_masked = any(isinstance(array, np.ma.MaskedArray) for array in arrays)
    return np.ma.concatenate(arrays, axis) if is_masked else np.concatenate(arrays, axis)


def join_columns(parts: Sequence[Rows]) -> Rows:
    """Put matrices side by side, by position. Frames get the index of the first with columns."""
    # A part without columns often has a default type rather than the data's.
    parts = [part for part in parts if part.shape[1:] != (0,)] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    if is_sparse(first):
        import scipy.sparse

        return scipy.sparse.hstack(parts, format="csr")
    if is_frame(first):
        from dask.dataframe.dispatch import concat

        unlabelled = [part.reset_index(drop=True) for part in parts]
        return concat(unlabelled, axis=1).set_axis(first.index)
    return _concatenate(parts, axis=1)


def common_meta(described: Sequence[tuple[int, Rows]], what: str) -> Rows:
    """Return a meta whose type can hold all the parts, given what ``describe`` said of each.

    Empty parts are left out, as they often have default types rather than the data's.
    """
    metas = [meta for rows, meta in described if rows] or [described[0][1]]
    forms = {
        (type(meta).__name__, tuple(getattr(meta, "columns", meta.shape[1:]))) for meta in metas
    }
    if len(forms) > 1:
        raise ValueError(f"{what} differ in kind, columns or row shape: {sorted(forms, key=str)}")
    try:
        return join(metas)
    except (AttributeError, TypeError) as error:  # As Dask raises for unlike categories.
        names = getattr(metas[0], "columns", ["values"])
        by_column = zip(names, *map(_types, metas), strict=True)
        kinds = {name: {_type_name(dtype) for dtype, _ in types} for name, *types in by_column}
        unlike = {name: sorted(found) for name, found in kinds.items() if len(found) > 1}
        raise TypeError(f"{what} have types that cannot be joined: {unlike}") from error


def _type_name(dtype: Any) -> str:
    return f"categories of {dtype.categories.dtype}" if hasattr(dtype, "categories") else str(dtype)


def common_block_meta(
    described: Sequence[Sequence[tuple[int, Rows]]], what: str
) -> tuple[Rows, tuple[int, ...]]:
    """Like ``common_meta``, for a matrix in rows of blocks. Also return the blocks' widths."""
    for number, row in enumerate(described):
        if len(set(lengths := [length for length, _ in row])) > 1:
            raise ValueError(f"{what} in block row {number} differ in length: {lengths}")
    metas = [
        common_meta(column, f"{what} in block column {number}")
        for number, column in enumerate(zip(*described, strict=True))
    ]
    if dimensions := {meta.ndim for meta in metas} - {2}:
        raise ValueError(f"blocks must be 2D, but {what} have {min(dimensions)} dimension(s)")
    if len(kinds := {type(meta).__name__ for meta in metas if meta.shape[1]}) > 1:
        raise ValueError(f"{what} differ in kind: {sorted(kinds)}")
    return join_columns(metas), tuple(meta.shape[1] for meta in metas)


def is_of_type(part: Rows, meta: Rows) -> bool:
    if part.shape[1:] != meta.shape[1:] or is_frame(part) != is_frame(meta):
        return False
    return _types(part) == _types(meta)


def _types(rows: Rows) -> list[Any]:
    # Categorical types are equal in any order of their categories, but their codes are not.
    dtypes = rows.dtypes if hasattr(rows, "columns") else [rows.dtype]
    return [(dtype, list(getattr(dtype, "categories", ()))) for dtype in dtypes]


def assemble(meta: Rows, parts: Sequence[Rows]) -> Rows:
    """Concatenate the parts, and give the result the type of ``meta``."""
    filled = [part for part in parts if count(part)]
    if not filled:
        return meta
    if not is_frame(meta):
        return join([part.astype(meta.dtype, copy=False) for part in filled])
    alike = all(is_of_type(part, meta) for part in filled)
    return join(filled if alike else [meta, *filled])


def assemble_strips(meta: Rows, strips: Sequence[Sequence[Rows]]) -> Rows:
    """Like ``assemble``, where each part is a strip of pieces that lie side by side."""
    if not is_numeric_array(meta) or sum(map(len, strips)) < 2:
        return assemble(meta, [join_columns(strip) for strip in strips])
    # Joining twice would copy twice.
    xp = sys.modules["cupy"] if _is_on_device(strips[0][0]) else np
    whole = xp.empty((sum(count(strip[0]) for strip in strips), *meta.shape[1:]), meta.dtype)
    top = 0
    for strip in strips:
        band, left = whole[top : top + count(strip[0])], 0
        for piece in strip:
            if meta.ndim != 2:
                band[...] = piece
            else:
                band[:, left : left + piece.shape[1]] = piece
                left += piece.shape[1]
        top += len(band)
    return whole


def is_numeric_array(rows: Rows) -> bool:
    """Return whether it is a plain NumPy array of a type that every backend can hold and send."""
    return type(rows) is np.ndarray and rows.dtype in _DEVICE_TYPES


def to_device(xp: ModuleType, rows: Rows) -> Rows:
    """Move a numeric array to the memory that ``xp`` uses. Anything else stays on the host."""
    return xp.asarray(rows) if xp is not np and is_numeric_array(rows) else rows


def read_only_view(rows: Rows) -> Rows:
    """Return a view that a job cannot write through, as far as the library allows."""
    if isinstance(rows, np.ndarray):
        rows = rows.view()
        rows.flags.writeable = False
    return rows.copy(deep=False) if is_frame(rows) else rows
