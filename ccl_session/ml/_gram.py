"""Weighted rows as a least-squares problem needs them: in blocks, or as their Gram matrix."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda import gram as kernels
from ccl_session.ml._rows import Rows, column_sums


def gram_of_blocks(xp: Any, blocks: Iterable[Array], width: int) -> Array:
    gram = xp.zeros((width, width))
    for block in blocks:
        gram += block.T @ block
    return gram


@dataclasses.dataclass(frozen=True)
class WeightedRows:
    """A rank's ``[rows, appended]``, with each row scaled by the square root of its weight."""

    rows: Rows
    appended: Rows | None = None
    weights: Array | None = None

    @property
    def xp(self) -> Any:
        return self.rows.xp

    @property
    def width(self) -> int:
        return self.rows.width + (0 if self.appended is None else self.appended.width)

    def dense_blocks(self, min_rows: int) -> Iterator[Array]:
        """Yield float64 blocks, each of which overwrites the one before it."""
        xp, rows, weights = self.xp, self.rows, self.weights
        batches = list(rows.batches(self.width, min_rows))
        buffer = xp.empty((batches[0].stop if batches else 0, self.width))
        for batch in batches:
            block = buffer[: batch.stop - batch.start]
            roots = None if weights is None else xp.sqrt(weights[batch])
            rows.read_into(batch, block[:, : rows.width], roots)
            if self.appended is not None:
                self.appended.read_into(batch, block[:, rows.width :], roots)
            yield block

    def gram(self) -> Array:
        """Return this rank's term of the Gram matrix."""
        rows, weights = self.rows, self.weights
        if not rows.has_kernels or rows.width > kernels.MAX_WIDTH or self.width > rows.width + 1:
            return gram_of_blocks(self.xp, self.dense_blocks(self.width), self.width)
        gram = kernels.gram(rows.data, rows.origin, weights)
        if self.appended is None:
            return self.xp.asarray(gram)
        column = self.appended.block(slice(None))[:, 0]
        factors = self.xp.ascontiguousarray(column if weights is None else column * weights)
        last = np.append(
            to_host(rows.power_sums(factors))[0], float(column_sums(self.xp, column, factors))
        )
        return self.xp.asarray(np.column_stack([np.vstack([gram, last[:-1]]), last]))
