"""Stream ordering between a call and the GPU arrays of libraries other than CuPy.

A call and its staging run on CuPy's current stream. Before the call, that stream waits for the
stream of the array's library. After the call, the library's stream waits for CuPy's. Streams are
passed as pointers.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, NamedTuple

from ccl_session.backends.ccl.events import EventPool
from ccl_session.errors import UnsupportedOpError

_NULL_STREAM, _LEGACY_STREAM = 0, 1
_CAPTURING = (
    "a call cannot be captured in a CUDA graph, because its replays could be neither checked nor "
    "given a deadline; end the capture before the call, and begin another after it"
)


class ForeignArray(NamedTuple):
    """A GPU array that belongs to a library other than CuPy."""

    array: Any
    device: int

    def stream(self) -> int | None:
        """Return the current stream of the array's library, or None if it does not say."""
        if is_tensor(self.array):
            return int(sys.modules["torch"].cuda.current_stream(self.device).cuda_stream)
        try:
            stream: int | None = self.array.__cuda_array_interface__.get("stream")
        except (AttributeError, TypeError, RuntimeError):  # The array supports only DLPack.
            return None
        return _NULL_STREAM if stream == _LEGACY_STREAM else stream

    def acquire(self) -> None:
        """Make the current stream wait for the work that produces the array."""
        with _cuda().Device(self.device):
            stream = self.stream() or _NULL_STREAM
            refuse_capture(stream)
            order(stream, current_stream())

    def refuse_capture(self) -> None:
        """Raise if the stream of the array's library is being captured in a CUDA graph."""
        with _cuda().Device(self.device):
            refuse_capture(self.stream() or _NULL_STREAM)

    def release(self) -> None:
        """Make later work of the array's library wait for the current stream."""
        with _cuda().Device(self.device):
            if (stream := self.stream()) is None:
                # The library's stream is unknown, so the host has to wait.
                _cuda().get_current_stream().synchronize()
            else:
                order(current_stream(), stream)


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def current_stream() -> int:
    return int(_cuda().get_current_stream().ptr)


def order(first: int, then: int) -> None:
    """Make later work on the stream ``then`` wait for the work queued on ``first``."""
    if first != then:
        _event_pool(_cuda().Device().id).order(first, then)


def refuse_capture(stream: int) -> None:
    if _is_capturing(stream):
        raise UnsupportedOpError(_CAPTURING)


def _is_capturing(stream: int) -> bool:
    if stream in (_NULL_STREAM, _LEGACY_STREAM):
        return False
    runtime = _cuda().runtime
    if runtime.is_hip:  # On ROCm, CuPy can neither capture nor detect a capture, but PyTorch can.
        torch = sys.modules.get("torch")
        return bool(
            torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        )
    return bool(runtime.streamIsCapturing(stream))


def _cuda() -> Any:
    return sys.modules["cupy"].cuda  # Already imported, by a GPU backend or to view a GPU array.


@cache
def _event_pool(device: int) -> EventPool:
    return EventPool(sys.modules["cupy"])
