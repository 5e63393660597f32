"""Memory that is allocated on the communication stream and then used on another.

CuPy's pool gives a freed block to the next allocation on the stream that it came from, without
waiting for other streams. So the result of a non-blocking call could be overwritten by a later
call while the job's kernels still read it. This does what ``Tensor.record_stream`` does in PyTorch.
"""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

#: CuPy's pointer to a block, and the streams that may still be using it.
_Freed: TypeAlias = deque[tuple[Any, list[Any]]]


class _Owner:
    """Keeps a block alive. When it is freed, the block is queued for ``reclaim``."""

    def __init__(self, block: Any, consumers: list[Any], freed: _Freed) -> None:
        self._block = block
        # Not __del__: in a reference cycle, the collector would destroy the streams along with it.
        weakref.finalize(self, _free, block, consumers, freed)


def _free(block: Any, consumers: list[Any], freed: _Freed) -> None:
    if consumers:
        freed.append((block, consumers))


class CrossStreamAllocator:
    """Keeps freed blocks from CuPy's pool until the streams that used them have been waited for."""

    def __init__(self, cupy: Any) -> None:
        self._cuda = cupy.cuda
        self._freed: _Freed = deque()

    def for_consumers(self, consumers: list[Any]) -> AbstractContextManager[None]:
        """Track this thread's allocations, whose users the caller later adds to ``consumers``."""
        cuda, allocate = self._cuda, self._cuda.get_allocator()

        def allocator(nbytes: int) -> Any:
            block = allocate(nbytes)
            owner = _Owner(block, consumers, self._freed)
            memory = cuda.UnownedMemory(block.ptr, nbytes, owner, block.device_id)
            return cuda.MemoryPointer(memory, 0)

        scope: AbstractContextManager[None] = cuda.using_allocator(allocator)
        return scope

    def reclaim(self) -> tuple[list[Any], list[Any]]:
        """Return the freed blocks, and the streams to wait for before they are dropped."""
        blocks: list[Any] = []
        streams: list[Any] = []
        while True:
            try:
                block, consumers = self._freed.popleft()
            except IndexError:
                return blocks, streams
            blocks.append(block)
            streams += consumers
