"""R-MAT: random graphs whose degrees are as skewed as those of real ones."""

from __future__ import annotations

import functools

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_integer, check_real

_MIN_PARTITIONS = 64
_PARTITION_EDGES = range(2**10, 2**20)
_SCRAMBLERS = 0x9E3779B1, 0x85EBCA6B  # Odd, so multiplying by them permutes the IDs.


def rmat_edges(
    scale: int,
    edge_factor: int = 16,
    *,
    a: float = 0.57,
    b: float = 0.19,
    c: float = 0.19,
    seed: int = 0,
) -> dd.DataFrame:
    """Generate a random R-MAT edge list, whose degrees are skewed like those of real graphs.

    The same arguments give the same edges on any cluster. Loops and repeated edges occur.

    Parameters
    ----------
    scale : int
        The IDs are below ``2**scale``, and are scrambled so that they say nothing of a vertex's
        degree. It is from 0 to 31.
    edge_factor : int, default 16
        The number of edges divided by ``2**scale``.
    a : float, default 0.57
        The probability of the adjacency matrix's top left quadrant.
    b : float, default 0.19
        The probability of the top right quadrant.
    c : float, default 0.19
        The probability of the bottom left quadrant. The bottom right one has the rest.
    seed : int, default 0
        The random seed, at least 0.

    Returns
    -------
    dask.dataframe.DataFrame
        A lazy frame with the int64 columns ``src`` and ``dst``, for ``Graph.from_edges``.

    Raises
    ------
    TypeError
        If an argument is not a number of the right kind.
    ValueError
        If an argument is out of range, or ``a + b + c`` is above 1.

    Examples
    --------
    >>> from ccl_session import graph
    >>> graph.rmat_edges(6, edge_factor=4).compute().shape
    (256, 2)
    """
    scale = check_integer("scale", scale, 0, 31)
    total = check_integer("edge_factor", edge_factor, 1) << scale
    thresholds = np.cumsum(
        [check_real("a", a, 0, 1), check_real("b", b, 0, 1), check_real("c", c, 0, 1)]
    )
    if thresholds[-1] > 1 + 1e-9:
        raise ValueError(f"a + b + c must be at most 1, not {thresholds[-1]:g}")
    rows = min(max(total // _MIN_PARTITIONS, _PARTITION_EDGES.start), _PARTITION_EDGES.stop)
    make = functools.partial(
        _partition, scale, tuple(thresholds.tolist()), check_integer("seed", seed, 0)
    )
    spans = [range(first, min(first + rows, total)) for first in range(0, total, rows)]
    edges: dd.DataFrame = dd.from_map(make, spans, meta=make(range(0)), label="rmat")
    return edges


def _partition(scale: int, thresholds: tuple[float, ...], seed: int, rows: range) -> pd.DataFrame:
    random = np.random.default_rng([seed, rows.start])
    sources, targets = np.zeros((2, len(rows)), "uint32")
    for _ in range(scale):
        draws = random.random(len(rows), "float32")
        past_a, past_b, past_c = (draws >= threshold for threshold in thresholds)
        sources <<= 1
        sources |= past_b
        targets <<= 1
        targets |= past_a ^ past_b ^ past_c
    columns = {"src": _scramble(sources, scale), "dst": _scramble(targets, scale)}
    return pd.DataFrame(columns, index=pd.RangeIndex(rows))


def _scramble(ids: Array, scale: int) -> Array:
    for factor in _SCRAMBLERS:
        ids = (ids * np.uint32(factor)) & np.uint32(2**scale - 1)
        ids ^= ids >> (scale + 1) // 2
    return ids.astype("int64")
