"""Tells Dask that a computed result has the rows of the frame that it was computed from.

Dask pairs two frames of unknown divisions row by row only if they come from the same expression.
Otherwise it joins them on their index, which in the result of ``read_csv`` restarts in each
partition. Dask has no public way to declare the match, so this module extends its expressions.
"""

from __future__ import annotations

from typing import Any

import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._cumulative import CumulativeAggregations


def coaligned(result: Any, source: Any) -> Any:
    """Return ``result``, such that ``source.assign`` and ``source[...]`` pair it by position."""
    if getattr(source, "known_divisions", True):
        return result
    return new_collection(_Coaligned(source.expr, result.expr))  # type: ignore[no-untyped-call]


class _Coaligned(CumulativeAggregations):
    """Depends on ``frame`` while a query is built, and becomes ``result`` before it runs.

    Dask takes this base class to keep its frame's rows, and pushes no selection of rows into it.
    """

    _parameters = ["frame", "result"]  # noqa: RUF012

    @property
    def _meta(self) -> Any:
        return self.result._meta

    def dependencies(self) -> list[Any]:
        return [self.frame]

    def _simplify_up(self, parent: Any, dependents: Any) -> None:
        """Keep a selection of the result's columns from being applied to the frame."""

    def _lower(self) -> Any:
        if self.frame.npartitions == self.result.npartitions:
            return self.result
        # The optimiser has merged the partitions of a Parquet read, so cut the result anew.
        whole = new_collection(self.result).repartition(npartitions=1)
        numbers = new_collection(self.frame).map_partitions(_ones).cumsum()
        return numbers.map_partitions(_take, whole, meta=self._meta, align_dataframes=False).expr


def _ones(part: pd.DataFrame) -> pd.Series:
    return pd.Series(1, part.index)


def _take(numbers: pd.Series, whole: Any) -> Any:
    return whole.iloc[numbers.to_numpy(dtype=int) - 1]
