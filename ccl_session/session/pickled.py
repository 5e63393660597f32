"""A pickle that passes through the scheduler without being opened or copied."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
from dask.utils import format_bytes

#: A buffer of this size or more travels beside the pickle that holds it, and is not copied into it.
LARGE_BYTES = 1 << 16


class Unreceived(bytes):
    """Stands for a buffer that its receiver had no memory for."""

    wanted: int


class Pickled:
    """A pickle stream, followed by its large buffers. These are the frames of pickle protocol 5.

    In a message, each large frame is sent from its own memory and received into its own memory.
    What is then unpickled, such as an array, uses that memory too.
    """

    def __init__(self, frames: Iterable[Any]) -> None:
        self._frames = list(frames)

    @classmethod
    def of(
        cls, obj: object, *, copy: bool, pickler: Callable[..., Any] = cloudpickle.Pickler
    ) -> Pickled:
        """Pickle an object. Without ``copy``, later changes to its arrays show in the result."""
        file, buffers = io.BytesIO(), list[Any]()
        pickler(file, protocol=5, buffer_callback=set_aside_large(buffers)).dump(obj)
        return cls([file.getbuffer(), *(map(bytearray, buffers) if copy else buffers)])

    @property
    def nbytes(self) -> int:
        return sum(getattr(frame, "wanted", len(frame)) for frame in self._frames)

    def require_received(self, receiver: str, what: str) -> None:
        """Raise ``MemoryError`` if a frame did not fit into this process."""
        if any(isinstance(frame, Unreceived) for frame in self._frames):
            raise MemoryError(f"{receiver} has no memory for {what} ({format_bytes(self.nbytes)})")

    def load(self, *, copy: bool = False) -> Any:
        """Unpickle the object. Without ``copy``, its arrays use the memory of the frames."""
        self.require_received("this process", "what was sent to it")
        stream, *buffers = self._frames
        return pickle.loads(stream, buffers=map(bytearray, buffers) if copy else buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_received("this process", "what was sent to it")
        return Pickled, (list(map(pickle.PickleBuffer, self._frames)),)


def set_aside_large(buffers: list[Any]) -> Callable[[pickle.PickleBuffer], bool]:
    """Return a pickler's ``buffer_callback``, which puts large buffers into the list."""

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE_BYTES:
            buffers.append(raw)
        return raw.nbytes < LARGE_BYTES

    return is_in_band
