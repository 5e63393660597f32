"""Neighbour sampling with a fan-out for each hop, as in GraphSAGE."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.validation import check_bool, check_integer, type_name
from ccl_session.graph._algorithms.sampling import streams
from ccl_session.graph._algorithms.sampling.sampler import Sampler, StartVertices, run_sampler
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.arrays import NO_VERTEX, concatenate_ranges, repeat

_ALL = -1


def uniform_neighbor_sample(
    g: Graph,
    start_vertices: StartVertices,
    fanout: Iterable[int],
    *,
    with_replacement: bool = True,
    seed: int = 0,
) -> dd.DataFrame:
    """Sample the out-edges of the start vertices, then those of the vertices reached, and so on.

    All of a vertex's edges are equally likely. A vertex that is reached several times is sampled
    anew each time, so a fan-out of ``[10, 5]`` gives up to 10 and 50 edges for each start vertex.

    Parameters
    ----------
    g : Graph
        The graph. Its weights don't affect the sample. A loop is an edge like any other.
    start_vertices : ID, or collection or Series of IDs
        Where the samples start. A vertex has a sample of its own for each time that it is given. A
        Dask Series never passes through the client.
    fanout : list of int
        For each hop, how many edges to take from a vertex. -1 takes each of its edges once.
    with_replacement : bool, default True
        Whether an edge may be drawn again. If not, a vertex with too few edges gives all of them.
    seed : int, default 0
        The random seed, at least 0. The same seed gives the same sample on every grid.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each edge drawn, with its ``batch``, ``hop``, ``src`` and ``dst``, and its
        ``weight`` if the graph has weights. The batch is the position in ``start_vertices``, and
        hops count from 0. The rows are in order of batch and hop.

    Raises
    ------
    TypeError
        If ``fanout`` is not a list of integers.
    ValueError
        If a start vertex is not in the graph, an argument is out of range, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import networkx as nx
    >>> from ccl_session import graph
    >>> g = graph.Graph.from_networkx(comms, nx.complete_graph(10))
    >>> sample = graph.uniform_neighbor_sample(g, [7], [3, 2], with_replacement=False).compute()
    >>> sample["hop"].tolist()
    [0, 0, 0, 1, 1, 1, 1, 1, 1]
    """
    if not isinstance(fanout, Iterable):
        raise TypeError(
            f"fanout must be a list with a number for each hop, not {type_name(fanout)}"
        )
    counts = [check_integer(f"fanout[{i}]", n, _ALL, NO_VERTEX) for i, n in enumerate(fanout)]
    if not counts:
        raise ValueError("fanout must have a number for at least one hop")
    options = counts, check_bool("with_replacement", with_replacement)
    return run_sampler(get_proxy(g), "neighbor-sample", start_vertices, seed, _job, *options)


def _job(sampler: Sampler, fanout: list[int], with_replacement: bool) -> pd.DataFrame:
    xp, lists = sampler.graph.xp, sampler.lists
    batches, vertices, random = sampler.positions, sampler.starts, sampler.streams
    hops = []
    for hop, wanted in enumerate(fanout):
        (degrees,) = sampler.ask(lambda rows: [lists.uniform.lengths(rows)], vertices)
        counts, offsets = _draw(degrees, wanted, with_replacement, streams.split(random, 0))
        parents, random = streams.expand(streams.split(random, 1), counts)
        batches, sources = batches[parents], vertices[parents]
        vertices, *weights = sampler.ask(
            lambda rows, offsets: lists.describe(lists.block.indptr[rows] + offsets),
            sources,
            offsets,
        )
        hops.append([batches, xp.full(len(batches), hop, "int64"), sources, vertices, *weights])
        progress(sampler.graph.grid.handle, hop + 1, len(fanout))
    columns = [xp.concatenate(parts) for parts in zip(*hops, strict=True)]
    order = xp.argsort(columns[0], kind="stable")
    batches, numbers, sources, targets, *weights = (column[order] for column in columns)
    return sampler.table(
        *weights, batch=batches, hop=numbers, src=sampler.ids(sources), dst=sampler.ids(targets)
    )


def _draw(
    degrees: Array, wanted: int, with_replacement: bool, random: Array
) -> tuple[Array, Array]:
    """Return how many edges each vertex gives, and their offsets in its list."""
    xp = get_array_module(degrees)
    if with_replacement and wanted != _ALL:
        counts = (degrees > 0).astype("int64") * wanted
        return counts, streams.integers(streams.expand(random, counts)[1], repeat(degrees, counts))
    counts = degrees if wanted == _ALL else xp.minimum(degrees, wanted)
    offsets, firsts = concatenate_ranges(xp.zeros_like(counts), counts), xp.cumsum(counts) - counts
    has_spare, is_long = (counts > 0) & (counts < degrees), degrees > 2 * wanted
    for chosen, method in (has_spare & ~is_long, _shuffle), (has_spare & is_long, _redraw_repeats):
        if bool(chosen.any()):
            places = firsts[chosen][:, None] + xp.arange(wanted)
            offsets[places] = method(degrees[chosen][:, None], wanted, random[chosen][:, None])
    return counts, offsets


def _shuffle(degrees: Array, wanted: int, random: Array) -> Array:
    """Return a row of distinct offsets for each degree, which is at most twice ``wanted``."""
    xp = get_array_module(degrees)
    offsets = xp.arange(2 * wanted)
    keys = xp.where(offsets < degrees, streams.fractions(streams.split(random, offsets)), 1.0)
    return xp.argsort(keys, axis=1)[:, :wanted]


def _redraw_repeats(degrees: Array, wanted: int, random: Array) -> Array:
    """Like ``_shuffle`` for greater degrees, with work that doesn't grow with them."""
    xp = get_array_module(degrees)
    offsets, rows = xp.zeros((len(degrees), wanted), "int64"), xp.arange(len(degrees))
    again = xp.ones(offsets.shape, bool)
    for attempt in count():
        children = streams.split(streams.split(random[rows], attempt), xp.arange(wanted))
        drawn = xp.where(again, streams.integers(children, degrees[rows]), offsets[rows])
        offsets[rows] = drawn = xp.sort(drawn, axis=1)
        again = xp.zeros(drawn.shape, bool)
        again[:, 1:] = drawn[:, 1:] == drawn[:, :-1]
        unfinished = xp.flatnonzero(again.any(axis=1))
        rows, again = rows[unfinished], again[unfinished]
        if not len(rows):
            break
    return offsets
