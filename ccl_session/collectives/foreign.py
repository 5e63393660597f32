"""Views of other libraries' arrays as NumPy or CuPy arrays, without copies."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.collectives.dtypes import FP8, DType, parse_dtype

_DLPACK_HOST_DEVICES = (1, 3, 11)  # CPU, and the pinned memory of CUDA and ROCm
#: PyTorch's types that DLPack does not carry to every consumer, and integers that stand in.
_TORCH_CARRIERS = {"bfloat16": "int16", **dict.fromkeys(FP8, "uint8")}


def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise TypeError(f"a GPU buffer needs CuPy, which cannot be imported: {error}") from None


def view(x: Any, name: str) -> Array:
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled()")
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if type(x).__module__ == "cupy":
        return x
    if hasattr(x, "__dlpack__"):
        on_host = x.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
        return np.from_dlpack(x) if on_host else import_cupy().from_dlpack(x)
    if hasattr(x, "__cuda_array_interface__"):
        return import_cupy().asarray(x)
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        raise TypeError(
            f"{name} must be an array or a number, not {type(x).__name__}; convert it with "
            "handle.xp.asarray, or use broadcast_object or allgather_object"
        ) from None


def from_torch(tensor: Any) -> tuple[Array, DType | None]:
    """The view, and the elements' type if the view's differs."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    name, dtype = str(tensor.dtype).removeprefix("torch."), None
    if name in _TORCH_CARRIERS:
        dtype = parse_dtype(name)
        tensor = tensor.view(getattr(importlib.import_module("torch"), _TORCH_CARRIERS[name]))
    return tensor.numpy() if tensor.device.type == "cpu" else view(tensor, "x"), dtype


def to_torch(array: Array, dtype: DType) -> Any:
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
    carried = _TORCH_CARRIERS.get(dtype.name) == array.dtype.name
    return tensor.view(getattr(torch, dtype.name)) if carried else tensor
