"""``Communicator``: the collectives and point-to-point calls as a job makes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, cast, overload

from ccl_session.backends.protocol import Group
from ccl_session.collectives import movement, objects, point_to_point, reductions
from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.collectives.context import Context
from ccl_session.collectives.derived import DerivedCommunicators
from ccl_session.collectives.dispatch import NO_INPUT
from ccl_session.collectives.docstrings import nonblocking_form_of, with_shared_docs
from ccl_session.collectives.ops import OpLike
from ccl_session.collectives.requests import Request

#: The values of the dispatcher's ``blocking`` argument.
_WAIT, _START = True, False


class Communicator:
    """A group of ranks that call collectives together, in the same order.

    A job gets its communicators from its `Handle`, as ``world``, ``row`` and ``col``, or from
    `split`, `dup` and `group`. A communicator belongs to its rank and cannot be pickled. Any of the
    job's threads may use it, but its calls must come in the same order on all of its ranks.

    Roots and peers are ranks of this communicator. Arrays are split and joined along axis 0, and
    counts are numbers of rows. A call returns its result and does not modify ``x``, unless ``x``
    is also passed as ``out``.

    Each collective has a non-blocking form, whose name begins with ``i``. It takes the same
    arguments and returns a `Request`. It takes its place in the order when it is called, and
    matches the blocking form on other ranks.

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

    @with_shared_docs
    def allreduce(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Reduce `x` over all ranks, and give every rank the result.

        Parameters
        ----------
        x : array or scalar
            This rank's values, of the same shape and dtype on all ranks.
        {op}
        {out}
        {dtype}
        {emulate}

        Returns
        -------
        array or scalar
            The elementwise reduction, with the shape and dtype of `x`. All ranks get the same bits.

        Raises
        ------
        {argument_errors}
        {unsupported_op}

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.allreduce(handle.rank))
        [6, 6, 6, 6]

        To reduce in place, pass the input as `out`:

        >>> def job(handle):
        ...     x = handle.xp.array([handle.rank, -handle.rank])
        ...     handle.world.allreduce(x, "max", out=x)
        ...     return x.tolist()
        >>> comms.run(job)[0]
        [3, 0]
        """
        return self._core.call(reductions.plan_allreduce, _WAIT, x, out, dtype, op, emulate)

    @nonblocking_form_of(allreduce)
    def iallreduce(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start a non-blocking `allreduce`.

        Examples
        --------
        >>> def job(handle):
        ...     request = handle.world.iallreduce(handle.rank)
        ...     local = 10 * handle.rank  # Computed while the data moves.
        ...     return local + request.wait()
        >>> comms.run(job)
        [6, 16, 26, 36]
        """
        return cast(
            Request, self._core.call(reductions.plan_allreduce, _START, x, out, dtype, op, emulate)
        )

    @with_shared_docs
    def reduce(
        self,
        x: Any,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Reduce `x` over all ranks, and give the root the result.

        Parameters
        ----------
        x : array or scalar
            This rank's values, of the same shape and dtype on all ranks.
        {op}
        {root}
        {out_at_root}
        {dtype}
        {emulate}

        Returns
        -------
        array, scalar or None
            At the root, the elementwise reduction. None on the other ranks.

        Raises
        ------
        {argument_errors}
        {unsupported_op}

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.reduce(handle.rank, root=1))
        [None, 6, None, None]
        """
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return core.call(reductions.plan_reduce, _WAIT, x, out, dtype, op, emulate, root)

    @nonblocking_form_of(reduce)
    def ireduce(
        self,
        x: Any,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start a non-blocking `reduce`."""
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return cast(
            Request, core.call(reductions.plan_reduce, _START, x, out, dtype, op, emulate, root)
        )

    @with_shared_docs
    def reduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Reduce `x` over all ranks, and give each rank an equal share of the result's rows.

        Parameters
        ----------
        x : array
            This rank's values, of the same shape and dtype on all ranks. The number of rows must be
            a multiple of `size`.
        {op}
        {out}
        {dtype}
        {emulate}

        Returns
        -------
        array
            This rank's ``len(x) // size`` rows of the reduction. Rank 0 gets the first rows.

        Raises
        ------
        {argument_errors}
        {unsupported_op}

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.reduce_scatter(handle.xp.arange(8)).tolist())
        [[0, 4], [8, 12], [16, 20], [24, 28]]
        """
        return self._core.call(reductions.plan_reduce_scatter, _WAIT, x, out, dtype, op, emulate)

    @nonblocking_form_of(reduce_scatter)
    def ireduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start a non-blocking `reduce_scatter`."""
        return cast(
            Request,
            self._core.call(reductions.plan_reduce_scatter, _START, x, out, dtype, op, emulate),
        )

    @with_shared_docs
    def reduce_scatterv(
        self,
        x: Any,
        counts: Iterable[int],
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Reduce `x` over all ranks, and give each rank a given number of the result's rows.

        Parameters
        ----------
        x : array
            This rank's values, of the same shape and dtype on all ranks.
        counts : sequence of int
            The number of rows for each rank. It is the same on all ranks, and sums to ``len(x)``.
        {op}
        {out}
        {dtype}
        {emulate}

        Returns
        -------
        array
            This rank's ``counts[rank]`` rows of the reduction. Rank 0 gets the first rows.

        Raises
        ------
        {argument_errors}
        {unsupported_op}
        """
        rows = self._core.parse_counts(counts)
        return self._core.call(
            reductions.plan_reduce_scatter, _WAIT, x, out, dtype, op, emulate, rows
        )

    @nonblocking_form_of(reduce_scatterv)
    def ireduce_scatterv(
        self,
        x: Any,
        counts: Iterable[int],
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start a non-blocking `reduce_scatterv`."""
        rows = self._core.parse_counts(counts)
        return cast(
            Request,
            self._core.call(
                reductions.plan_reduce_scatter, _START, x, out, dtype, op, emulate, rows
            ),
        )

    @with_shared_docs
    def broadcast(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """Copy the root's `x` to every rank.

        Parameters
        ----------
        x : array, scalar or None
            The data, at the root. Other ranks' `x` is ignored, and may be None. If the root passes
            None, its `out` is sent.
        {root}
        {out_on_all}
        {dtype}

        Returns
        -------
        array or scalar
            The root's data.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     x = handle.xp.arange(3) if handle.rank == 0 else None
        ...     return handle.world.broadcast(x).tolist()
        >>> comms.run(job)
        [[0, 1, 2], [0, 1, 2], [0, 1, 2], [0, 1, 2]]
        """
        return movement.broadcast(self._core, _WAIT, x, root, out, dtype)

    @nonblocking_form_of(broadcast)
    def ibroadcast(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Request:
        """Start a non-blocking `broadcast`."""
        return cast(Request, movement.broadcast(self._core, _START, x, root, out, dtype))

    @with_shared_docs
    def scatter(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """Give each rank an equal share of the rows of the root's `x`.

        Parameters
        ----------
        x : array or None
            The data, at the root. The number of rows must be a multiple of `size`. Other ranks' `x`
            is ignored, and may be None.
        {root}
        {out_on_all}
        {dtype}

        Returns
        -------
        array
            This rank's rows. Rank 0 gets the first rows.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     x = handle.xp.arange(8) if handle.rank == 0 else None
        ...     return handle.world.scatter(x).tolist()
        >>> comms.run(job)
        [[0, 1], [2, 3], [4, 5], [6, 7]]
        """
        return movement.scatter(self._core, _WAIT, "scatter", x, None, root, out, dtype)

    @nonblocking_form_of(scatter)
    def iscatter(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Request:
        """Start a non-blocking `scatter`."""
        return cast(
            Request, movement.scatter(self._core, _START, "scatter", x, None, root, out, dtype)
        )

    @with_shared_docs
    def scatterv(
        self,
        x: Any,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Any:
        """Give each rank a given number of the rows of the root's `x`.

        Parameters
        ----------
        x : array or None
            The data, at the root. Other ranks' `x` is ignored, and may be None.
        counts : sequence of int or None
            The number of rows for each rank, which must sum to ``len(x)``. Ranks other than the
            root pass the same counts, or may pass None if they pass no `out`.
        {root}
        {out_on_all}
        {dtype}

        Returns
        -------
        array
            This rank's ``counts[rank]`` rows. Rank 0 gets the first rows.

        Raises
        ------
        {argument_errors}
        """
        return movement.scatter(self._core, _WAIT, "scatterv", x, counts, root, out, dtype)

    @nonblocking_form_of(scatterv)
    def iscatterv(
        self,
        x: Any,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Request:
        """Start a non-blocking `scatterv`."""
        return cast(
            Request, movement.scatter(self._core, _START, "scatterv", x, counts, root, out, dtype)
        )

    @with_shared_docs
    def allgather(self, x: Any, *, out: Any = None, dtype: Any = None) -> Any:
        """Concatenate all ranks' `x`, and give every rank the result.

        Parameters
        ----------
        x : array or scalar
            This rank's rows, of the same shape and dtype on all ranks. A scalar counts as one row.
        {out}
        {dtype}

        Returns
        -------
        array
            The rows of all ranks, in rank order.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> comms.run(lambda handle: handle.row.allgather(handle.rank).tolist())
        [[0, 1], [0, 1], [2, 3], [2, 3]]
        """
        return self._core.call(movement.plan_gather, _WAIT, x, out, dtype)

    @nonblocking_form_of(allgather)
    def iallgather(self, x: Any, *, out: Any = None, dtype: Any = None) -> Request:
        """Start a non-blocking `allgather`."""
        return cast(Request, self._core.call(movement.plan_gather, _START, x, out, dtype))

    @with_shared_docs
    def allgatherv(
        self, x: Any, counts: Iterable[int] | None = None, *, out: Any = None, dtype: Any = None
    ) -> Any:
        """Concatenate any number of rows from each rank, and give every rank the result.

        Parameters
        ----------
        x : array or scalar
            This rank's rows. Only their number may differ between ranks. A scalar is one row.
        counts : sequence of int, optional
            Each rank's number of rows. Either all ranks pass it or none does. It saves the round in
            which the ranks exchange these numbers.
        {out}
        {dtype}

        Returns
        -------
        array
            The rows of all ranks, in rank order.

        Raises
        ------
        {late_argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     return handle.world.allgatherv(handle.xp.full(handle.rank, handle.rank)).tolist()
        >>> comms.run(job)[0]
        [1, 2, 2, 3, 3, 3]
        """
        return movement.gatherv(self._core, _WAIT, x, counts, None, out, dtype)

    @nonblocking_form_of(allgatherv)
    def iallgatherv(
        self, x: Any, counts: Iterable[int] | None = None, *, out: Any = None, dtype: Any = None
    ) -> Request:
        """Start a non-blocking `allgatherv`."""
        return cast(Request, movement.gatherv(self._core, _START, x, counts, None, out, dtype))

    @with_shared_docs
    def gather(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """Concatenate all ranks' `x`, and give the root the result.

        Parameters
        ----------
        x : array or scalar
            This rank's rows, of the same shape and dtype on all ranks. A scalar counts as one row.
        {root}
        {out_at_root}
        {dtype}

        Returns
        -------
        array or None
            At the root, the rows of all ranks, in rank order. None on the other ranks.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.gather(10 * handle.rank))
        [array([ 0, 10, 20, 30]), None, None, None]
        """
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return core.call(movement.plan_gather, _WAIT, x, out, dtype, root)

    @nonblocking_form_of(gather)
    def igather(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Request:
        """Start a non-blocking `gather`."""
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return cast(Request, core.call(movement.plan_gather, _START, x, out, dtype, root))

    @with_shared_docs
    def gatherv(
        self,
        x: Any,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Any:
        """Concatenate any number of rows from each rank, and give the root the result.

        Parameters
        ----------
        x : array or scalar
            This rank's rows. Only their number may differ between ranks. A scalar is one row.
        counts : sequence of int, optional
            Each rank's number of rows. Either all ranks pass it or none does. It saves the round in
            which the ranks exchange these numbers.
        {root}
        {out_at_root}
        {dtype}

        Returns
        -------
        array or None
            At the root, the rows of all ranks, in rank order. None on the other ranks.

        Raises
        ------
        {late_argument_errors}
        """
        root = self._core.parse_rank("root", root)
        return movement.gatherv(self._core, _WAIT, x, counts, root, out, dtype)

    @nonblocking_form_of(gatherv)
    def igatherv(
        self,
        x: Any,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Request:
        """Start a non-blocking `gatherv`."""
        root = self._core.parse_rank("root", root)
        return cast(Request, movement.gatherv(self._core, _START, x, counts, root, out, dtype))

    @with_shared_docs
    def alltoall(self, x: Any, *, out: Any = None, dtype: Any = None) -> Any:
        """Send each rank an equal share of the rows of `x`, and receive a share from each.

        Parameters
        ----------
        x : array
            The rows to send, those for rank 0 first. It has the same shape and dtype on all ranks,
            and the number of rows must be a multiple of `size`.
        {out}
        {dtype}

        Returns
        -------
        array
            The rows received, in the order of their senders. It has the shape of `x`.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     return handle.world.alltoall(10 * handle.rank + handle.xp.arange(4)).tolist()
        >>> comms.run(job)[1]
        [1, 11, 21, 31]
        """
        return self._core.call(movement.plan_alltoall, _WAIT, x, out, dtype)

    @nonblocking_form_of(alltoall)
    def ialltoall(self, x: Any, *, out: Any = None, dtype: Any = None) -> Request:
        """Start a non-blocking `alltoall`."""
        return cast(Request, self._core.call(movement.plan_alltoall, _START, x, out, dtype))

    @with_shared_docs
    def alltoallv(
        self, x: Any, counts: Iterable[int], *, out: Any = None, dtype: Any = None
    ) -> tuple[Any, list[int]]:
        """Send each rank a given number of the rows of `x`, and receive any number from each.

        Parameters
        ----------
        x : array
            The rows to send, those for rank 0 first. Only their number may differ between ranks.
        counts : sequence of int
            The number of rows that this rank sends to each rank. It must sum to ``len(x)``.
        {out}
        {dtype}

        Returns
        -------
        received : array
            The rows received, in the order of their senders.
        received_counts : list of int
            The number of rows received from each rank.

        Raises
        ------
        {late_argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     x = handle.xp.full(handle.rank, handle.rank)
        ...     received, counts = handle.world.alltoallv(x, [len(x), 0, 0, 0])
        ...     return received.tolist(), counts
        >>> comms.run(job)[0]
        ([1, 2, 2, 3, 3, 3], [0, 1, 2, 3])
        """
        return cast(
            "tuple[Any, list[int]]", movement.alltoallv(self._core, _WAIT, x, counts, out, dtype)
        )

    @nonblocking_form_of(alltoallv)
    def ialltoallv(
        self, x: Any, counts: Iterable[int], *, out: Any = None, dtype: Any = None
    ) -> Request:
        """Start a non-blocking `alltoallv`."""
        return cast(Request, movement.alltoallv(self._core, _START, x, counts, out, dtype))

    @with_shared_docs
    def send(self, x: Any, dest: int, *, dtype: Any = None) -> None:
        """Send `x` to a rank, which receives it with `recv` or `sendrecv`.

        Messages to one rank arrive in order. The call may wait for the matching receive, so ranks
        that all send before they receive, as in a ring, must use `sendrecv`.

        Parameters
        ----------
        x : array or scalar
            The data to send.
        dest : int
            The receiver's rank in this communicator. It must be another rank than this one.
        {dtype}

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     if handle.rank == 0:
        ...         handle.world.send(handle.xp.arange(3), dest=1)
        ...     elif handle.rank == 1:
        ...         return handle.world.recv(handle.xp.empty(3, int), source=0).tolist()
        >>> comms.run(job)
        [None, [0, 1, 2], None, None]
        """
        dest = self._core.parse_rank("dest", dest)
        self._core.call(point_to_point.plan_sendrecv, _WAIT, x, None, dtype, dest)

    @with_shared_docs
    def recv(self, out: Any, source: int, *, dtype: Any = None) -> Any:
        """Receive the next message that a rank sends with `send` or `sendrecv`.

        Parameters
        ----------
        out : array
            The array to fill. It must have the message's dtype and number of elements.
        source : int
            The sender's rank in this communicator. It must be another rank than this one.
        {dtype}

        Returns
        -------
        array
            The array `out`.

        Raises
        ------
        {argument_errors}

        See Also
        --------
        send : The matching call, with an example.
        """
        source = self._core.parse_rank("source", source)
        return self._core.call(
            point_to_point.plan_sendrecv, _WAIT, NO_INPUT, out, dtype, None, source
        )

    @with_shared_docs
    def sendrecv(self, x: Any, dest: int, out: Any, source: int, *, dtype: Any = None) -> Any:
        """Send and receive at the same time, so that ranks in a ring do not deadlock.

        Parameters
        ----------
        x : array or scalar
            The data to send.
        dest : int
            The receiver's rank in this communicator.
        out : array
            The array to fill. It must have the incoming message's dtype and number of elements.
        source : int
            The sender's rank in this communicator. It may be this rank only if `dest` is too.
        {dtype}

        Returns
        -------
        array
            The array `out`.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     right, left = (handle.rank + 1) % 4, (handle.rank - 1) % 4
        ...     out = handle.xp.empty(1, int)
        ...     return handle.world.sendrecv(handle.rank, right, out, left).item()
        >>> comms.run(job)
        [3, 0, 1, 2]
        """
        dest, source = self._core.parse_rank("dest", dest), self._core.parse_rank("source", source)
        return self._core.call(point_to_point.plan_sendrecv, _WAIT, x, out, dtype, dest, source)

    @with_shared_docs
    def isend(self, x: Any, dest: int, tag: int = 0, *, dtype: Any = None) -> Request:
        """Start sending `x` to a rank, which receives it with `irecv` and the same tag.

        It does not match `recv` or `sendrecv`. Messages to one rank with one tag arrive in order.

        Parameters
        ----------
        x : array or scalar
            The data to send. Do not modify it until the request is complete.
        dest : int
            The receiver's rank in this communicator, which may be this rank.
        tag : int, default 0
            A non-negative number that the receive must also give.
        {dtype}

        Returns
        -------
        Request
            The started call. Its ``wait`` returns None.

        Raises
        ------
        {argument_errors}
        {no_tagged_messages}

        Examples
        --------
        >>> def job(handle):
        ...     partner = handle.rank ^ 1
        ...     sending = handle.world.isend(handle.rank, partner, tag=7)
        ...     receiving = handle.world.irecv(handle.xp.empty(1, int), partner, tag=7)
        ...     sending.wait()
        ...     return receiving.wait().item()
        >>> comms.run(job)
        [1, 0, 3, 2]
        """
        return cast(Request, point_to_point.isend(self._core, x, dest, tag, dtype))

    @with_shared_docs
    def irecv(self, out: Any, source: int, tag: int = 0, *, dtype: Any = None) -> Request:
        """Start receiving the next message that a rank sends with `isend` and the same tag.

        It does not match `send` or `sendrecv`.

        Parameters
        ----------
        out : array
            The array to fill. It must have the message's dtype and number of elements. Do not use
            it until the request is complete.
        source : int
            The sender's rank in this communicator, which may be this rank.
        tag : int, default 0
            The non-negative number that the send gave.
        {dtype}

        Returns
        -------
        Request
            The started call. Its ``wait`` returns `out`.

        Raises
        ------
        {argument_errors}
        {no_tagged_messages}

        See Also
        --------
        isend : The matching call, with an example.
        """
        return cast(Request, point_to_point.irecv(self._core, out, source, tag, dtype))

    def barrier(self) -> None:
        """Wait until every rank has called it. This blocks the calling thread, on a GPU too."""
        self._core.call(movement.plan_barrier, _WAIT, NO_INPUT, None, None)

    @nonblocking_form_of(barrier)
    def ibarrier(self) -> Request:
        """Start a non-blocking `barrier`."""
        return cast(Request, self._core.call(movement.plan_barrier, _START, NO_INPUT, None, None))

    @with_shared_docs
    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """Copy a Python object from the root to every rank, by pickling it.

        Parameters
        ----------
        obj : object
            At the root, any object that cloudpickle can pickle. It is ignored on the other ranks.
        {root}

        Returns
        -------
        object
            At the root `obj` itself, and on the other ranks a copy of it.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.broadcast_object({"from": handle.rank}, 2))[0]
        {'from': 2}
        """
        return objects.broadcast_object(self._core, _WAIT, obj, root)

    @nonblocking_form_of(broadcast_object)
    def ibroadcast_object(self, obj: Any, root: int = 0) -> Request:
        """Start a non-blocking `broadcast_object`."""
        return cast(Request, objects.broadcast_object(self._core, _START, obj, root))

    def allgather_object(self, obj: Any) -> list[Any]:
        """Give every rank a Python object from each rank, by pickling them.

        Parameters
        ----------
        obj : object
            Any object that cloudpickle can pickle.

        Returns
        -------
        list
            Copies of all ranks' objects, in rank order.

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.allgather_object("x" * handle.rank))[0]
        ['', 'x', 'xx', 'xxx']
        """
        return cast("list[Any]", objects.allgather_object(self._core, _WAIT, obj))

    @nonblocking_form_of(allgather_object)
    def iallgather_object(self, obj: Any) -> Request:
        """Start a non-blocking `allgather_object`."""
        return cast(Request, objects.allgather_object(self._core, _START, obj))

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
        derived._core, derived._derived = core, self._derived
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
