"""Runs a job on a placed matrix, and gives row-wise results the kind of the input."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_session import Comms, Handle, Shards
from ccl_session.ml import _boxes
from ccl_session.ml._input import Input, as_kind, is_distributed, read_companion
from ccl_session.ml._rows import Array, to_host
from ccl_session.ml._share import Expected, Share, agreed, checked_rows

Columns = Sequence[Any] | str | None
"""A result's column names in a frame, or a prefix to number them with."""


def column_names(columns: Columns, values: Array) -> Sequence[Any] | None:
    if isinstance(columns, str):
        return [f"{columns}{number}" for number in range(values.shape[1])]
    return columns


class Operand(NamedTuple):
    """A placed matrix as a job's argument. The session fills in the first two for each rank."""

    part: Any
    numbers: Any
    expected: Expected
    total: int
    heights: Sequence[int] | None
    """The rows in each partition, when these are boxed."""

    def open(self, handle: Handle) -> Share:
        part, positions = self.part, self.numbers
        with agreed(handle):
            if self.heights is not None:
                part = _boxes.unbox(part, self.expected.width, sparse=True)
                positions = _boxes.row_positions(positions, self.heights)
                if part.shape[0] != len(positions):
                    raise ValueError("the partitions of X don't have the sizes that it declares")
            rows = checked_rows(handle.xp, part, self.expected)
        return Share(handle, rows, positions, self.total)


def _summary_job(handle: Handle, fn: Callable[..., Any], operand: Any, *args: Any) -> Any:
    summary = fn(Operand(*operand).open(handle), *args)
    return summary if handle.rank == 0 else None


def _host_rows_job(handle: Handle, fn: Callable[..., Any], operand: Any, *args: Any) -> Any:
    share = Operand(*operand).open(handle)
    summary, *outputs = fn(share, *args)
    return summary if handle.rank == 0 else None, share.positions, *map(to_host, outputs)


def _placed_rows_job(
    handle: Handle, fn: Callable[..., Any], operand: Any, columns: Columns, *args: Any
) -> Any:
    operand = Operand(*operand)
    summary, *outputs = fn(operand.open(handle), *args)
    described = summary, outputs[0].shape[1:], outputs[0].dtype
    if operand.heights is not None:
        outputs = [_boxes.box_like(output, operand.part) for output in outputs]
    elif isinstance(operand.part, pd.DataFrame):
        names = column_names(columns, outputs[0])
        outputs = [as_kind(to_host(output), operand.part.index, names) for output in outputs]
    return described if handle.rank == 0 else None, *outputs


class Placed:
    """An input whose rows are on the ranks of a session."""

    def __init__(self, comms: Comms, given: Input, name: str) -> None:
        self.comms, self.given = comms, given
        self._jobs = comms.options(name=name)
        data, self._heights = given.data, None
        if given.is_sparse:
            if given.is_distributed:
                data = data.copy().compute_chunk_sizes() if np.isnan(data.shape).any() else data
                self._heights = list(data.chunks[0])
            else:
                bounds = np.linspace(0, data.shape[0], comms.size + 1).astype(np.int64)
                self._heights = np.diff(bounds).tolist()
            data = _boxes.box_rows(data, self._heights)
        self.shards: Shards = comms.distribute(data)
        self.total: int = sum(self.shards.counts if self._heights is None else self._heights)
        self.width: int = given.expected.width
        self.dtype = given.expected.dtype

    @property
    def operand(self) -> tuple[Any, ...]:
        """The fields of an ``Operand``."""
        return self.shards, self.shards.positions, self.given.expected, self.total, self._heights

    def require_rows(self, least: int, reason: str) -> None:
        if self.total < least:
            raise ValueError(f"X has n_samples={self.total}, but {reason} needs at least {least}")

    def align(self, values: Any, name: str) -> Shards:
        """Places ``values``, from ``read_companion``, beside the rows that they belong to."""
        if self._heights is not None:
            values = _boxes.box_rows(self._as_matrix(values, name), self._heights)
        elif not is_distributed(values):
            self._check_length(len(values), name)
        try:
            return self.comms.distribute(values, like=self.shards)
        except ValueError as error:
            raise ValueError(f"{name} does not line up with X: {error}") from error

    def _as_matrix(self, values: Any, name: str) -> Any:
        values = values.to_dask() if isinstance(values, Shards) else values
        if hasattr(values, "to_dask_array"):
            values = values.to_dask_array(lengths=True)
        elif np.isnan(values.shape).any():
            values = values.copy().compute_chunk_sizes()
        self._check_length(len(values), name)
        return values

    def _check_length(self, length: int, name: str) -> None:
        if length != self.total:
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples: {self.total} and {length}"
            )

    def weights(self, sample_weight: Any) -> Shards | None:
        if sample_weight is None:
            return None
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.broadcast_to(float(sample_weight), self.total)
        values, row_shape = read_companion(sample_weight, "sample_weight")
        if row_shape:
            raise ValueError(f"sample_weight must be 1D, but its rows have the shape {row_shape}")
        return self.align(values, "sample_weight")

    def summarise(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Rank 0's result of ``fn(share, *args)``."""
        return self._jobs.run(_summary_job, fn, self.operand, *args)[0]

    def produce(
        self, fn: Callable[..., Any], *args: Any, outputs: int = 1, columns: Columns = None
    ) -> tuple[Any, ...]:
        """Runs ``fn(share, *args)``, which returns a summary and then ``outputs`` row-wise arrays.

        Gives rank 0's summary, and the arrays in the input's kind and order.
        """
        if not self.given.is_distributed:
            summaries, positions, *results = zip(
                *self._jobs.run(_host_rows_job, fn, self.operand, *args), strict=True
            )
            return summaries[0], *(self._joined(parts, positions, columns) for parts in results)

        futures = self._jobs.submit(_placed_rows_job, fn, self.operand, columns, *args)
        fields = [self._field(futures, number) for number in range(1, outputs + 1)]
        results = [self.comms.collect(field, like=self.shards) for field in fields]
        summary, row_shape, dtype = self._field(futures[:1], 0)[0].result()
        if not isinstance(self.given.data, Shards):
            results = [result.to_dask() for result in results]
        if self._heights is not None:
            results = [
                _boxes.unbox_dask(each, self._heights, *row_shape, dtype) for each in results
            ]
        return summary, *results

    def _field(self, futures: Sequence[Any], number: int) -> list[Any]:
        return [
            self.comms.client.submit(operator.getitem, future, number, workers=[address])
            for future, address in zip(futures, self.comms.worker_addresses, strict=False)
        ]

    def _joined(self, parts: Sequence[Array], positions: Sequence[Array], columns: Columns) -> Any:
        whole = np.empty((self.total, *parts[0].shape[1:]), parts[0].dtype)
        for part, where in zip(parts, positions, strict=True):
            whole[where] = part
        return as_kind(whole, self.given.index, column_names(columns, whole))
