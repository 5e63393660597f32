"""The kernels for NumPy arrays. ``plain`` says what each one does.

The loops run without the GIL. Their results don't depend on the number of threads.
"""

from ccl_session.graph._kernels.cpu._batches import (
    BitSearch,
    LevelProduct,
    add_runs,
    bit_starts,
    count_by_source,
)
from ccl_session.graph._kernels.cpu._dags import PathSums, tight_edges
from ccl_session.graph._kernels.cpu._forests import find_roots
from ccl_session.graph._kernels.cpu._frontiers import Peeling, Relaxation
from ccl_session.graph._kernels.cpu._keys import block_keys, hash_edges, tally
from ccl_session.graph._kernels.cpu._moves import apply_moves
from ccl_session.graph._kernels.cpu._products import column_sums, min_plus
from ccl_session.graph._kernels.cpu._searches import search_ranges
from ccl_session.graph._kernels.cpu.frontiers import Levels, pull
from ccl_session.graph._kernels.cpu.intersections import (
    edge_support,
    intersect,
    sum_common,
    two_hops,
)
from ccl_session.graph._kernels.cpu.keys import compress, merge_keys, pair_keys
from ccl_session.graph._kernels.cpu.moves import (
    best_moves,
    commonest_labels,
    merge_rows,
    move_in_turn,
)
from ccl_session.graph._kernels.cpu.products import product
from ccl_session.graph._kernels.plain import pagerank_update, reciprocals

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
    "move_in_turn",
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
