"""``Communicator``, and the calls that make and free one. The others are in ``methods``."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn, overload

from ccl_session.backends.protocol import Group
from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.collectives.context import Context
from ccl_session.collectives.derived import DerivedCommunicators
from ccl_session.collectives.mailbox import Mailbox
from ccl_session.collectives.methods.movement import MovementMethods
from ccl_session.collectives.methods.objects import ObjectMethods
from ccl_session.collectives.methods.point_to_point import PointToPointMethods
from ccl_session.collectives.methods.reductions import ReductionMethods


class Communicator(ReductionMethods, MovementMethods, ObjectMethods, PointToPointMethods):
    """A group of ranks that call collectives together, in the same order.

    A job gets its communicators from its `Handle`, as ``world``, ``row`` and ``col``, or from
    `split`, `dup` and `group`. A communicator belongs to its rank and cannot be pickled. Any of the
    job's threads may use it, but its calls must come in the same order on all of its ranks.

    Roots and peers are ranks of this communicator. Arrays are split and joined along axis 0, and
    counts are numbers of rows. A call returns its result and does not modify ``x``, unless ``x``
    is also passed as ``out``.

    Each collective has a non-blocking form, whose name begins with ``i``. It takes the same
    arguments and returns a `Request`. It takes its place in the order when it is called, and
    matches the blocking form on other ranks. `isend` and `irecv` are different: they match only
    each other, by their tags, and on a GPU they need ``comms_p2p=True``.

    Notes
    -----
    An *array* here is a NumPy or CuPy array of any strides, a PyTorch tensor, or another object
    that supports DLPack, the CUDA array interface or the buffer protocol. An input may also be a
    Python or NumPy scalar. The result is of the input's kind, except that other objects give a
    NumPy or CuPy array.

    On a GPU, a call is queued on CuPy's current stream and may return before it completes. It
    raises `UnsupportedOpError` while that stream is being captured in a CUDA graph.

    If ranks disagree on a call, a deadline passes or another rank fails, the job is stopped: its
    calls raise `CommsError`, and the client gets one exception that names the cause.

    Examples
    --------
    >>> def job(handle):
    ...     return handle.row.allreduce(handle.rank), handle.col.allreduce(handle.rank)
    >>> comms.run(job)
    [(1, 2), (1, 4), (5, 2), (5, 4)]
    """

    def __init__(self, context: Context, name: str, label: str, group: Group) -> None:
        self._core = CommunicatorCore(context, name, label, group)
        self._mailbox = Mailbox(self._core)
        self._derived = DerivedCommunicators(self._core, self._adopt)

    @property
    def rank(self) -> int:
        """This rank's number in the communicator, from 0 to ``size - 1``."""
        return self._core.rank

    @property
    def size(self) -> int:
        """The number of ranks in the communicator."""
        return self._core.size

    @property
    def ranks(self) -> list[int]:
        """The members' world ranks, in the order of their ranks in this communicator."""
        return list(self._core.ranks)

    @property
    def native_handle(self) -> int | None:
        """The non-blocking ``ncclComm_t`` as an integer, or None on a host backend.

        It is valid until the end of the current job. Calls that other code makes on it are not
        recorded and have no deadline.
        """
        self._core.raise_if_aborted()
        return self._core.group.native_handle()

    def __repr__(self) -> str:
        return f"<Communicator {self._core.name}: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator belongs to its rank, and cannot be pickled")

    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...

    @overload
    def split(self, color: int | None, key: int = 0) -> Communicator | None: ...

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Split the communicator into one new communicator for each color.

        All ranks must call it. The result is cached: a split into the same colors and orders, in
        this job or a later one, returns the same object and builds nothing. So two libraries
        that split alike share the result, unless each splits its own `dup`.

        Parameters
        ----------
        color : int or None
            Ranks that pass the same color share a communicator. A rank that passes None joins none.
        key : int, default 0
            Orders the ranks of the new communicator. Ties keep their order in this one.

        Returns
        -------
        Communicator or None
            The communicator of this rank's color, or None if `color` is None.

        Raises
        ------
        TypeError
            If `color` or `key` is not an integer.

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.split(handle.rank % 2, key=-handle.rank).ranks)
        [[2, 0], [3, 1], [2, 0], [3, 1]]
        """
        return self._derived.split(self._core, color, key)

    def dup(self, name: str) -> Communicator:
        """Return a private communicator of the same ranks, such as a library needs.

        No call or message on it can match one on any other communicator. All ranks must call it
        the first time. After that the same name returns the same object, in this job or a later
        one, without communicating.

        Parameters
        ----------
        name : str
            The name under which it is cached, such as that of your library.

        Returns
        -------
        Communicator
            A communicator with the same `rank`, `size` and `ranks`.

        Raises
        ------
        TypeError
            If `name` is not a string.

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.dup("my library").allreduce(1))
        [4, 4, 4, 4]
        """
        return self._derived.dup(self._core, name)

    def group(self, ranks: Iterable[int]) -> Communicator:
        """Return a communicator of some of the ranks. Only those ranks call it.

        They must all call it the first time. After that the same list returns the same object, in
        this job or a later one, without communicating.

        Parameters
        ----------
        ranks : sequence of int
            The members, as ranks of this communicator, in the order of their new ranks. It must be
            the same on all of them.

        Returns
        -------
        Communicator
            The communicator of `ranks`.

        Raises
        ------
        TypeError, ValueError
            If `ranks` holds anything but distinct ranks, or does not hold this rank.

        Examples
        --------
        >>> def job(handle):
        ...     if handle.rank in (3, 1):
        ...         return handle.world.group([3, 1]).allgather(handle.rank).tolist()
        >>> comms.run(job)
        [None, [3, 1], None, [3, 1]]
        """
        return self._derived.group(self._core, ranks)

    def free(self) -> None:
        """Release a communicator that `split`, `dup` or `group` returned, and uncache it.

        All of its ranks must call it, and it waits for them. Calls that have been started still
        complete, and communicators that were made from this one remain usable. Later calls raise
        `StaleCommunicatorError`, except that freeing it again does nothing. The end of the session
        frees all communicators.

        Raises
        ------
        ValueError
            If this is one of the handle's own communicators.
        CollectiveMismatchError
            If a send on it has no receive, or a receive no send. It is then not freed.

        Examples
        --------
        >>> def job(handle):
        ...     half = handle.world.split(handle.rank // 2)
        ...     total = half.allreduce(handle.rank)
        ...     half.free()
        ...     return total
        >>> comms.run(job)
        [1, 1, 5, 5]
        """
        self._derived.free(self._core)

    def _adopt(self, core: CommunicatorCore) -> Communicator:
        """Return the public object of a communicator that was derived from this one."""
        derived = object.__new__(Communicator)
        derived._core, derived._mailbox, derived._derived = core, Mailbox(core), self._derived
        return derived

    def _make_group(self, parts: Sequence[Sequence[int]]) -> Group | None:
        """Split the backend's group, for one of the handle's communicators."""
        core = self._core
        group: Group | None = core.call_composite(
            core.signature("split"), lambda call: core.group.split(call, parts)
        )
        return group

    def _rebind(self, group: Group) -> None:
        """Switch one of the handle's communicators to a rebuilt group, with all made from it."""
        self._core.bind(group)
        self._derived.rebuild()
