from typing import Any

import numpy as np

class HostKernel:
    """The loop for one operation on one type."""

    itemsize: int

def host_kernel(op: str, dtype: np.dtype[Any]) -> HostKernel | None:
    """Return the loop, or None if a wire format is needed: bool, fp8, complex sums, means."""
