"""The product of one block and a dense vector. Unweighted blocks need no array of weights."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import scipy.sparse

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session.graph._partition import kernels
from ccl_session.graph._partition.block import CsrBlock

_HOST_TILE_EDGES = 2**16
_DEVICE_TILE_EDGES = 2**24


def block_product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    """Plan ``x -> block @ x``. Each call overwrites the result of the last."""
    if cuda.kernels_available(get_array_module(block.indices)):
        return kernels.block_product(block, dtype)
    return _tiled_product(block, dtype)


def _tiled_product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    """Multiply with SciPy's or CuPy's CSR matrices, one tile of rows at a time.

    Those need a value for each edge. Unweighted tiles share one array of ones that stays in cache.
    """
    xp = get_array_module(block.indices)
    if xp is np:
        csr, tile_edges = scipy.sparse.csr_array, _HOST_TILE_EDGES
    else:
        import cupyx.scipy.sparse

        csr, tile_edges = cupyx.scipy.sparse.csr_matrix, _DEVICE_TILE_EDGES

    indptr = to_host(block.indptr)
    cuts = np.unique(np.searchsorted(indptr, [*range(0, indptr[-1], tile_edges), indptr[-1]]))
    ones = xp.ones(int(np.diff(indptr[cuts]).max(initial=0)), dtype)
    tiles = []
    for first, last in pairwise(cuts.tolist()):
        start, stop = int(indptr[first]), int(indptr[last])
        values = ones[: stop - start] if block.weights is None else block.weights[start:stop]
        # The constructor would copy these views.
        tile = csr((last - first, block.width), dtype=dtype)
        tile.data = values.astype(dtype, copy=False)
        tile.indices = block.indices[start:stop]
        tile.indptr = (block.indptr[first : last + 1] - start).astype("int32")
        tile.has_canonical_format = True
        tiles.append((slice(first, last), tile))
    result = xp.zeros(block.height, dtype)

    def multiply(x: Array) -> Array:
        for rows, tile in tiles:
            result[rows] = tile @ x
        return result

    return multiply
