"""A short cut for PyTorch's GPU tensors that need neither staging nor ordering between streams.

Every collective of a training step is of this kind, and DLPack and the ordering would cost the host
several times as much as the call.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.collectives.dispatch import NO_INPUT
from ccl_session.collectives.dtypes import NUMBER_TYPES, DType, parse_dtype


def as_cupy(x: Any, out: Any, device: int | None) -> tuple[Array, Array, DType | None] | None:
    """Return a call's ``x``, ``out`` and ``dtype`` in CuPy's terms, or None for other arrays."""
    torch = sys.modules.get("torch")
    if torch is None or device is None or not _is_plain(torch, out, device):
        return None
    has_input = x is not out and x is not NO_INPUT
    if has_input and not (_is_plain(torch, x, device) and x.dtype == out.dtype):
        return None
    cupy = sys.modules["cupy"]
    if torch.cuda.current_stream(device).cuda_stream != cupy.cuda.get_current_stream().ptr:
        return None
    if (dtypes := _dtypes(out.dtype)) is None:
        return None
    storage_dtype, declared = dtypes
    target = _view(cupy, out, storage_dtype, device)
    if has_input:
        return _view(cupy, x, storage_dtype, device), target, declared
    return target if x is out else NO_INPUT, target, declared


def _is_plain(torch: Any, x: Any, device: int) -> bool:
    return (
        type(x) is torch.Tensor
        and x.is_cuda
        and x.get_device() == device
        and x.layout == torch.strided
        and x.is_contiguous()
        and not (x.is_conj() or x.is_neg() or x.is_nested)
        and x.data_ptr() != 0
    )


@cache
def _dtypes(torch_dtype: object) -> tuple[DType, DType | None] | None:
    """Return the dtype of the view, and that of the elements if CuPy may lack it."""
    name = str(torch_dtype).removeprefix("torch.")
    if name not in NUMBER_TYPES:
        return None
    dtype = parse_dtype(name)
    return (dtype, None) if dtype.isbuiltin == 1 else (np.dtype(f"u{dtype.itemsize}"), dtype)


def _view(cupy: Any, tensor: Any, dtype: DType, device: int) -> Array:
    # The owner is an alias, because the tensor itself can be pointed at other memory.
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor.detach(), device)
    return cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
