from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock

def multiply(block: CsrBlock, x: Array, y: Array, start: int, stop: int) -> None: ...
def column_sums(block: CsrBlock) -> Array: ...
def pull(
    block: CsrBlock, wanted: Array, in_frontier: Array, start: int, stop: int
) -> tuple[Array, Array, int]: ...
def find_roots(block: CsrBlock, row_nodes: Array, numbers: Array) -> Array: ...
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
