"""The CUDA streams on which calls are queued."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


@contextmanager
def using_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Select a stream and its device, without ``torch.cuda.stream``'s slow look for a GPU."""
    with torch.cuda.device(stream.device_index):
        previous = torch.cuda.current_stream(stream.device_index)
        torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(previous)


class Streams:
    """Chooses streams as PyTorch's NCCL group does. ``cupy`` is None on a host backend.

    A blocking call runs on the caller's stream, and any other on one communication stream.
    """

    def __init__(self, cupy: ModuleType | None) -> None:
        self._cupy = cupy
        self._communication: dict[torch.device, torch.cuda.Stream] = {}
        self._in_cupy: dict[int, Any] = {}

    @contextmanager
    def current(self, device: torch.device) -> Iterator[torch.cuda.Stream]:
        stream = torch.cuda.current_stream(device.index)
        with torch.cuda.device(device.index), self._for_cupy(stream):
            yield stream

    @contextmanager
    def communication(
        self, device: torch.device, tensors: Sequence[Tensor]
    ) -> Iterator[torch.cuda.Stream]:
        """Switch to the communication stream, which first waits for the current one."""
        if device not in self._communication:
            self._communication[device] = torch.cuda.Stream(device)
        stream = self._communication[device]
        stream.wait_stream(torch.cuda.current_stream(device.index))
        for tensor in tensors:
            tensor.record_stream(stream)  # The caller may free it before the call has run.
        with using_stream(stream), self._for_cupy(stream):
            yield stream

    def wait_for_communication(self) -> None:
        """Make the current stream wait for all that the communication stream has been given."""
        for device, stream in self._communication.items():
            torch.cuda.current_stream(device).wait_stream(stream)

    def _for_cupy(self, stream: torch.cuda.Stream) -> AbstractContextManager[object]:
        """Make the stream CuPy's current one, which is where a communicator queues its calls.

        Otherwise they would run on the default stream, and hold up the computation there.
        """
        if self._cupy is None:
            return nullcontext()
        pointer, kind = stream.cuda_stream, self._cupy.cuda.Stream
        if pointer not in self._in_cupy:
            self._in_cupy[pointer] = kind.from_external(stream) if pointer else kind.null
        scope: AbstractContextManager[object] = self._in_cupy[pointer]
        return scope
