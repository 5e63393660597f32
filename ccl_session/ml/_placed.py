"""Runs a job on a placed matrix, and gives row-wise results the kind of the input."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_session import Comms, Handle, Shards
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.validation import check_comms, check_synchronous
from ccl_session.ml._input import Columns, Input, as_kind, is_distributed, read_companion
from ccl_session.ml._share import Expected, Share, agreed, checked_rows

Work = Callable[..., Any]
"""A function of a ``Share`` and further arguments, which all ranks call together."""


class Operand(NamedTuple):
    """A placed matrix as a job's argument. The session fills in the first two for each rank."""

    part: Any
    positions: Any
    expected: Expected
    total: int

    def open(self, handle: Handle) -> Share:
        with agreed(handle):
            rows = checked_rows(handle.xp, self.part, self.expected)
        return Share(handle, rows, self.positions, self.total)

    def like_part(self, output: Array, columns: Columns) -> Any:
        if not isinstance(self.part, pd.DataFrame):
            return output
        return as_kind(to_host(output), self.part.index, columns)


def _summary_job(handle: Handle, fn: Work, operand: Operand, *args: Any) -> Any:
    summary = fn(operand.open(handle), *args)
    return summary if handle.rank == 0 else None


def _host_job(handle: Handle, fn: Work, operand: Operand, *args: Any) -> Any:
    summary, *outputs = fn(operand.open(handle), *args)
    return summary if handle.rank == 0 else None, operand.positions, *map(to_host, outputs)


def _fields_job(handle: Handle, fn: Work, operand: Operand, columns: Columns, *args: Any) -> Any:
    summary, *outputs = fn(operand.open(handle), *args)
    return summary if handle.rank == 0 else None, *(operand.like_part(x, columns) for x in outputs)


def _rows_job(handle: Handle, fn: Work, operand: Operand, columns: Columns, *args: Any) -> Any:
    return operand.like_part(fn(operand.open(handle), *args), columns)


def _without_summary(fn: Work, *args: Any) -> tuple[None, Array]:
    return None, fn(*args)


def _field(result: tuple[Any, ...], number: int, *after: Any) -> Any:
    return result[number]


_remembered: ContextVar[list[tuple[Any, Shards]] | None] = ContextVar("placed", default=None)


@contextlib.contextmanager
def placing_once() -> Iterator[None]:
    """Inside, data that is used again is not computed and placed again."""
    token = _remembered.set([])
    try:
        yield
    finally:
        _remembered.reset(token)


def session_for(owner: str, comms: Any, *data: Any) -> Comms:
    """The given session, or else that of the first Shards among ``data``."""
    if comms is None:
        comms = next((each.comms for each in data if isinstance(each, Shards)), None)
    if comms is None:
        raise ValueError(f"{owner} needs a session: pass comms=Comms(client).init()")
    return check_comms(comms)


def distribute(comms: Comms, data: Any) -> Shards:
    check_synchronous(comms, "ccl_session.ml")
    remembered = _remembered.get()
    for known, shards in remembered or ():
        if known is data and shards.comms is comms:
            return shards
    shards = comms.distribute(data)
    if remembered is not None:
        remembered.append((data, shards))
    return shards


class Placed:
    """An input whose rows are on the ranks of a session."""

    def __init__(self, comms: Comms, given: Input, name: str) -> None:
        self.comms, self.given = comms, given
        self.shards = distribute(comms, given.data)
        self.total = self.shards.shape[0]
        self.width, self.dtype = given.expected.width, given.expected.dtype
        self.shape = self.total, self.width
        self._jobs = comms.options(name=name)

    @property
    def operand(self) -> Operand:
        return Operand(self.shards, self.shards.positions, self.given.expected, self.total)

    def require_rows(self, least: int, reason: str) -> None:
        if self.total < least:
            raise ValueError(f"X has n_samples={self.total}, but {reason} needs at least {least}")

    def align(self, values: Any, name: str) -> Shards:
        """Places ``values``, from ``read_companion``, beside the rows that they belong to."""
        if not is_distributed(values) and len(values) != self.total:
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples: {self.total} and {len(values)}"
            )
        try:
            return self.comms.distribute(values, like=self.shards)
        except ValueError as error:
            raise ValueError(f"{name} does not line up with X: {error}") from error

    def weights(self, sample_weight: Any) -> Shards | None:
        if sample_weight is None:
            return None
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.broadcast_to(float(sample_weight), self.total)
        values, row_shape = read_companion(sample_weight, "sample_weight")
        if row_shape:
            raise ValueError(f"sample_weight must be 1D, but its rows have the shape {row_shape}")
        return self.align(values, "sample_weight")

    def summarise(self, fn: Work, *args: Any) -> Any:
        """Rank 0's result of ``fn(share, *args)``."""
        return self._jobs.run(_summary_job, fn, self.operand, *args)[0]

    def map_rows(self, fn: Work, *args: Any, columns: Columns = None) -> Any:
        """The row-wise array ``fn(share, *args)``, in the input's kind and order."""
        if not self.given.is_distributed:
            return self.produce(functools.partial(_without_summary, fn), *args, columns=columns)[1]
        return self._collect(self._jobs.submit(_rows_job, fn, self.operand, columns, *args))

    def produce(
        self, fn: Work, *args: Any, outputs: int = 1, columns: Columns = None
    ) -> tuple[Any, ...]:
        """Both at once: ``fn`` returns a summary, and then ``outputs`` row-wise arrays."""
        if not self.given.is_distributed:
            answers = self._jobs.run(_host_job, fn, self.operand, *args)
            summaries, positions, *results = zip(*answers, strict=True)
            return summaries[0], *(self._joined(parts, positions, columns) for parts in results)

        futures = self._jobs.submit(_fields_job, fn, self.operand, columns, *args)
        summary = self._take(futures, 0, 0)
        # With the summary behind it, `collect` does all the waiting, which it does safely.
        ranks = [(0, summary), *((rank, None) for rank in range(1, len(futures)))]
        fields = [
            [self._take(futures, rank, number, after) for rank, after in ranks]
            for number in range(1, outputs + 1)
        ]
        results = [self._collect(field) for field in fields]
        return summary.result(), *results

    def _take(self, futures: Sequence[Any], rank: int, number: int, *after: Any) -> Any:
        # Strictly pinned, the task would wait for ever once its worker is lost.
        where = {"workers": [self.comms.worker_addresses[rank]], "allow_other_workers": True}
        return self.comms.client.submit(_field, futures[rank], number, *after, pure=False, **where)

    def _collect(self, futures: Sequence[Any]) -> Any:
        shards = self.comms.collect(futures, like=self.shards)
        return shards if isinstance(self.given.data, Shards) else shards.to_dask()

    def _joined(self, parts: Sequence[Array], positions: Sequence[Array], columns: Columns) -> Any:
        whole = np.empty((self.total, *parts[0].shape[1:]), parts[0].dtype)
        for part, where in zip(parts, positions, strict=True):
            whole[where] = part
        return as_kind(whole, self.given.index, columns)
