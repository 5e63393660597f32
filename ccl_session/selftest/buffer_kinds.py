"""The kind of buffer that the suite passes to the collectives."""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session import Handle
from ccl_session.collectives.dtypes import LONG_DOUBLES, DType


class BufferKind:
    """Converts between NumPy values and buffers. Subclass it to test another kind of buffer.

    This class uses arrays of ``handle.xp``. Types that CuPy may lack are passed as integers with
    ``dtype=``, or as host arrays.
    """

    def wrap(self, handle: Handle, values: Any) -> Any:
        if handle.xp is np or values.dtype in LONG_DOUBLES:
            return values.copy()
        as_integers = self.keywords(handle, values.dtype)
        return handle.xp.asarray(values.view(f"u{values.itemsize}") if as_integers else values)

    def unwrap(self, buffer: Any, dtype: DType) -> Any:
        host = buffer if isinstance(buffer, np.ndarray) else buffer.get()
        return host.view(dtype) if host.dtype.kind == "u" and dtype.kind not in "iu" else host

    def keywords(self, handle: Handle, dtype: DType) -> dict[str, Any]:
        is_foreign = dtype.type.__module__ != "numpy"
        return {"dtype": dtype} if is_foreign and handle.xp is not np else {}
