"""What is decided about an edge list's repeated edges before the costly part of building."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd

from ccl_session import Communicator
from ccl_session._advice import Advice, AdviceText
from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._partition.ids import IdType, as_uint64
from ccl_session.graph._partition.renumber import Codes

SAMPLE_ROWS = 2**13
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Multiplying by this spreads any IDs over all 64 bits.


def differing_weights(edge: str) -> ValueError:
    """Make the error for a repeated edge, given its description."""
    advice = Advice("; choose with {}, 'min' or 'max'", "duplicates", "sum")
    return ValueError(AdviceText(f"{edge} and is repeated with another", advice))


def check_sample(
    world: Communicator, id_type: IdType, codes: Codes, weights: Array, directed: bool
) -> None:
    """Raise on all ranks if a sample of the rows has an edge with two weights.

    The sample is each rank's first rows, and the edges among a few vertices. All ranks choose the
    same vertices, so that repeats meet wherever in the list they are.
    """
    total, xp = world.allreduce(len(weights)), get_array_module(codes.sources)
    if total <= 4 * SAMPLE_ROWS:  # The whole graph is built as soon.
        return
    limit = np.uint64(2**64 * math.sqrt(SAMPLE_ROWS / total))
    is_chosen = as_uint64(codes.ids) * np.uint64(_GOLDEN_RATIO) < limit
    rows, share = xp.flatnonzero(is_chosen[codes.sources]), SAMPLE_ROWS // world.size + 1
    rows = rows[is_chosen[codes.targets[rows]]][: 2 * share]
    rows = xp.concatenate([rows, xp.arange(min(share // 4, len(weights)))])

    def ids_at(column: Array) -> pd.Series:
        ids = codes.ids.take(column[rows])
        return pd.Series(ids.array if isinstance(ids, pd.Series) else to_host(ids))

    own = pd.DataFrame({"src": ids_at(codes.sources), "dst": ids_at(codes.targets)})
    own["weight"] = to_host(weights[get_array_module(weights).asarray(rows)])
    sample = pd.concat(world.allgather_object(own), ignore_index=True)
    ends, ids = pd.factorize(pd.concat([sample["src"], sample["dst"]]))
    ends = ends.reshape(2, -1) if directed else np.sort(ends.reshape(2, -1), axis=0)
    keys, values = ends[0] * len(ids) + ends[1], sample["weight"].to_numpy()
    order = np.argsort(keys, kind="stable")
    differs = (np.diff(keys[order]) == 0) & (values[order[1:]] != values[order[:-1]])
    for row in order[1:][differs][:1]:
        edge = tuple(id_type.to_objects(sample[end].iloc[[row]])[0] for end in ("src", "dst"))
        raise differing_weights(f"edge {edge} has weight {values[row]}")


def drop_mirror_images(
    world: Communicator, codes: Codes, weights: Array | None
) -> tuple[Codes, Array | None]:
    """If the rows are a wholly symmetric matrix's entries, drop those below the diagonal.

    Such a matrix is the usual form of an undirected graph, so [j, i] is no repeat of [i, j].
    """
    xp = get_array_module(codes.sources)
    sources, targets = (as_uint64(codes.ids[column]) for column in codes[:2])
    hash_edges = get_kernels(xp).hash_edges

    def is_symmetric(rows: Array) -> bool:
        a, b, values = (
            sources[rows],
            targets[rows],
            None if weights is None else weights[rows] + 0.0,
        )
        difference = (hash_edges(a, b, values) - hash_edges(b, a, values)) % 2**64
        return not world.allreduce(np.array([difference], "uint64"))[0]

    keep = sources <= targets
    if not is_symmetric(slice(None)):
        if weights is None or not is_symmetric(weights != 0):
            return codes, weights
        keep |= weights == 0  # Some are stored on one side only.
    codes = codes._replace(sources=codes.sources[keep], targets=codes.targets[keep])
    return codes, None if weights is None else weights[keep]
