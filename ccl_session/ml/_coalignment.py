"""Tells Dask that a computed result has the rows of the frame that it was computed from.

Dask pairs two frames of unknown divisions row by row only if they come from the same expression.
Otherwise it joins them on their index, which in the result of ``read_csv`` restarts in each
partition. Dask has no public way to declare the match, so this module extends its expressions.

The result is fixed, so the optimiser must not change the frame's rows beneath it. It would do so by
moving a later filter down, or by merging the files of a Parquet read into fewer partitions.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pandas as pd
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._cumulative import CumulativeAggregations
from dask.dataframe.dask_expr._expr import Blockwise, Expr, Partitions, _DelayedExpr
from dask.dataframe.dask_expr.io.io import IO, FusedIO
from dask.task_spec import Alias


def coaligned(result: Any, source: Any) -> Any:
    """Return ``result``, such that ``source.assign`` and ``source[...]`` pair it by position."""
    if not hasattr(source, "divisions"):
        return result
    # A result with other partitions must take the frame's in every query.
    is_paired = result.npartitions != source.npartitions
    expr = _Coaligned(source.expr, _Barrier(source.expr), result.expr, is_paired)
    # Dask can align known divisions itself, but then fails on queries such as ``tail``.
    is_simple = result.divisions == source.divisions and expr._has_same_partitions()
    return new_collection(expr) if is_simple or not source.known_divisions else result


class _Barrier(_DelayedExpr):
    """Keeps the optimiser from moving a filter into ``frame``, or into the frames before it.

    Dask moves a filter only if the frame's other users are part of its predicate, and never counts
    this base class as such a part.
    """

    _parameters = ["frame"]  # noqa: RUF012
    _name = Expr._name

    def __str__(self) -> str:
        return f"Barrier({self.frame})"

    def _layer(self) -> dict[Any, Any]:
        return {}

    @property
    def _projection_columns(self) -> list[Any]:
        return list(self.frame.columns)


class _Coaligned(CumulativeAggregations):
    """Depends on ``frame`` while a query is built, and becomes ``result`` before it runs.

    Dask takes this base class to keep its frame's rows, and pushes no selection of rows into it.
    ``is_paired`` says that the query uses the frame too, so that their partitions must agree.
    """

    _parameters = ["frame", "barrier", "result", "is_paired"]  # noqa: RUF012

    @cached_property
    def _meta(self) -> Any:
        # A groupby takes only a key with the frame's kind of index.
        return self.result._meta.set_axis(self.frame._meta.index)

    def _divisions(self) -> Any:
        return (self.frame if self.is_paired else self.result).divisions

    def dependencies(self) -> list[Any]:
        return [self.frame, self.barrier]

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        """Follow a selection of partitions, and set ``is_paired``."""
        if isinstance(parent, Partitions) and self._has_same_partitions():
            frame, result = (Partitions(e, parent.partitions) for e in (self.frame, self.result))
            return _Coaligned(frame, _Barrier(frame), result, self.is_paired)
        if self.is_paired:
            return None
        steps = {expr._name for expr in self.frame.walk()}
        users = (user() for step in steps for user in dependents[step])
        own = steps | {self._name, self.barrier._name}
        if all(user is None or user._name in own for user in users):
            return None
        return parent.substitute(self, self.substitute_parameters({"is_paired": True}))

    def _lower(self) -> Any:
        if not self.is_paired:
            return self.result
        frame, result = new_collection(self.frame), new_collection(self.result)
        options = {"meta": self._meta, "align_dataframes": False}
        if self._has_same_partitions():
            result = frame.map_partitions(_checked, result, **options)
        else:
            whole = result.repartition(npartitions=1)
            result = frame.map_partitions(_ones).cumsum().map_partitions(_take, whole, **options)
        return _WithBarrier(result.expr, self.barrier)

    def _has_same_partitions(self) -> bool:
        """Steps such as a sort or a merged read may cut their rows elsewhere in each query."""
        return self.frame.npartitions == self.result.npartitions and all(
            isinstance(step, Blockwise | IO | _Coaligned | _Barrier)
            and not isinstance(step, FusedIO)
            for step in self.frame.walk()
        )


class _WithBarrier(Expr):
    """The result. It keeps the barrier, because Dask optimises a lowered query once more."""

    _parameters = ["result", "barrier"]  # noqa: RUF012

    @property
    def _meta(self) -> Any:
        return self.result._meta

    def _divisions(self) -> Any:
        return self.result.divisions

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if not isinstance(parent, Partitions):
            return None
        frame, result = (
            Partitions(e, parent.partitions) for e in (self.barrier.frame, self.result)
        )
        return _WithBarrier(result, _Barrier(frame))

    def _task(self, name: Any, index: int) -> Any:
        return Alias(name, (self.result._name, index))


def _checked(part: pd.DataFrame, result: Any) -> Any:
    """Return a partition's result. If the rows had changed, pandas would silently fill in NaN."""
    if not part.index.equals(result.index):
        raise ValueError(
            "the frame now has other rows than the model was given. Its source has changed, or it "
            "has a random step such as sample or random_split; persist the frame first"
        )
    return result


def _ones(part: pd.DataFrame) -> pd.Series:
    return pd.Series(1, part.index)


def _take(numbers: pd.Series, whole: Any) -> Any:
    return whole.iloc[numbers.to_numpy(dtype=int) - 1].set_axis(numbers.index)
