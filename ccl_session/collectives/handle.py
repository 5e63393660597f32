"""``Handle``, which a job is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, ModuleType
from typing import Any, NoReturn, Self

import numpy as np

from ccl_session.backends.protocol import Group
from ccl_session.collectives.checkpoint import Checkpoint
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
    axes : mapping of str to Communicator
        For each axis of the session's ``mesh``, in its order, the communicator of the ranks that
        differ from this one only along that axis. Without a mesh, the axes are ``"col"`` and
        ``"row"``.
    backend : str
        The backend's name: "nccl", "rccl", "ucx" or "tcp".
    xp : module
        The backend's array library: CuPy on a GPU backend, and NumPy on a host backend.
    state : dict
        Storage on this rank that is kept from job to job. It starts empty in each generation.
        After a retry's recovery, reading a key that was lost raises `CommsError`.
    checkpoint : Checkpoint
        Saves the running job's progress for a retry.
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
    axes: Mapping[str, Communicator]

    def __init__(
        self,
        context: Context,
        world: Group,
        shape: tuple[int, int],
        mesh: Sequence[tuple[str, int]] | None,
        generation: int,
        streams: int,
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
        self._on_progress: Callable[[float, float | None, Mapping[str, object]], None] | None = None
        self.world = Communicator(context, "world", "world", world)
        self.checkpoint = Checkpoint(self.world._core)
        #: The communicators that are built with the world, and the parts of it that each is among.
        self._parts: dict[Communicator, list[list[int]]] = {}
        self.row = self._add_axis("row", shape, 1)
        self.col = self._add_axis("col", shape, 0)
        self.axes = MappingProxyType(
            self._mesh_axes(mesh or (("col", shape[0]), ("row", shape[1])))
        )
        self._connect()

    def __repr__(self) -> str:
        grid = "x".join(map(str, self.shape))
        return f"<Handle: rank {self.rank} at {self.coords} of {grid}, {self.backend}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Handle belongs to its rank, and cannot be pickled")

    def on_abort(self, callback: Callable[[], object]) -> None:
        """Call a function if the running job is aborted.

        A job is aborted when any rank raises or is lost, when a deadline passes, and when it is
        cancelled. That ends the session's own waits, but not a wait inside another library. Give a
        callback that ends such a wait, for example by closing that library's socket.

        The callback runs at most once, in a thread of its own. It is dropped if this rank ends
        the job without an error. The rank takes no further job until a callback that has started
        returns. An exception from it is logged.

        Parameters
        ----------
        callback : callable
            Called without arguments.

        Raises
        ------
        TypeError
            If `callback` is not callable.
        CommsError
            If no job is running.

        Examples
        --------
        >>> import threading
        >>> def job(handle):
        ...     never = threading.Event()  # Stands for another library's wait.
        ...     handle.on_abort(never.set)
        ...     if handle.rank == 0:
        ...         raise KeyError("bad input")
        ...     never.wait()
        >>> try:
        ...     comms.run(job)
        ... except KeyError:
        ...     comms.run(lambda handle: handle.rank)
        [0, 1, 2, 3]
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {callback!r}")
        self._context.abort_callbacks.add(callback)

    def blocking_native_handle(self, library: str | os.PathLike[str] | None = None) -> int:
        """Return a blocking ``ncclComm_t`` of all ranks, for C++ code that cannot poll.

        RAFT is such code. All ranks must call this method. The first call builds the communicator,
        and so does the first call after a rebuild. From then on, every failed job leads to a
        rebuild. Without `library`, calls made on the communicator have no deadline.

        Parameters
        ----------
        library : str or path-like, optional
            The loaded shared library that will make the calls. The session then supervises them:
            each waits for its kernels, and fails with the job or after ``timeout``. Communicators
            that it splits off belong to the session. Only that library can use the result.

        Returns
        -------
        int
            The ``ncclComm_t``, which is valid until the next rebuild. After that, calls by
            `library` return an error.

        Raises
        ------
        UnsupportedOpError
            On a host backend.
        ValueError
            If `library` is not loaded, or does not call the session's copy of NCCL.
        """
        path = None if library is None else os.fspath(library)
        core = self.world._core
        if core.group.native_handle() is None:
            raise UnsupportedOpError(f"the {self.backend} backend has no native communicators")
        handle: int = core.call_composite(
            core.signature("blocking_native_handle"), core.group.blocking_native_handle
        )
        if path is None:
            return handle
        if (proxy := core.group.lend(path)) is None:
            raise ValueError(
                f"library must be loaded, and linked to the session's copy of "
                f"{self.backend.upper()}, but {path!r} is not"
            )
        return proxy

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

    def _mesh_axes(self, mesh: Sequence[tuple[str, int]]) -> dict[str, Communicator]:
        """Name the row and the column, and build the further axes of a mesh of three or more."""
        names, shape = zip(*mesh, strict=True)
        if len(names) <= 2:
            return dict(zip(names, (self.col, self.row)[-len(names) :], strict=True))
        axes = [self._add_axis(f"axis {name}", shape, i) for i, name in enumerate(names[:-1])]
        return dict(zip(names, [*axes, self.row], strict=True))

    def _add_axis(self, label: str, shape: Sequence[int], axis: int) -> Communicator:
        """Build the communicator of the ranks that differ from this one only along an axis."""
        lines = np.moveaxis(np.arange(self.size).reshape(shape), axis, -1).reshape(-1, shape[axis])
        number, parts = np.argwhere(lines == self.rank)[0, 0], lines.tolist()
        communicator = Communicator(self._context, f"{label} {number}", label, self._split(parts))
        self._parts[communicator] = parts
        return communicator

    def _split(self, parts: list[list[int]]) -> Group:
        group = self.world._make_group(parts)
        assert group is not None
        return group

    def _connect(self) -> None:
        # NCCL and UCX connect at first use. Do that now, so that the first job does not pay.
        for communicator in self._parts:
            if not communicator._core.group.is_connected:
                communicator.barrier()
        self.world.barrier()

    def _rebind(self, world: Group) -> None:
        """Switch every ``Communicator``, which ``state`` may hold, to the rebuilt connections."""
        self.world._rebind(world)
        for communicator, parts in self._parts.items():
            communicator._rebind(self._split(parts))
        self._connect()
        self.rebuilds += 1
