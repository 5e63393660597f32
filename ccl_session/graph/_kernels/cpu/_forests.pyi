from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock

def find_roots(block: CsrBlock, row_nodes: Array, numbers: Array) -> Array: ...
