"""Every kernel in array operations, for NumPy and CuPy. These forms define what kernels do."""

from ccl_session.graph._kernels.plain.batches import (
    BitSearch,
    LevelProduct,
    add_runs,
    bit_starts,
    count_by_source,
)
from ccl_session.graph._kernels.plain.dags import PathSums, tight_edges
from ccl_session.graph._kernels.plain.forests import find_roots
from ccl_session.graph._kernels.plain.frontiers import Levels, Peeling, Relaxation, pull
from ccl_session.graph._kernels.plain.intersections import (
    edge_support,
    intersect,
    sum_common,
    two_hops,
)
from ccl_session.graph._kernels.plain.keys import (
    block_keys,
    compress,
    hash_edges,
    merge_keys,
    pair_keys,
    tally,
)
from ccl_session.graph._kernels.plain.moves import (
    apply_moves,
    best_moves,
    commonest_labels,
    merge_rows,
)
from ccl_session.graph._kernels.plain.products import (
    column_sums,
    min_plus,
    pagerank_update,
    product,
    reciprocals,
)
from ccl_session.graph._kernels.plain.searches import search_ranges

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
