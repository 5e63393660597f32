"""A matrix in the session's block layout: running jobs on it and assembling their results."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd

from ccl_session import Comms, Handle, Shards
from ccl_session._common.arrays import Array, reusing_memory, to_host
from ccl_session._common.validation import check_synchronous
from ccl_session.ml._coalignment import coaligned
from ccl_session.ml._distributed import JobFunction, SessionMatrix
from ccl_session.ml._input import Columns, MatrixInput, wrap_output
from ccl_session.ml._local import MatrixSpec, checked_rows, errors_on_all_ranks
from ccl_session.ml._rows import Rows


@dataclasses.dataclass(frozen=True)
class LocalBlock:
    """One rank's block of a ``BlockMatrix``. It is the first argument of a job function."""

    handle: Handle
    block: Rows
    row_edges: list[int]
    """Where the rows of each grid row begin in the whole matrix, and where the last end."""
    column_edges: list[int]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the whole matrix."""
        return self.row_edges[-1], self.column_edges[-1]

    @property
    def rows(self) -> slice:
        return slice(*self.row_edges[self.handle.coords[0] :][:2])

    @property
    def columns(self) -> slice:
        return slice(*self.column_edges[self.handle.coords[1] :][:2])


class Output(NamedTuple):
    """A rank's part of a result that has a row for each row of a ``BlockMatrix``."""

    values: Array
    first_row: int = 0
    """The row of the rank's block at which the values begin."""
    columns: Columns = None


def load_block(handle: Handle, part: Any, spec: MatrixSpec) -> LocalBlock:
    """Check a rank's block. All ranks must call it together."""
    height, width = part.shape
    own_spec = dataclasses.replace(spec, width=width, columns=None)
    with errors_on_all_ranks(handle):
        if width:
            block = checked_rows(handle.xp, part, own_spec)
        else:
            block = Rows(handle.xp.empty((height, 0), spec.dtype), handle.xp, spec.dtype)
    shapes = handle.world.allgather(np.array([height, width])).reshape(*handle.shape, 2)
    row_edges, column_edges = (
        list(itertools.accumulate(sizes.tolist(), initial=0))
        for sizes in (shapes[:, 0, 0], shapes[0, :, 1])
    )
    return LocalBlock(handle, block, row_edges, column_edges)


def distribute_blocks(comms: Comms, data: Any, spec: MatrixSpec) -> Shards:
    check_synchronous(comms, "ccl_session.ml")
    shards = comms.distribute(data, layout="blocks")
    if shards.shape[1] != spec.width:
        raise ValueError(
            f"{spec.name} should have {spec.width} columns, but has the shape {shards.shape}"
        )
    found = getattr(shards.meta, "columns", None)
    if spec.columns is not None and found is not None and not found.equals(pd.Index(spec.columns)):
        raise ValueError(
            f"{spec.name} should have the columns {list(spec.columns)}, "
            f"but its partitions have {list(found)}"
        )
    return shards


@reusing_memory()
def _summary_job(handle: Handle, fn: JobFunction, part: Any, spec: MatrixSpec, *args: Any) -> Any:
    summary, _ = fn(load_block(handle, part, spec), *args)
    return summary if handle.rank == 0 else None


@reusing_memory()
def _host_job(handle: Handle, fn: JobFunction, part: Any, spec: MatrixSpec, *args: Any) -> Any:
    summary, output = fn(load_block(handle, part, spec), *args)
    return summary if handle.rank == 0 else None, handle.shape, to_host(output.values)


@reusing_memory()
def _fields_job(handle: Handle, fn: JobFunction, part: Any, spec: MatrixSpec, *args: Any) -> Any:
    summary, (values, first_row, columns) = fn(load_block(handle, part, spec), *args)
    if isinstance(part, pd.DataFrame):
        index = part.index[first_row : first_row + len(values)]
        values = wrap_output(to_host(values), index, columns)
    return summary if handle.rank == 0 else None, values


def _unchanged(handle: Handle, part: Any) -> Any:
    return part


class BlockMatrix(SessionMatrix):
    """An input whose 2D blocks are on the ranks of a session.

    A job function takes a ``LocalBlock``, and returns a summary and an ``Output``.
    """

    def __init__(self, comms: Comms, checked: MatrixInput, name: str) -> None:
        check_synchronous(comms, "ccl_session.ml")
        data = checked.data
        #: The input's rows, if only they can tell how to partition an output.
        self._rows: Shards | None = None
        if checked.is_distributed and not _is_in_blocks(data) and not _has_known_chunks(data):
            data = self._rows = comms.distribute(data)
        super().__init__(comms, checked, distribute_blocks(comms, data, checked.spec), name)

    def run(self, fn: JobFunction, *args: Any) -> Any:
        """Run ``fn(local, *args)`` on all ranks, and return rank 0's summary."""
        return self._jobs.run(_summary_job, fn, self.shards, self.input.spec, *args)[0]

    def run_with_output(
        self, fn: JobFunction, *args: Any, in_blocks: bool, columns: Columns
    ) -> tuple[Any, Any]:
        """Like ``run``, but also return the output, in the input's container and partitions.

        The ranks' outputs are blocks if ``in_blocks`` is set, and else whole rows in rank order.
        """
        arguments = fn, self.shards, self.input.spec, *args
        if not self.input.is_distributed:
            summaries, grids, parts = zip(*self._jobs.run(_host_job, *arguments), strict=True)
            whole = _join(parts, grids[0][1]) if in_blocks else np.concatenate(parts)
            return summaries[0], wrap_output(whole, self.input.index, columns)
        summary, (futures,) = self._split_fields(self._jobs.submit(_fields_job, *arguments), 1)
        output = self.comms.collect(futures, like=self.shards if in_blocks else None)
        return summary.result(), self._like_input(output)

    def _like_input(self, output: Shards) -> Any:
        data = self.input.data
        if _is_in_blocks(data):
            return output
        if self._rows is None:
            return output.to_dask().rechunk((data.chunks[0], *output.shape[1:]))
        output = self.comms.distribute(output, like=self._rows)
        if isinstance(data, Shards):
            return output
        # Unlike the Shards' own to_dask, this restores a frame's divisions.
        output = self.comms.collect(self._jobs.submit(_unchanged, output), like=self._rows)
        return coaligned(output.to_dask(), data)


def _is_in_blocks(data: Any) -> bool:
    return isinstance(data, Shards) and data.layout == "blocks"


def _has_known_chunks(data: Any) -> bool:
    return isinstance(data, da.Array) and not np.isnan(data.shape[0])


def _join(blocks: Sequence[Array], pcols: int) -> Array:
    return np.block([list(blocks[start : start + pcols]) for start in range(0, len(blocks), pcols)])
