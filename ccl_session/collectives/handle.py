"""What a job is given."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn, Self

import numpy as np

from ccl_session.backends.protocol import Group
from ccl_session.collectives.communicator import Communicator
from ccl_session.collectives.context import Context
from ccl_session.errors import UnsupportedOpError


class HostStream:
    """Host work is done when its call returns, so there is nothing to order or wait for."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Handle:
    """One rank's view of the session. The same object is given to every job."""

    #: Every rank.
    world: Communicator
    #: The ``pcols`` ranks of my grid row.
    row: Communicator
    #: The ``prows`` ranks of my grid column.
    col: Communicator

    def __init__(
        self, context: Context, world: Group, shape: tuple[int, int], generation: int, streams: int
    ) -> None:
        self.rank: int = world.rank
        self.size: int = world.size
        #: ``(prows, pcols)``
        self.shape = shape
        #: ``(row, col)``, where ``rank = row * pcols + col``
        self.coords = divmod(self.rank, shape[1])
        self.generation = generation
        #: How often the communicators have been built anew, which ends all native handles.
        self.rebuilds = 0
        self.backend: str = context.backend
        #: NumPy or CuPy
        self.xp: ModuleType = context.fabric.xp
        #: Outlives a job, for libraries' data on this rank.
        self.state: dict[Any, Any] = {}
        #: ``streams_per_handle`` streams to compute on.
        self.streams: tuple[Any, ...] = tuple(
            HostStream() if self.xp is np else self.xp.cuda.Stream(non_blocking=True)
            for _ in range(streams)
        )
        self._context = context
        self._on_progress: Callable[[float, float | None], None] | None = None
        self.world = Communicator(context, "world", "world", world)
        row, col = self._split_grid()
        self.row = Communicator(context, f"row {self.coords[0]}", "row", row)
        self.col = Communicator(context, f"col {self.coords[1]}", "col", col)
        self._connect()

    def __repr__(self) -> str:
        grid = "x".join(map(str, self.shape))
        return f"<Handle: rank {self.rank} at {self.coords} of {grid}, {self.backend}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Handle belongs to its rank, and cannot be pickled")

    def blocking_native_handle(self) -> int:
        """A blocking ``ncclComm_t`` of all ranks, for C++ code that cannot poll, such as RAFT.

        A collective call. The first one builds the communicator, and so does the first after a
        rebuild. Nothing bounds a wait inside it.
        """
        core = self.world._core
        if core.group.native_handle() is None:
            raise UnsupportedOpError(f"the {self.backend} backend has no native communicators")
        handle: int = core.call_composite(
            core.signature("blocking_twin"), core.group.blocking_native_handle
        )
        return handle

    def native_ucx_handles(self) -> tuple[int, list[int]]:
        """A ``ucxx::Worker*``, and a ``ucxx::Endpoint*`` to each rank, for the same C++ code.

        A collective call, whose results last as long as ``blocking_native_handle``'s.
        """
        handles = self._context.fabric.export_ucx(self.world.allgather_object)
        if handles is None:
            raise UnsupportedOpError("native_ucx_handles needs a GPU backend and comms_p2p=True")
        return handles

    def _split_grid(self) -> tuple[Group, Group]:
        grid = np.arange(self.size).reshape(self.shape)
        row, col = (self.world._make_group(parts.tolist()) for parts in (grid, grid.T))
        assert row is not None
        assert col is not None
        return row, col

    def _connect(self) -> None:
        # NCCL and UCX connect at first use, which should not be the first job's surprise.
        for communicator in (self.row, self.col):
            if not communicator._core.group.is_connected:
                communicator.barrier()
        self.world.barrier()

    def _rebind(self, world: Group) -> None:
        """Keeps every ``Communicator`` object that ``state`` may hold, on new connections."""
        self.world._rebind(world)
        for communicator, group in zip((self.row, self.col), self._split_grid(), strict=True):
            communicator._rebind(group)
        self._connect()
        self.rebuilds += 1


def progress(handle: Handle, done: float, total: float | None = None) -> None:
    """Tells how far a job is. An interactive client draws rank 0's figures as a bar."""
    if handle._on_progress is not None:
        handle._on_progress(done, total)
