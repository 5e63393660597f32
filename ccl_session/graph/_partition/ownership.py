"""Which rank owns each vertex ID."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccl_session import Communicator
from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session._common.splitmix import mix
from ccl_session.graph._kernels.arrays import scatter_sum
from ccl_session.graph._partition.ids import Ids, IdType, as_uint64

_BINS_PER_RANK = 256
_MAX_EDGE_IMBALANCE = 1.1
_MIN_LOCAL_FRACTION = 0.8
# A sample of the edges saves a pass over them all if it is far from local enough.
_SAMPLE_EDGES = 2**12
_MIN_LOCAL_FRACTION_OF_SAMPLE = 0.65


@dataclass(frozen=True)
class Ownership:
    """Owners by a hash, which spreads any pattern of IDs evenly, or by ranges of integer IDs."""

    size: int
    cuts: tuple[int, ...] | None = None  # The first ID of each rank but rank 0.

    def owners(self, ids: Ids) -> Array:
        if self.cuts is None:
            ranks = mix(as_uint64(ids)) % np.uint64(self.size)
        else:
            xp = get_array_module(ids)
            ranks = xp.searchsorted(xp.asarray(np.array(self.cuts, ids.dtype)), ids, side="right")
        return ranks.astype(np.min_scalar_type(self.size))


def split_by_owner(values: pd.Series, id_type: IdType, ownership: Ownership) -> list[pd.Series]:
    """Split a Series that is indexed by vertex ID into a part for each rank."""
    ids = id_type.convert(pd.Series(values.index.to_flat_index()))
    ranks = ownership.owners(id_type.to_array(ids, np))
    order = np.argsort(ranks, kind="stable")
    cuts = np.searchsorted(ranks[order], range(1, ownership.size))
    values = values.set_axis(pd.Index(ids))
    return [values.take(rows) for rows in np.split(order, cuts)]


def local_ranges(
    world: Communicator, ids: Array, uses: Array, sources: Array, targets: Array
) -> Ownership | None:
    """Return ranges of IDs with equal shares of the edges, if most edges stay within a range.

    That is so for meshes and road maps, where a search can then go far without communicating.
    ``sources`` and ``targets`` are positions in ``ids``, and ``uses`` counts them.
    """
    xp, used = get_array_module(ids), uses > 0
    ends = ids[used]
    own_bounds = [int(ends.min()), int(ends.max())] if len(ends) else []
    bounds = [bound for theirs in world.allgather_object(own_bounds) for bound in theirs]
    if not bounds:
        return None
    low, high, bins = min(bounds), max(bounds), _BINS_PER_RANK * world.size
    step = (high - low) // bins + 1
    places = (as_uint64(ends) - np.uint64(low % 2**64)) // np.uint64(step)
    histogram = world.allreduce(to_host(scatter_sum(places.astype("int64"), uses[used], bins)))
    below = np.concatenate([[0], np.cumsum(histogram)])
    share = below[-1] / world.size
    firsts = np.searchsorted(below, np.arange(world.size) * share)
    if np.diff(below[firsts], append=below[-1]).max() > _MAX_EDGE_IMBALANCE * share:
        return None
    ranges = Ownership(world.size, tuple(min(low + i * step, high) for i in firsts[1:].tolist()))

    def local_fraction(source_owners: Array, target_owners: Array) -> float:
        counts = np.array(
            [int(xp.count_nonzero(source_owners == target_owners)), len(source_owners)]
        )
        local, edges = world.allreduce(counts)
        return float(local / edges)

    stride = len(sources) // _SAMPLE_EDGES + 1
    sample = (ranges.owners(ids[column[::stride]]) for column in (sources, targets))
    if local_fraction(*sample) < _MIN_LOCAL_FRACTION_OF_SAMPLE:
        return None
    owners = ranges.owners(ids)
    return (
        ranges if local_fraction(owners[sources], owners[targets]) >= _MIN_LOCAL_FRACTION else None
    )
