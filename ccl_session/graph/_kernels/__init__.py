"""The loops over one rank's edges. Nothing here communicates.

Each kernel has three forms with the same name, arguments and meaning:

- ``plain`` uses array operations only. It defines the kernel, serves ROCm and is the test oracle.
- ``cpu`` is compiled from Cython.
- ``cuda`` launches CUDA kernels.

Each form is a package, which imports the plain form of any kernel that it has no form of its own
for. The exception is ``cpu.move_in_turn``, which is sequential and exists only for CPUs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session._common.cuda import kernels_available
from ccl_session.graph._kernels import cpu, cuda, plain


def get_kernels(xp: Any) -> Any:
    """Return the module whose kernels are fastest on the arrays of ``xp``."""
    if xp is np:
        return cpu
    return cuda if kernels_available(xp) else plain
