from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import Communities, CsrBlock

def best_moves(
    block: CsrBlock,
    state: Communities,
    bounds: Array | None,
    rows: Array,
    sums: Array,
    at_once: bool,
) -> tuple[Array, float]: ...
def apply_moves(state: Communities, moves: Array) -> None: ...
def commonest_labels(
    block: CsrBlock, labels: Array, start: int, stop: int, found: Array
) -> None: ...
def merge_rows(
    block: CsrBlock,
    rows: Array,
    columns: Array,
    first: int,
    width: int,
    indptr: Array,
    indices: Array,
    weights: Array,
) -> None: ...
