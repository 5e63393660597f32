"""The collectives of ``async_save``, whose thread runs while the job goes on training.

The ranks cannot agree on an order between that thread's calls and the job's. Object messages have
no place in that order, and stay off the GPU, so these collectives are built from them.
"""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from ccl_session import Communicator, UnsupportedOpError
from ccl_session._tags import CHECKPOINT_TAG


class CheckpointCollectives:
    """The methods of a ``Communicator`` that saving needs, for flat tensors."""

    def __init__(self, communicator: Communicator) -> None:
        self._comm = communicator

    def gather(self, x: Tensor, root: int, out: Tensor | None = None) -> None:
        if out is None:
            self._send(x, root)
        else:
            ranks = range(self._comm.size)
            out.copy_(torch.cat([x if rank == root else self._receive(rank, x) for rank in ranks]))

    def scatter(self, x: Tensor | None, root: int, out: Tensor) -> None:
        parts = None if x is None else list(x.view(self._comm.size, len(out)))
        self._hand_out(parts, root, out)

    def broadcast(self, x: Tensor, root: int, out: Tensor) -> None:
        self._hand_out([x] * self._comm.size if self._comm.rank == root else None, root, out)

    def allgather(self, x: Tensor, out: Tensor) -> None:
        self.gather(x, 0, out if self._comm.rank == 0 else None)
        self.broadcast(out, 0, out)

    def barrier(self) -> None:
        self.allgather(torch.empty(0), torch.empty(0))

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedOpError(f"the thread of async_save cannot call {name}")

    def _hand_out(self, parts: list[Tensor] | None, root: int, out: Tensor) -> None:
        for rank, part in enumerate(parts or ()):
            if rank != root:
                self._send(part, rank)
        out.copy_(parts[root] if parts else self._receive(root, out))

    def _send(self, tensor: Tensor, dest: int) -> None:
        # The pickle of a view would hold all of its base.
        self._comm.send_object(tensor.to("cpu", copy=True), dest, CHECKPOINT_TAG)

    def _receive(self, source: int, like: Tensor) -> Tensor:
        tensor: Tensor = self._comm.recv_object(source, CHECKPOINT_TAG)
        if (tensor.dtype, tensor.shape) != (like.dtype, like.shape):
            raise ValueError(
                f"rank {source} sent {len(tensor)} elements of {tensor.dtype} for a checkpoint, "
                f"and not {len(like)} of {like.dtype}; let each async_save end before the next"
            )
        return tensor.to(like.device)
