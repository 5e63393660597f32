"""The rows of W and the columns of H that each rank updates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ccl_session import Communicator
from ccl_session._common.arrays import Array
from ccl_session.ml._blocks import LocalBlock
from ccl_session.ml._gram import gram_of_blocks
from ccl_session.ml._rows import batches, block_elements


class Share:
    """A rank's part of a band of rows or columns, whose blocks the ranks of ``comm`` hold."""

    def __init__(self, comm: Communicator, band: slice) -> None:
        self._comm = comm
        edges = (band.stop - band.start) * np.arange(comm.size + 1) // comm.size
        self._counts = np.diff(edges).tolist()
        self.in_band = slice(int(edges[comm.rank]), int(edges[comm.rank + 1]))
        self.in_whole = slice(band.start + self.in_band.start, band.start + self.in_band.stop)

    def allgather(self, own: Array) -> Array:
        """Return values for the whole band, given each rank's for its share."""
        return self._comm.allgatherv(own, self._counts)

    def reduce_scatter(self, partial: Array) -> Array:
        """Return this rank's share of the sum of all ranks' values for the band."""
        return self._comm.reduce_scatterv(partial, self._counts)


class SharedRows:
    """Presents a matrix in blocks to the SVD as if each rank held its share of whole rows.

    Unlike those of ``Rows``, the methods are collective.
    """

    def __init__(self, local: LocalBlock) -> None:
        self._local, self.share = local, Share(local.handle.row, local.rows)
        self.xp, self.width = local.block.xp, local.shape[1]

    def matmul(self, right: Array) -> Array:
        return self.share.reduce_scatter(self._local.block.matmul(right[self._local.columns]))

    def transposed_matmul(self, right: Array) -> Array:
        """Return a term of the product. The sum over all ranks is the same as with whole rows."""
        term = self.xp.zeros((self.width, right.shape[1]), right.dtype)
        term[self._local.columns] = self._local.block.transposed_matmul(self.share.allgather(right))
        return term

    def gram(self) -> Array:
        return gram_of_blocks(self.xp, self.dense_blocks(self.width), self.width)

    def dense_blocks(self, min_rows: int) -> Iterator[Array]:
        """Yield whole rows, so that each row of the matrix appears on exactly one rank."""
        block, row = self._local.block, self._local.handle.row
        widths = np.diff(self._local.column_edges).tolist()
        step = max(block_elements(self.xp) // self.width, min_rows)
        all_batches = list(batches(len(block), step))
        for first in range(0, len(all_batches), row.size):
            # Every rank gets its batch before any is factorised, so that they work side by side.
            gathered = [
                row.gatherv(self.xp.ascontiguousarray(block.block(batch).T), widths, root)
                for root, batch in enumerate(all_batches[first : first + row.size])
            ]
            yield from (columns.T for columns in gathered if columns is not None)
