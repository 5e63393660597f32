"""Views of other libraries' arrays as NumPy or CuPy arrays, without copies."""

from __future__ import annotations

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.collectives import streams
from ccl_session.collectives.dtypes import FP8, DType, parse_dtype

_DLPACK_HOST_DEVICES = (1, 3, 11)  # CPU, and the pinned memory of CUDA and ROCm
#: PyTorch types that not every DLPack consumer accepts, and the integer types to view them as.
_TORCH_STORAGE_DTYPES = {"bfloat16": "int16", **dict.fromkeys(FP8, "uint8")}


class _Unordered:
    """Exports a tensor without stream ordering, which PyTorch refuses for a per-thread stream."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options | {"stream": -1})


def import_cupy() -> Any:
    try:
        return sys.modules.get("cupy") or importlib.import_module("cupy")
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
        # If it were given the stream, CuPy would make the host wait for that stream.
        interface = {**x.__cuda_array_interface__, "stream": None}
        return import_cupy().asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=x))
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        raise TypeError(
            f"{name} must be an array or a number, not {type(x).__name__}; convert it with "
            "handle.xp.asarray, or use broadcast_object or allgather_object"
        ) from None


def from_torch(tensor: Any) -> tuple[Array, DType | None]:
    """Return a view of the tensor, and the elements' dtype if it differs from the view's."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    torch, name, dtype = sys.modules["torch"], str(tensor.dtype).removeprefix("torch."), None
    if name in _TORCH_STORAGE_DTYPES:
        dtype = parse_dtype(name)
        tensor = tensor.view(getattr(torch, _TORCH_STORAGE_DTYPES[name]))
    if tensor.device.type == "cpu":
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            # numpy() forbids resizing a storage for ever, and FSDP frees memory by resizing.
            tensor = torch.from_dlpack(torch.to_dlpack(tensor))
        return tensor.numpy(), dtype
    return view(_Unordered(tensor), "x"), dtype


def to_torch(array: Array, dtype: DType) -> Any:
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else _gpu_tensor(torch, array)
    carried = _TORCH_STORAGE_DTYPES.get(dtype.name) == array.dtype.name
    return tensor.view(getattr(torch, dtype.name)) if carried else tensor


def _gpu_tensor(torch: Any, array: Array) -> Any:
    tensor = torch.from_dlpack(array)  # This makes PyTorch's stream wait for CuPy's.
    theirs, ours = streams.ForeignArray(tensor, array.device.id).stream(), streams.current_stream()
    if theirs is not None and theirs != ours:
        # CuPy reuses freed memory on its own stream, even while PyTorch's stream still uses it.
        tensor = tensor.clone()
        streams.order(theirs, ours)
    return tensor
