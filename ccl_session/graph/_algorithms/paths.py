"""Reads one path from the result of a search, on the workers."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import cloudpickle
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session._common.validation import type_name
from ccl_session.graph._partition.objects import portable_forms

_COLUMNS = ["vertex", "distance", "predecessor"]
# The rows that one worker collects in a round. With fewer, a long path needs more rounds.
_ROWS_PER_ROUND = 2**17


class _Stretch(NamedTuple):
    """A part of a path, backwards."""

    vertices: list[Any]
    distance: float  # That of the last of them.
    before: Any  # Its predecessor, or None.


def path_to(result: dd.DataFrame | pd.DataFrame, vertex: Hashable) -> list[Any]:
    """Return the shortest path to a vertex, from the result of ``bfs`` or ``sssp``.

    The workers follow the predecessors, and only the path comes to the client.

    Parameters
    ----------
    result : dask.dataframe.DataFrame or pandas.DataFrame
        A frame with the columns ``vertex``, ``distance`` and ``predecessor``. The graph and its
        session may be closed.
    vertex : vertex ID
        The end of the path.

    Returns
    -------
    list
        The IDs on the path, from the nearest source to ``vertex``, both included.

    Raises
    ------
    TypeError
        If ``result`` is not a DataFrame.
    ValueError
        If the search did not reach ``vertex``, or ``result`` lacks a column or a row of the path.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> graph.path_to(graph.bfs(g, 3), 2)
    [3, 0, 1, 2]
    """
    if not isinstance(result, dd.DataFrame | pd.DataFrame):
        raise TypeError(f"result must be a DataFrame from bfs or sssp, not {type_name(result)}")
    for name in _COLUMNS:
        if name not in result.columns:
            raise ValueError(f"result must come from bfs or sssp, but it has no column {name!r}")
    if not pd.api.types.is_hashable(vertex):
        raise TypeError(f"vertex must be one vertex's ID, not {type_name(vertex)}")
    parts = result.to_delayed() if isinstance(result, dd.DataFrame) else None

    path: dict[Any, None] = {}
    distance = np.inf
    while True:
        if parts is None:
            stretch = _follow([vertex], result)
        else:
            # As bytes, the ID is neither mistaken for a key or a task, nor copied on its way.
            wanted = dask.delayed(cloudpickle.loads)(cloudpickle.dumps(portable_forms(vertex)))
            rows = max(_ROWS_PER_ROUND // len(parts), 1)
            likely = (dask.delayed(_likely_rows)(part, wanted, distance, rows) for part in parts)
            stretch = dask.delayed(_follow)(wanted, *likely).compute()
        if not stretch.vertices:
            role = ", which is on the path," if path else ""
            raise ValueError(f"vertex {vertex!r}{role} is not in the result")
        if stretch.distance == np.inf:
            raise ValueError(f"the search found no path to vertex {vertex!r}")
        path.update(dict.fromkeys(stretch.vertices))
        _, distance, vertex = stretch
        if vertex is None:
            return list(reversed(path))
        if vertex in path:
            raise ValueError(f"the predecessors in result form a cycle through vertex {vertex!r}")


def _distances(frame: pd.DataFrame) -> Any:
    return frame["distance"].to_numpy("float64", na_value=np.inf)


def _likely_rows(part: pd.DataFrame, wanted: Any, distance: float, count: int) -> pd.DataFrame:
    """Return the wanted vertex's row, and the ``count`` that come last up to ``distance``."""
    distances = _distances(part)
    rows = np.flatnonzero((distances <= distance) & (distances < np.inf))
    if len(rows) > count:
        rows = rows[np.argpartition(distances[rows], -count)[-count:]]
    is_wanted = part["vertex"].isin(wanted)
    return part[_COLUMNS].take(np.concatenate([np.flatnonzero(is_wanted), rows]))


def _follow(wanted: Any, *parts: pd.DataFrame) -> _Stretch:
    """Go back from the vertex, whose forms are ``wanted``, for as long as these rows say how."""
    rows: dict[Any, tuple[Any, float, Any]] = {}
    for part in parts:
        columns = part["vertex"], _distances(part), part["predecessor"]
        rows |= {row[0]: row for row in zip(*(column.tolist() for column in columns), strict=True)}
    vertices, distance = [], np.inf
    vertex = next((form for form in wanted if form in rows), wanted[0])
    while vertex in rows:
        found, distance, vertex = rows.pop(vertex)
        vertices.append(found)
        if pd.isna(vertex) is True:
            return _Stretch(vertices, distance, None)
    return _Stretch(vertices, distance, vertex)
