"""The kernels for CuPy arrays on NVIDIA GPUs. ``plain`` says what each one does.

CuPy compiles each array operation at its first use, in about a quarter of a second. So the
launchers use few of them, and plan on the host.
"""

from ccl_session.graph._kernels.cuda.batches import (
    BitSearch,
    LevelProduct,
    add_runs,
    bit_starts,
    count_by_source,
)
from ccl_session.graph._kernels.cuda.dags import PathSums, min_plus, tight_edges
from ccl_session.graph._kernels.cuda.forests import find_roots
from ccl_session.graph._kernels.cuda.frontiers import Peeling, Relaxation
from ccl_session.graph._kernels.cuda.intersections import edge_support, intersect, sum_common
from ccl_session.graph._kernels.cuda.keys import block_keys, compress
from ccl_session.graph._kernels.cuda.moves import (
    apply_moves,
    best_moves,
    commonest_labels,
    merge_rows,
)
from ccl_session.graph._kernels.cuda.products import (
    column_sums,
    pagerank_update,
    product,
    reciprocals,
)
from ccl_session.graph._kernels.cuda.searches import search_ranges
from ccl_session.graph._kernels.plain import (
    Levels,
    hash_edges,
    merge_keys,
    pair_keys,
    pull,
    tally,
    two_hops,
)

__all__ = [
    "BitSearch",
    "LevelProduct",
    "Levels",
    "PathSums",
    "Peeling",
    "Relaxation",
    "add_runs",
    "apply_moves",
    "best_moves",
    "bit_starts",
    "block_keys",
    "column_sums",
    "commonest_labels",
    "compress",
    "count_by_source",
    "edge_support",
    "find_roots",
    "hash_edges",
    "intersect",
    "merge_keys",
    "merge_rows",
    "min_plus",
    "pagerank_update",
    "pair_keys",
    "product",
    "pull",
    "reciprocals",
    "search_ranges",
    "sum_common",
    "tally",
    "tight_edges",
    "two_hops",
]
