"""A matrix in one process, on the host or a GPU, that is read in blocks of bounded size."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda import launch
from ccl_session.ml._cuda import rows as kernels

# Elements in a block: few enough for a CPU's cache, and enough to amortise a GPU's kernel launch.
HOST_BLOCK = 1 << 17
DEVICE_BLOCK = 1 << 24


def block_elements(xp: Any) -> int:
    return HOST_BLOCK if xp is np else DEVICE_BLOCK


def batches(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def squared_norms(xp: Any, block: Array) -> Array:
    # CuPy's einsum would make one tiny matrix product for each row.
    return np.einsum("ij,ij->i", block, block) if xp is np else (block * block).sum(axis=1)


def column_sums(xp: Any, block: Array, weights: Array | None = None) -> Array:
    """Sum over axis 0, in float64."""
    if launch.supports(xp, matrix := block[:, None] if block.ndim == 1 else block):
        return kernels.column_sums(matrix, None, weights)[0].reshape(block.shape[1:])
    if block.ndim == 1 and weights is None:
        return block.sum(dtype=np.float64)
    # BLAS is faster than `sum`, which on a GPU shares only the columns among the processors.
    weights = xp.ones(len(block)) if weights is None else weights
    return weights @ block.astype(np.float64, copy=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Rows in their stored type. Only one block at a time is converted, which bounds memory."""

    data: Array
    """An ``xp`` array of any real type, or a SciPy CSR matrix."""
    xp: Any
    dtype: np.dtype[Any]
    """The type of results."""
    origin: Array | None = None
    """A point that is subtracted from every row that is read or multiplied."""

    def __len__(self) -> int:
        return int(self.data.shape[0])

    @property
    def width(self) -> int:
        return int(self.data.shape[1])

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.data))

    @property
    def has_kernels(self) -> bool:
        """Whether the CUDA kernels that compute in float64 can read these rows."""
        origin = self.origin
        suits = origin is None or (origin.dtype == np.float64 and origin.shape == (self.width,))
        return suits and launch.supports(self.xp, self.data)

    def centred_at(self, origin: Array | None) -> Rows:
        """Return the same rows, with ``origin`` subtracted from each block as it is read."""
        origin = None if origin is None else self.xp.asarray(origin, order="C")
        return dataclasses.replace(self, origin=origin)

    def batches(self, width: int = 1, min_rows: int = 1) -> Iterator[slice]:
        """Return slices of rows that are small, even if each row yields ``width`` values."""
        step = block_elements(self.xp) // max(self.width, width, 1)
        return batches(len(self), max(step, min_rows))

    def block(self, which: slice | Array, dtype: Any = np.float64) -> Array:
        """Return some rows as a dense array. It may be a view, so don't write to it."""
        if self.origin is not None and dtype == np.float64 and self.has_kernels:
            stored = self.xp.ascontiguousarray(self.data[which])
            kernels.read(stored, self.origin, None, out := self.xp.empty(stored.shape))
            return out
        block = self.xp.asarray(self.data[which].toarray()) if self.is_sparse else self.data[which]
        if self.origin is None:
            return block.astype(dtype, copy=False)
        return self._subtract_origin(block, self.xp.empty(block.shape, dtype))

    def take(self, indices: Array) -> Array:
        """Return a few float64 rows on the host, given their indices on the host."""
        if self.has_kernels:
            return to_host(kernels.take(self.data, self.origin, self.xp.asarray(indices, np.int64)))
        return to_host(self.block(indices if self.is_sparse else self.xp.asarray(indices)))

    def read_into(self, which: slice, out: Array, scales: Array | None) -> None:
        """Write a block to ``out``, with each row multiplied by its scale if there are any."""
        if self.has_kernels:
            kernels.read(self.data[which], self.origin, scales, out)
            return
        if self.is_sparse or self.origin is None:
            out[...] = self.block(which)
        else:
            self._subtract_origin(self.data[which], out)
        if scales is not None:
            out *= scales[:, None]

    def _subtract_origin(self, block: Array, out: Array) -> Array:
        assert self.origin is not None
        # By itself, a subtraction would round to its operands' type, even if `out` is wider.
        precision = np.result_type(self.origin.dtype, out.dtype)
        return self.xp.subtract(block, self.origin, out=out, dtype=precision)

    def blocks(
        self, width: int = 1, min_rows: int = 1, dtype: Any = np.float64
    ) -> Iterator[tuple[slice, Array]]:
        return ((batch, self.block(batch, dtype)) for batch in self.batches(width, min_rows))

    def dense_blocks(self, min_rows: int) -> Iterator[Array]:
        return (block for _, block in self.blocks(min_rows=min_rows))

    def power_sums(self, weights: Array | None) -> Array:
        """Return the weighted sums of dense columns, and below them those of their squares."""
        if self.has_kernels:
            return kernels.column_sums(self.data, self.origin, weights)
        assert self.origin is not None  # So each block is a copy.
        xp, sums = self.xp, self.xp.zeros((2, self.width))
        for batch, block in self.blocks():
            factors = None if weights is None else weights[batch]
            sums[0] += column_sums(xp, block, factors)
            sums[1] += column_sums(xp, xp.square(block, out=block), factors)
        return sums

    def map(self, fn: Callable[[Array], Array], width: int = 1, dtype: Any = None) -> Array:
        """Apply ``fn`` to each float64 block, and join the results.

        ``width`` is the number of columns in the widest array that ``fn`` makes.
        """
        sample = fn(self.xp.zeros((1, self.width)))
        out = self.xp.empty((len(self), *sample.shape[1:]), self.dtype if dtype is None else dtype)
        for batch, block in self.blocks(width):
            out[batch] = fn(block)
        return out

    def matmul(self, right: Array) -> Array:
        """Return ``self @ right``, in the type of ``right``."""
        if (vector := self._as_kernel_vector(right)) is not None:
            return kernels.row_products(self.data, self.origin, vector)[:, None]
        out = self.xp.zeros((len(self), right.shape[1]), right.dtype)
        if not self.is_sparse:
            for batch, block in self.blocks(right.shape[1], 64, right.dtype):
                out[batch] = block @ right
            return out
        if self.data.nnz:
            out[...] = self._sparse_product(self._sparse, right)
        if self.origin is not None:
            out -= self.origin @ right
        return out

    def transposed_matmul(self, right: Array) -> Array:
        """Return ``self.T @ right``, in the type of ``right``."""
        if (vector := self._as_kernel_vector(right)) is not None:
            return kernels.column_sums(self.data, self.origin, vector)[0, :, None]
        out = self.xp.zeros((self.width, right.shape[1]), right.dtype)
        if not self.is_sparse:
            for batch, block in self.blocks(right.shape[1], 64, right.dtype):
                out += block.T @ right[batch]
            return out
        if self.data.nnz:
            out[...] = self._sparse_product(self._sparse_transposed, right)
        if self.origin is not None:
            out -= self.origin[:, None] * column_sums(self.xp, right)
        return out

    def _as_kernel_vector(self, right: Array) -> Array | None:
        """With several columns, it pays to convert each block once and multiply it with BLAS."""
        suits = right.shape[1] == 1 and right.dtype == np.float64 and self.has_kernels
        return self.xp.ascontiguousarray(right[:, 0]) if suits else None

    def _sparse_product(self, matrix: Any, right: Array) -> Array:
        return (
            self.xp.asarray(matrix @ to_host(right))
            if scipy.sparse.issparse(matrix)
            else matrix @ right
        )

    @functools.cached_property
    def _sparse(self) -> Any:
        return _for_products(self.xp, self.data)

    @functools.cached_property
    def _sparse_transposed(self) -> Any:
        # A GPU multiplies by a transposed view with atomic sums, whose order varies.
        return _for_products(self.xp, self.data.T)


def _for_products(xp: Any, matrix: Any) -> Any:
    """Upload a sparse matrix to an NVIDIA GPU. CuPy has none for ROCm, so there it stays."""
    if not cuda.kernels_available(xp):
        return matrix
    from cupyx.scipy.sparse import csr_matrix

    return csr_matrix(scipy.sparse.csr_matrix(matrix))
