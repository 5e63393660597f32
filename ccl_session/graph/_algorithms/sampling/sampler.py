"""What all sampling shares: the start vertices, and the table of the result."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array, to_host
from ccl_session._common.validation import check_integer
from ccl_session.graph._algorithms.sampling import streams
from ccl_session.graph._algorithms.sampling.lists import OutLists
from ccl_session.graph._partition.grid import count_before
from ccl_session.graph._partition.local import LocalGraph, as_frame
from ccl_session.graph._partition.requests import ask, numbers_of
from ccl_session.graph._proxy import ByVertex, GraphProxy

StartVertices: TypeAlias = Hashable | Iterable[Any] | pd.Series | dd.Series


@dataclass(frozen=True)
class Sampler:
    """A rank's consecutive share of the start vertices, whose samples it makes and keeps.

    Vertices are ordinals. Whatever a rank needs of their lists, it asks of their owners.
    """

    graph: LocalGraph
    lists: OutLists
    starts: Array
    positions: Array  # Among the start vertices of all ranks.
    streams: Array

    def ask(
        self, answer: Callable[..., Sequence[Array]], vertices: Array, *columns: Array
    ) -> Sequence[Array]:
        """Have the owners of the vertices run ``answer(slots, *columns)``."""
        return ask(self.graph.grid, answer, self.lists.order.numbers[vertices], *columns)

    def ids(self, vertices: Array) -> Any:
        return self.lists.order.ids(self.graph, vertices)

    def table(self, weight: Array | None = None, **columns: Any) -> pd.DataFrame:
        """Return this rank's rows, with labels that follow those of the ranks before it."""
        if weight is not None:
            columns["weight"] = weight
        on_device, rows = self.graph.xp.ndarray, len(next(iter(columns.values())))
        host = {name: to_host(x) if isinstance(x, on_device) else x for name, x in columns.items()}
        return as_frame(host, self.graph.row_labels(rows))


def run_sampler(
    proxy: GraphProxy,
    name: str,
    start_vertices: StartVertices,
    seed: int,
    job: Callable[..., pd.DataFrame],
    *args: Any,
) -> dd.DataFrame:
    """Run ``job(Sampler, *args)`` on every rank, and join its frames."""
    seed = check_integer("seed", seed, 0)
    ids = proxy.spread_ids("start", start_vertices)
    starts = ids.values.reset_index(drop=True) if isinstance(ids, ByVertex) else ids

    def attempt() -> dd.DataFrame:
        with closing(proxy.distribute(starts, layout="contiguous")) as rows:
            return proxy.run_algorithm(name, _job, rows, seed, job, *args)

    return proxy.with_retries(name, attempt)


def _job(
    graph: LocalGraph, ids: pd.Series, seed: int, job: Callable[..., pd.DataFrame], *args: Any
) -> pd.DataFrame:
    numbers, lists = numbers_of(graph, ids, "start"), OutLists.of(graph)
    (starts,) = graph.grid.fetch(numbers, lists.order.ordinals)
    positions = count_before(graph.world, len(ids)) + graph.xp.arange(len(ids))
    return job(Sampler(graph, lists, starts, positions, streams.from_seed(seed, positions)), *args)
