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
    """A lazy Dask DataFrame of ``edge_factor * 2**scale`` random edges, ``src`` and ``dst``.

    IDs are below ``2**scale``, and scrambled so that they say nothing of degree. Loops and
    repeats occur. ``a``, ``b`` and ``c`` are the chances of the adjacency matrix's top left, top
    right and bottom left quadrants. The same arguments give the same edges on any cluster.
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
