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
