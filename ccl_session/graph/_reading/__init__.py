"""Reading a graph from files, on the workers."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from ccl_session import Comms
from ccl_session.graph import _inputs
from ccl_session.graph._graph import Duplicates, Graph
from ccl_session.graph._reading.frame import edge_frame
from ccl_session.graph._reading.options import Options

__all__ = ["read_edges"]


def read_edges(
    comms: Comms,
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    directed: bool | None = None,
    source: str | int | None = None,
    target: str | int | None = None,
    weight: str | int | bool | None = None,
    duplicates: Duplicates = None,
    header: bool | None = None,
    sep: str | None = None,
    comment: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    id_type: type[int] | type[str] | None = None,
) -> Graph:
    """Builds a graph from edge lists, CSV, Matrix Market or Parquet files, compressed or not.

    ``path`` is a file, a folder, a glob, an fsspec URL or a list of them. The workers read it, so
    they must all see it, and the client need not. The format is told from the content.

    ``source``, ``target`` and ``weight`` name columns, or number them from 0. By default the ends
    are the columns whose header says so, or else the first two. Weights are read if ``weight``
    asks for them (``True`` finds the column) or Matrix Market declares them (``False`` leaves
    them out). The graph is directed unless the file or ``directed`` says otherwise.
    ``duplicates`` is as in ``Graph.from_edges``.

    A broken or ambiguous file is a ``ValueError`` with the file, the line and the cause. The other
    arguments settle what a file leaves open: whether it has a ``header``, its separator ``sep``,
    the marks that begin a ``comment``, the weights' ``decimal`` mark, the ``encoding``, and
    whether the ``id_type`` is ``int`` or ``str``.
    """
    _inputs.check_session(comms)
    _inputs.check_duplicates(duplicates)
    options = Options(
        directed, source, target, weight, header, sep, comment, decimal, encoding, id_type
    )
    client, members = comms.client, comms.worker_addresses

    def on_workers(function: Callable[[Any], Any], items: Sequence[Any]) -> Any:
        # Other workers are allowed so that a lost member cannot leave a task waiting for ever.
        futures = client.map(
            function,
            items,
            key="survey-edges",
            pure=False,
            workers=members,
            allow_other_workers=True,
        )
        return client.gather(futures)

    frame = edge_frame(path, options, on_workers, comms.size)
    return Graph.from_edges(
        comms,
        frame.edges,
        weight="weight" if "weight" in frame.edges.columns else None,
        directed=frame.directed,
        vertices=frame.vertices,
        duplicates=duplicates,
    )
