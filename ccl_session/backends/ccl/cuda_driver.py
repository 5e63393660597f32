"""Two calls of NVIDIA's driver that CuPy does not offer. Without that driver they do nothing."""

from __future__ import annotations

import ctypes
from typing import Any

_RELAXED_CAPTURE_MODE = 2


def _function(name: str) -> Any:
    try:
        return getattr(ctypes.CDLL("libcuda.so.1"), name, None)
    except OSError:
        return None


def device_uuid(device: int) -> bytes | None:
    """Return the UUID of a GPU or MIG slice. Older calls give all slices their GPU's UUID."""
    get_uuid, uuid = _function("cuDeviceGetUuid_v2"), ctypes.create_string_buffer(16)
    return uuid.raw if get_uuid is not None and get_uuid(uuid, device) == 0 else None


def ignore_captures() -> None:
    """Let this thread query events while another captures a graph, which would otherwise fail."""
    if (exchange := _function("cuThreadExchangeStreamCaptureMode")) is not None:
        exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))
