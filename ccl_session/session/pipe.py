"""Sends messages of several frames over a Dask connection, in order and without waiting."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from distributed.comm import Comm
from distributed.protocol import to_serialize

from ccl_session.session.dask_internals import stream_of
from ccl_session.session.pickled import Unreceived

#: The length of the first frame, and the number of further frames.
_HEADER = struct.Struct("<QQ")
_MOST_BYTES_AT_ONCE = 1 << 26
_DISCARD_BYTES = 1 << 20


class FramePipe:
    """Owns a Dask comm, and is used only on the event loop.

    On TCP and TLS the frames go straight onto the stream, because Dask's framing would double a
    job's latency. Further frames than the first are not copied, so they must not change until they
    have been sent. One that the receiver has no memory for arrives as ``Unreceived``.
    """

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._stream = stream_of(comm)
        self._last_write: asyncio.Future[None] | None = None

    def write(self, first: bytes, further: Sequence[memoryview]) -> None:
        if self._stream is None:
            frames = [first, *map(bytes, further)]
            self._last_write = asyncio.ensure_future(self._write_after(self._last_write, frames))
            return
        lengths = struct.pack(f"<{len(further)}Q", *map(len, further))
        with suppress(OSError):  # The reader finds the connection closed, too.
            self._stream.write(_HEADER.pack(len(first), len(further)) + lengths + first)
            for frame in further:
                for start in range(0, len(frame), _MOST_BYTES_AT_ONCE):
                    self._stream.write(frame[start : start + _MOST_BYTES_AT_ONCE])

    async def read(self) -> tuple[bytes, list[Any]]:
        """Return the first frame of the next message, and the further ones, which are writable."""
        if self._stream is None:
            first, *further = await self._comm.read()
            return first, list(map(bytearray, further))
        length, count = _HEADER.unpack(await self._stream.read_bytes(_HEADER.size))
        head = await self._stream.read_bytes(8 * count + length)
        lengths = struct.unpack_from(f"<{count}Q", head)
        return head[8 * count :], [await self._read_frame(length) for length in lengths]

    def close(self) -> None:
        self._comm.abort()

    async def _read_frame(self, length: int) -> Any:
        try:
            frame = np.empty(length, np.uint8).data
        except MemoryError:
            # The connection serves other jobs and sessions, so it must get past this frame.
            for start in range(0, length, _DISCARD_BYTES):
                await self._stream.read_into(bytearray(min(_DISCARD_BYTES, length - start)))
            missing = Unreceived()
            missing.wanted = length
            return missing
        for start in range(0, length, _MOST_BYTES_AT_ONCE):
            await self._stream.read_into(frame[start : start + _MOST_BYTES_AT_ONCE])
        return frame

    async def _write_after(self, earlier: asyncio.Future[None] | None, frames: list[bytes]) -> None:
        if earlier is not None:
            await earlier
        with suppress(OSError):
            await self._comm.write(list(map(to_serialize, frames)))
