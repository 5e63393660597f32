"""A matrix in one process, on the host or a GPU, that is read in blocks of bounded size."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ccl_session._common.arrays import Array

# Elements of a block: a CPU's should stay in cache, a GPU's should hide the cost of a launch.
HOST_BLOCK = 1 << 17
DEVICE_BLOCK = 1 << 24


def block_elements(xp: Any) -> int:
    return HOST_BLOCK if xp is np else DEVICE_BLOCK


def spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def squared_norms(xp: Any, block: Array) -> Array:
    # CuPy's einsum would make one tiny matrix product for each row.
    return np.einsum("ij,ij->i", block, block) if xp is np else (block * block).sum(axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Rows that keep their stored type, so that no converted copy of them all is ever made."""

    data: Array
    """An ``xp`` array of any real type, or a SciPy CSR matrix."""
    xp: Any
    dtype: np.dtype[Any]
    """The type of results."""
    origin: Array | None = None
    """A point that dense blocks are measured from."""

    def __len__(self) -> int:
        return int(self.data.shape[0])

    @property
    def width(self) -> int:
        return int(self.data.shape[1])

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.data))

    def about(self, origin: Array | None) -> Rows:
        """The same rows less ``origin``."""
        return dataclasses.replace(self, origin=None if origin is None else self.xp.asarray(origin))

    def spans(self, width: int = 1, least: int = 1) -> Iterator[slice]:
        """Blocks that stay small, also when ``width`` values are made from each row."""
        step = block_elements(self.xp) // max(self.width, width, 1)
        return spans(len(self), max(step, least))

    def block(self, which: slice | Array, dtype: Any = np.float64) -> Array:
        """Some rows, dense. The result may be a view, and must not be written to."""
        block = self.xp.asarray(self.data[which].toarray()) if self.is_sparse else self.data[which]
        if self.origin is None:
            return block.astype(dtype, copy=False)
        block = block.astype(dtype)
        block -= self.origin
        return block

    def map(self, fn: Callable[[Array], Array], width: int = 1, dtype: Any = None) -> Array:
        """``fn`` of every float64 block, joined. ``width`` is that of its widest array."""
        sample = fn(self.xp.zeros((1, self.width)))
        out = self.xp.empty((len(self), *sample.shape[1:]), self.dtype if dtype is None else dtype)
        for span in self.spans(width):
            out[span] = fn(self.block(span))
        return out

    def times(self, right: Array) -> Array:
        """``self @ right``, in the type of ``right``."""
        out = self.xp.zeros((len(self), right.shape[1]), right.dtype)
        if not self.is_sparse:
            for span in self.spans(right.shape[1], least=64):
                out[span] = self.block(span, right.dtype) @ right
        elif self.data.nnz:
            out[...] = self._sparse @ right
        return out

    def transposed_times(self, right: Array) -> Array:
        """``self.T @ right``, in the type of ``right``."""
        out = self.xp.zeros((self.width, right.shape[1]), right.dtype)
        if not self.is_sparse:
            for span in self.spans(right.shape[1], least=64):
                out += self.block(span, right.dtype).T @ right[span]
        elif self.data.nnz:
            out[...] = self._sparse_transposed @ right
        return out

    @functools.cached_property
    def _sparse(self) -> Any:
        return self.data if self.xp is np else _upload(self.data)

    @functools.cached_property
    def _sparse_transposed(self) -> Any:
        # A GPU multiplies by a transposed view with atomic sums, whose order varies.
        return self.data.T if self.xp is np else _upload(self.data.T)


def _upload(matrix: Any) -> Any:
    from cupyx.scipy.sparse import csr_matrix

    return csr_matrix(scipy.sparse.csr_matrix(matrix))
