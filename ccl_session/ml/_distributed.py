"""The client's side of a matrix on the ranks: running jobs on it and assembling their results."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session import Comms, Handle, Shards
from ccl_session._common.arrays import Array, reusing_memory, to_host
from ccl_session._common.validation import check_comms, check_synchronous
from ccl_session.ml._coalignment import coaligned
from ccl_session.ml._input import Columns, MatrixInput, is_distributed, read_aligned, wrap_output
from ccl_session.ml._local import LocalMatrix, MatrixSpec, checked_rows, errors_on_all_ranks

JobFunction = Callable[..., Any]
"""A function of a ``LocalMatrix`` and further arguments, which all ranks call together."""


class MatrixArgument(NamedTuple):
    """A ``DistributedMatrix`` as a job's argument.

    The session replaces ``part`` and ``positions`` with each rank's own values.
    """

    part: Any
    positions: Any
    spec: MatrixSpec
    total: int

    def load(self, handle: Handle) -> LocalMatrix:
        with errors_on_all_ranks(handle):
            rows = checked_rows(handle.xp, self.part, self.spec)
        return LocalMatrix(handle, rows, self.positions, self.total)

    def wrap_like_part(self, output: Array, columns: Columns) -> Any:
        if not isinstance(self.part, pd.DataFrame):
            return output
        return wrap_output(_on_host(output), self.part.index, columns)


def _on_host(output: Array) -> Array:
    return output if scipy.sparse.issparse(output) else to_host(output)


@reusing_memory()
def _summary_job(handle: Handle, fn: JobFunction, argument: MatrixArgument, *args: Any) -> Any:
    summary = fn(argument.load(handle), *args)
    return summary if handle.rank == 0 else None


@reusing_memory()
def _host_job(handle: Handle, fn: JobFunction, argument: MatrixArgument, *args: Any) -> Any:
    summary, *outputs = fn(argument.load(handle), *args)
    return summary if handle.rank == 0 else None, argument.positions, *map(_on_host, outputs)


@reusing_memory()
def _fields_job(
    handle: Handle, fn: JobFunction, argument: MatrixArgument, columns: Columns, *args: Any
) -> Any:
    summary, *outputs = fn(argument.load(handle), *args)
    return summary if handle.rank == 0 else None, *(
        argument.wrap_like_part(x, columns) for x in outputs
    )


@reusing_memory()
def _rows_job(
    handle: Handle, fn: JobFunction, argument: MatrixArgument, columns: Columns, *args: Any
) -> Any:
    return argument.wrap_like_part(fn(argument.load(handle), *args), columns)


def _without_summary(fn: JobFunction, *args: Any) -> tuple[None, Array]:
    return None, fn(*args)


def _field(result: tuple[Any, ...] | None, number: int, *after: Any) -> Any:
    return None if result is None else result[number]  # A rank that was gone in a retry has None.


_shards_cache: ContextVar[list[tuple[Any, Shards]] | None] = ContextVar("shards", default=None)


@contextlib.contextmanager
def caching_shards() -> Iterator[None]:
    """Within this context, distribute each data object only once."""
    token = _shards_cache.set([])
    try:
        yield
    finally:
        _shards_cache.reset(token)


def session_for(owner: str, comms: Any, *data: Any) -> Comms:
    """Return ``comms``, or else the session of the first Shards among ``data``."""
    if comms is None:
        comms = next((each.comms for each in data if isinstance(each, Shards)), None)
    if comms is None:
        raise ValueError(f"{owner} needs a session: pass comms=Comms(client).init()")
    return check_comms(comms)


def distribute(comms: Comms, data: Any, owner: str = "shards") -> Shards:
    check_synchronous(comms, "ccl_session.ml")
    cache = _shards_cache.get()
    for known, shards in cache or ():
        if known is data and shards.comms is comms:
            return shards
    shards = comms.distribute(data, owner=owner)
    if cache is not None:
        cache.append((data, shards))
    return shards


class SessionMatrix:
    """An input that is on the ranks of a session, in any layout."""

    def __init__(self, comms: Comms, checked: MatrixInput, shards: Shards, name: str) -> None:
        self.comms, self.input, self.shards = comms, checked, shards
        self.total = shards.shape[0]
        self.width, self.dtype = checked.spec.width, checked.spec.dtype
        self.shape = self.total, self.width
        self._jobs = comms.options(name=name)

    def require_rows(self, min_rows: int, reason: str) -> None:
        if self.total < min_rows:
            raise ValueError(
                f"X has n_samples={self.total}, but {reason} needs at least {min_rows}"
            )

    def align(self, values: Any, name: str) -> Shards:
        """Distribute data from ``read_aligned`` so that each row is on the rank of its row of X."""
        if not is_distributed(values) and len(values) != self.total:
            raise ValueError(
                f"X and {name} have inconsistent numbers of samples: {self.total} and {len(values)}"
            )
        try:
            return self.comms.distribute(values, like=self.shards)
        except ValueError as error:
            raise ValueError(f"{name} does not line up with X: {error}") from error

    def _split_fields(self, futures: Sequence[Any], outputs: int) -> tuple[Any, list[list[Any]]]:
        """Return a future of rank 0's summary, and for each output the ranks' futures of it."""
        summary = self._take(futures, 0, 0)
        # Rank 0's outputs depend on the summary, so the only wait is in `collect`, which has a
        # way out if a worker is lost.
        ranks = [(0, summary), *((rank, None) for rank in range(1, len(futures)))]
        return summary, [
            [self._take(futures, rank, number, after) for rank, after in ranks]
            for number in range(1, outputs + 1)
        ]

    def _take(self, futures: Sequence[Any], rank: int, number: int, *after: Any) -> Any:
        # A task that is strictly pinned would wait for ever if its worker were lost.
        workers = self.comms.worker_addresses
        where = {"workers": [workers[rank % len(workers)]], "allow_other_workers": True}
        return self.comms.client.submit(_field, futures[rank], number, *after, pure=False, **where)


class DistributedMatrix(SessionMatrix):
    """An input whose whole rows are on the ranks of a session."""

    def __init__(
        self, comms: Comms, checked: MatrixInput, name: str, owner: str = "shards"
    ) -> None:
        super().__init__(comms, checked, distribute(comms, checked.data, owner), name)

    @property
    def argument(self) -> MatrixArgument:
        return MatrixArgument(self.shards, self.shards.positions, self.input.spec, self.total)

    @property
    def _without_positions(self) -> MatrixArgument:
        """Listing the positions on the host takes longer than a GPU takes for many a fit."""
        return MatrixArgument(self.shards, None, self.input.spec, self.total)

    def weights(self, sample_weight: Any) -> Shards | None:
        if sample_weight is None:
            return None
        if isinstance(sample_weight, numbers.Real):
            sample_weight = np.broadcast_to(float(sample_weight), self.total)
        values, row_shape = read_aligned(sample_weight, "sample_weight")
        if row_shape:
            raise ValueError(f"sample_weight must be 1D, but its rows have the shape {row_shape}")
        return self.align(values, "sample_weight")

    def run(self, fn: JobFunction, *args: Any) -> Any:
        """Run ``fn(local, *args)`` on all ranks, and return rank 0's result."""
        return self._jobs.run(_summary_job, fn, self._without_positions, *args)[0]

    def map_rows(self, fn: JobFunction, *args: Any, columns: Columns = None) -> Any:
        """Run ``fn(local, *args)``, and return its rows in the input's container and order."""
        if not self.input.is_distributed:
            return self.run_with_rows(
                functools.partial(_without_summary, fn), *args, columns=columns
            )[1]
        futures = self._jobs.submit(_rows_job, fn, self._without_positions, columns, *args)
        return self._collect(futures)

    def run_with_rows(
        self, fn: JobFunction, *args: Any, outputs: int = 1, columns: Columns = None
    ) -> tuple[Any, ...]:
        """Combine ``run`` and ``map_rows``: ``fn`` returns a summary, then ``outputs`` arrays."""
        if not self.input.is_distributed:
            answers = self._jobs.run(_host_job, fn, self.argument, *args)
            summaries, positions, *results = zip(*answers, strict=True)
            return summaries[0], *(self._assemble(parts, positions, columns) for parts in results)

        futures = self._jobs.submit(_fields_job, fn, self.argument, columns, *args)
        summary, fields = self._split_fields(futures, outputs)
        results = [self._collect(field) for field in fields]
        return summary.result(), *results

    def _collect(self, futures: Sequence[Any]) -> Any:
        shards = self.comms.collect(futures, like=self.shards)
        data = self.input.data
        return shards if isinstance(data, Shards) else coaligned(shards.to_dask(), data)

    def _assemble(
        self, parts: Sequence[Array], positions: Sequence[Array], columns: Columns
    ) -> Any:
        whole = np.empty((self.total, *parts[0].shape[1:]), parts[0].dtype)
        for part, where in zip(parts, positions, strict=True):
            whole[where] = part
        return wrap_output(whole, self.input.index, columns)
