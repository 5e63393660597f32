from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock

def intersect(
    lists: CsrBlock,
    first: int,
    others: CsrBlock,
    others_first: int,
    counts: Array,
    cells: Array,
    start: int,
    stop: int,
) -> None: ...
def edge_support(
    lists: CsrBlock,
    others: CsrBlock,
    others_first: int,
    gains: Array,
    support: Array,
    others_support: Array,
    cells: Array,
    common: Array,
    start: int,
    stop: int,
) -> None: ...
def sum_common(
    lists: CsrBlock,
    keys: Array,
    others: CsrBlock,
    other_rows: Array,
    values: Array | None,
    marks: Array,
    sums: Array,
) -> None: ...
def two_hops(
    lists: CsrBlock,
    others: CsrBlock,
    values: Array | None,
    cells: Array,
    rows: Array,
    columns: Array,
    sums: Array,
    start: int,
    stop: int,
) -> int: ...
