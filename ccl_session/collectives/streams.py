"""Orders a call with the streams of other libraries' GPU arrays.

A call and its staging run on CuPy's current stream. That stream waits for the array's own before
the call, and the array's own waits for it afterwards.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from ccl_session.backends.ccl.events import EventPool
from ccl_session.errors import UnsupportedOpError

_NULL_STREAM, _LEGACY_STREAM = 0, 1
_CAPTURING = (
    "a call cannot be captured in a CUDA graph, because its replays could be neither checked nor "
    "given a deadline; end the capture before the call, and begin another after it"
)


def _cupy() -> Any:
    return sys.modules["cupy"]  # Whoever gets here has a view of a GPU array.


@cache
def _event_pool(device: int) -> EventPool:
    return EventPool(_cupy())


def order(first: int, then: int) -> None:
    """Make later work on the stream ``then`` wait for the work queued on ``first``."""
    if first != then:
        _event_pool(_cupy().cuda.Device().id).order(first, then)


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def stream_of(x: Any) -> int | None:
    """Return the stream on which a GPU array's library now works, if it tells."""
    if is_tensor(x):
        return int(sys.modules["torch"].cuda.current_stream(x.device).cuda_stream)
    try:
        stream: int | None = x.__cuda_array_interface__.get("stream")
    except (AttributeError, TypeError, RuntimeError):  # For a type that only DLPack can describe.
        return None
    return _NULL_STREAM if stream == _LEGACY_STREAM else stream


def refuse_capture(cuda: Any) -> None:
    """Raise if CuPy's current stream is being captured. On ROCm it can neither be nor be asked."""
    stream = cuda.get_current_stream().ptr
    if stream > _LEGACY_STREAM and not cuda.runtime.is_hip and cuda.runtime.streamIsCapturing(stream):
        raise UnsupportedOpError(_CAPTURING)


def borrow(x: Any, device: int) -> None:
    """Make the current stream wait for the work that produces ``x``."""
    cuda = _cupy().cuda
    with cuda.Device(device):
        stream = stream_of(x) or _NULL_STREAM
        if is_tensor(x):
            is_capturing = sys.modules["torch"].cuda.is_current_stream_capturing()
        else:
            is_capturing = stream and not cuda.runtime.is_hip and cuda.runtime.streamIsCapturing(stream)
        if is_capturing:
            raise UnsupportedOpError(_CAPTURING)
        order(stream, cuda.get_current_stream().ptr)


def give_back(x: Any, device: int) -> None:
    """Make later work of the array's library wait for the current stream."""
    cuda = _cupy().cuda
    with cuda.Device(device):
        current, stream = cuda.get_current_stream(), stream_of(x)
        if stream is None:
            current.synchronize()  # DLPack, for one, has no way to order work in this direction.
        else:
            order(current.ptr, stream)
