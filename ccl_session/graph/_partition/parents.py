"""What a search records for a vertex's parent."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._partition.local import LocalGraph


class ParentNames:
    """An int32 for each vertex: its ID if all IDs fit, which saves looking them up, or its number.

    All ranks must make it, and call ``to_ids``, together.
    """

    def __init__(self, graph: LocalGraph) -> None:
        self._graph, self._dtype = graph, graph.partition.id_type.dtype
        #: The names by slot, or None if they are the numbers.
        self.by_slot: Array | None = None
        if isinstance(self._dtype, np.dtype) and self._dtype.kind in "iu":
            ids = graph.partition.ids.to_numpy()
            fits = max(-int(ids.min(initial=0)), int(ids.max(initial=0))) < NO_VERTEX
            if graph.world.allreduce(int(fits), "min"):
                names = np.zeros(graph.grid.slots, "int32")
                names[: len(ids)] = ids
                self.by_slot = graph.xp.asarray(names)

    def to_ids(self, parents: Array) -> Any:
        """Return the IDs as a nullable array, in which ``NO_VERTEX`` becomes null."""
        if self.by_slot is None:
            return self._graph.ids_of(parents)
        parents = to_host(parents)
        return pd.arrays.IntegerArray(parents.astype(self._dtype), parents == NO_VERTEX)
