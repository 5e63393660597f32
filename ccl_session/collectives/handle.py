"""``Handle``, which a job is given, and ``progress``."""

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
    """Stands in for a CuPy stream on a host backend, where there is nothing to wait for."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Handle:
    """One rank's view of the session, which every job gets as its first argument.

    The session creates it, and gives the same object to each job until `Comms.recover` forms the
    session again. Any of a job's threads may use it. It cannot be pickled.

    Attributes
    ----------
    rank : int
        This rank's number, from 0 to ``size - 1``.
    size : int
        The number of ranks in the session.
    shape : tuple of int
        The shape of the grid of ranks, ``(prows, pcols)``.
    coords : tuple of int
        This rank's ``(row, col)`` in the grid, where ``rank = row * pcols + col``.
    world : Communicator
        The communicator of all ranks.
    row : Communicator
        The communicator of the ``pcols`` ranks in this rank's grid row.
    col : Communicator
        The communicator of the ``prows`` ranks in this rank's grid column.
    backend : str
        The backend's name: "nccl", "rccl", "ucx" or "tcp".
    xp : module
        The backend's array library: CuPy on a GPU backend, and NumPy on a host backend.
    state : dict
        Storage on this rank that is kept from job to job. It starts empty in each generation.
    generation : int
        How many times the session has been formed again, starting from 0.
    rebuilds : int
        How many times the communicators have been rebuilt in this generation. A rebuild keeps
        `state` and the `Communicator` objects, but invalidates all native handles.
    streams : tuple
        The ``streams_per_handle`` CuPy streams to compute on. On a host backend they are objects
        whose ``with`` block and ``synchronize()`` do nothing.

    See Also
    --------
    local_handle : Find the handle from any task on a member.

    Examples
    --------
    >>> comms.run(lambda handle: (handle.coords, handle.row.ranks))
    [((0, 0), [0, 1]), ((0, 1), [0, 1]), ((1, 0), [2, 3]), ((1, 1), [2, 3])]

    What one job stores in ``state`` is there for the next:

    >>> _ = comms.run(lambda handle: handle.state.update(square=handle.rank**2))
    >>> comms.run(lambda handle: handle.state.pop("square"))
    [0, 1, 4, 9]
    """

    world: Communicator
    row: Communicator
    col: Communicator

    def __init__(
        self, context: Context, world: Group, shape: tuple[int, int], generation: int, streams: int
    ) -> None:
        self.rank: int = world.rank
        self.size: int = world.size
        self.shape = shape
        self.coords = divmod(self.rank, shape[1])
        self.generation = generation
        self.rebuilds = 0
        self.backend: str = context.backend
        self.xp: ModuleType = context.fabric.xp
        self.state: dict[Any, Any] = {}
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
        """Return a blocking ``ncclComm_t`` of all ranks, for C++ code that cannot poll.

        RAFT is such code. All ranks must call this method. The first call builds the communicator,
        and so does the first call after a rebuild. Calls made on the communicator have no deadline.

        Returns
        -------
        int
            The ``ncclComm_t``, which is valid until the next rebuild.

        Raises
        ------
        UnsupportedOpError
            On a host backend.
        """
        core = self.world._core
        if core.group.native_handle() is None:
            raise UnsupportedOpError(f"the {self.backend} backend has no native communicators")
        handle: int = core.call_composite(
            core.signature("blocking_twin"), core.group.blocking_native_handle
        )
        return handle

    def native_ucx_handles(self) -> tuple[int, list[int]]:
        """Return a UCXX worker and its endpoints to all ranks, for C++ code such as RAFT.

        All ranks must call this method. The pointers are valid until the next rebuild.

        Returns
        -------
        worker : int
            The ``ucxx::Worker*``.
        endpoints : list of int
            A ``ucxx::Endpoint*`` for each rank, in rank order.

        Raises
        ------
        UnsupportedOpError
            Unless the session has a GPU backend and was created with ``comms_p2p=True``.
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
        # NCCL and UCX connect at first use. Do that now, so that the first job does not pay.
        for communicator in (self.row, self.col):
            if not communicator._core.group.is_connected:
                communicator.barrier()
        self.world.barrier()

    def _rebind(self, world: Group) -> None:
        """Switch every ``Communicator``, which ``state`` may hold, to the rebuilt connections."""
        self.world._rebind(world)
        for communicator, group in zip((self.row, self.col), self._split_grid(), strict=True):
            communicator._rebind(group)
        self._connect()
        self.rebuilds += 1


def progress(handle: Handle, done: float, total: float | None = None) -> None:
    """Report how far a job has come.

    An interactive client draws rank 0's figures as a progress bar; the ``progress`` setting turns
    that on or off. The call does not communicate with other ranks, and is cheap enough for a loop.

    Parameters
    ----------
    handle : Handle
        The job's handle.
    done : float
        The amount of work done so far, in any unit.
    total : float, optional
        The whole amount of work, if it is known.

    Examples
    --------
    >>> from ccl_session import progress
    >>> def job(handle):
    ...     for step in range(3):
    ...         handle.world.barrier()
    ...         progress(handle, step + 1, total=3)
    >>> comms.run(job)
    [None, None, None, None]
    """
    if handle._on_progress is not None:
        handle._on_progress(done, total)
