"""Triangle counts.

Each edge points from its higher vertex number to its lower, which is toward the higher degree, so
no vertex has many out-edges. A triangle is then an apex with out-edges to v and w, and an edge
from v to w. The rank that holds that edge finds the triangle: the apexes' out-edges come to it
along its grid row and column, a batch at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.arrays import (
    concatenate_ranges,
    isin_sorted,
    pack_keys,
    reduce_by_key,
    repeat,
    unpack_keys,
)
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.shuffle import shuffle

_HOST_WEDGES = 2**18
_DEVICE_WEDGES = 2**25


def triangle_count(g: Graph) -> dd.DataFrame:
    """Count the triangles that each vertex is in.

    Parameters
    ----------
    g : Graph
        The graph. Directions, loops and weights are ignored.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``triangle_count``. The number of triangles in the graph
        is a third of that column's sum.

    Raises
    ------
    ValueError
        If the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> graph.triangle_count(g).compute().sort_values("vertex")["triangle_count"].tolist()
    [1, 1, 1, 0]
    """
    return get_proxy(g).compute("triangle-count", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    xp, grid = graph.xp, graph.grid
    left, right = graph.incoming.endpoints()
    keep = left != right if graph.partition.directed else left > right
    left, right = left[keep], right[keep]
    edges = Adjacency(grid, shuffle(grid, xp.maximum(left, right), xp.minimum(left, right)))
    tails, heads = edges.endpoints()
    # The same edges, placed so that their heads are along the grid column.
    reversed_heads, reversed_tails = Adjacency(grid, shuffle(grid, heads, tails)).endpoints()
    closing = pack_keys(edges.block.majors(), edges.block.indices)

    at_col, at_row, at_own = xp.zeros(grid.col.span), xp.zeros(grid.row.span), graph.full(0)
    batches = max(grid.handle.shape)
    for batch in range(batches):
        mine, mine_reversed = (
            t // grid.world.size % batches == batch for t in (tails, reversed_tails)
        )
        to_w = xp.sort(grid.row.comm.allgatherv(pack_keys(tails[mine], heads[mine])))
        to_v = xp.sort(
            grid.col.comm.allgatherv(
                pack_keys(reversed_tails[mine_reversed], reversed_heads[mine_reversed])
            )
        )
        apexes, v = unpack_keys(to_v)
        v, w = grid.col.locate(v)[1], grid.row.locate(unpack_keys(to_w)[1])[1]
        found = xp.zeros(len(to_v))
        for v_edges, w_edges in _wedges(to_v, to_w):
            closed = isin_sorted(closing, pack_keys(v[v_edges], w[w_edges]))
            xp.add.at(found, v_edges[closed], 1.0)
            xp.add.at(at_row, w[w_edges[closed]], 1.0)
        xp.add.at(at_col, v, found)
        xp.add.at(at_own, *grid.send_to_owners(*reduce_by_key(apexes, found, "sum")))
        progress(grid.handle, batch + 1, batches)
    counts = at_own + grid.col.reduce_scatter(at_col) + grid.row.reduce_scatter(at_row)
    return graph.result(triangle_count=counts.astype("int64"))


def _wedges(to_v: Array, to_w: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the positions of all pairs of edges from one apex with w < v, in bounded batches."""
    xp = get_array_module(to_v)
    starts = xp.searchsorted(to_w, to_v >> 32 << 32)
    counts = xp.searchsorted(to_w, to_v) - starts
    piece = _HOST_WEDGES if xp is np else _DEVICE_WEDGES
    cuts = xp.searchsorted(xp.cumsum(counts), xp.arange(0, int(counts.sum()), piece))
    for first, last in pairwise([*cuts.tolist(), len(to_v)]):
        some = counts[first:last]
        yield repeat(xp.arange(first, last), some), concatenate_ranges(starts[first:last], some)
