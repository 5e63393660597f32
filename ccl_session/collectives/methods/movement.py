"""The collectives that move arrays without reducing them, and the barrier."""

# The dispatcher returns whatever kind of array it is given, which only these signatures can say.
# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, overload

from numpy.typing import NDArray

from ccl_session.collectives import movement
from ccl_session.collectives.dispatch import NO_INPUT
from ccl_session.collectives.methods.base import START, WAIT, A, MethodsBase, Scalar, T
from ccl_session.collectives.methods.docstrings import nonblocking_form_of, with_shared_docs
from ccl_session.collectives.requests import Request


class MovementMethods(MethodsBase):
    @with_shared_docs
    def broadcast(
        self, x: T | None, root: int = 0, *, out: T | None = None, dtype: Any = None
    ) -> T:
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
        return movement.broadcast(self._core, WAIT, x, root, out, dtype)

    @nonblocking_form_of(broadcast)
    def ibroadcast(
        self, x: T | None, root: int = 0, *, out: T | None = None, dtype: Any = None
    ) -> Request[T]:
        """Start a non-blocking `broadcast`."""
        return movement.broadcast(self._core, START, x, root, out, dtype)

    @with_shared_docs
    def scatter(self, x: T | None, root: int = 0, *, out: T | None = None, dtype: Any = None) -> T:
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
        return movement.scatter(self._core, WAIT, "scatter", x, None, root, out, dtype)

    @nonblocking_form_of(scatter)
    def iscatter(
        self, x: T | None, root: int = 0, *, out: T | None = None, dtype: Any = None
    ) -> Request[T]:
        """Start a non-blocking `scatter`."""
        return movement.scatter(self._core, START, "scatter", x, None, root, out, dtype)

    @with_shared_docs
    def scatterv(
        self,
        x: T | None,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: T | None = None,
        dtype: Any = None,
    ) -> T:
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
        return movement.scatter(self._core, WAIT, "scatterv", x, counts, root, out, dtype)

    @nonblocking_form_of(scatterv)
    def iscatterv(
        self,
        x: T | None,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: T | None = None,
        dtype: Any = None,
    ) -> Request[T]:
        """Start a non-blocking `scatterv`."""
        return movement.scatter(self._core, START, "scatterv", x, counts, root, out, dtype)

    @overload
    def allgather(
        self, x: Scalar, *, out: NDArray[Any] | None = None, dtype: Any = None
    ) -> NDArray[Any]: ...

    @overload
    def allgather(self, x: A, *, out: A | None = None, dtype: Any = None) -> A: ...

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
        return self._core.call(movement.plan_gather, WAIT, x, out, dtype)

    @overload
    def iallgather(
        self, x: Scalar, *, out: NDArray[Any] | None = None, dtype: Any = None
    ) -> Request[NDArray[Any]]: ...

    @overload
    def iallgather(self, x: A, *, out: A | None = None, dtype: Any = None) -> Request[A]: ...

    @nonblocking_form_of(allgather)
    def iallgather(self, x: Any, *, out: Any = None, dtype: Any = None) -> Request:
        """Start a non-blocking `allgather`."""
        return self._core.call(movement.plan_gather, START, x, out, dtype)

    @overload
    def allgatherv(
        self,
        x: Scalar,
        counts: Iterable[int] | None = None,
        *,
        out: NDArray[Any] | None = None,
        dtype: Any = None,
    ) -> NDArray[Any]: ...

    @overload
    def allgatherv(
        self, x: A, counts: Iterable[int] | None = None, *, out: A | None = None, dtype: Any = None
    ) -> A: ...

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
        return movement.gatherv(self._core, WAIT, x, counts, None, out, dtype)

    @overload
    def iallgatherv(
        self,
        x: Scalar,
        counts: Iterable[int] | None = None,
        *,
        out: NDArray[Any] | None = None,
        dtype: Any = None,
    ) -> Request[NDArray[Any]]: ...

    @overload
    def iallgatherv(
        self, x: A, counts: Iterable[int] | None = None, *, out: A | None = None, dtype: Any = None
    ) -> Request[A]: ...

    @nonblocking_form_of(allgatherv)
    def iallgatherv(
        self, x: Any, counts: Iterable[int] | None = None, *, out: Any = None, dtype: Any = None
    ) -> Request:
        """Start a non-blocking `allgatherv`."""
        return movement.gatherv(self._core, START, x, counts, None, out, dtype)

    @overload
    def gather(
        self, x: Scalar, root: int = 0, *, out: NDArray[Any] | None = None, dtype: Any = None
    ) -> NDArray[Any] | None: ...

    @overload
    def gather(
        self, x: A, root: int = 0, *, out: A | None = None, dtype: Any = None
    ) -> A | None: ...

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
        return core.call(movement.plan_gather, WAIT, x, out, dtype, root)

    @overload
    def igather(
        self, x: Scalar, root: int = 0, *, out: NDArray[Any] | None = None, dtype: Any = None
    ) -> Request[NDArray[Any] | None]: ...

    @overload
    def igather(
        self, x: A, root: int = 0, *, out: A | None = None, dtype: Any = None
    ) -> Request[A | None]: ...

    @nonblocking_form_of(gather)
    def igather(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Request:
        """Start a non-blocking `gather`."""
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return core.call(movement.plan_gather, START, x, out, dtype, root)

    @overload
    def gatherv(
        self,
        x: Scalar,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: NDArray[Any] | None = None,
        dtype: Any = None,
    ) -> NDArray[Any] | None: ...

    @overload
    def gatherv(
        self,
        x: A,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: A | None = None,
        dtype: Any = None,
    ) -> A | None: ...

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
            Each rank's number of rows. Any rank may pass it or leave it out. At the root it lets
            `out` be checked before anything is sent, and the job fails if a rank has another
            number of rows.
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
        return movement.gatherv(self._core, WAIT, x, counts, root, out, dtype)

    @overload
    def igatherv(
        self,
        x: Scalar,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: NDArray[Any] | None = None,
        dtype: Any = None,
    ) -> Request[NDArray[Any] | None]: ...

    @overload
    def igatherv(
        self,
        x: A,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: A | None = None,
        dtype: Any = None,
    ) -> Request[A | None]: ...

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
        return movement.gatherv(self._core, START, x, counts, root, out, dtype)

    @with_shared_docs
    def alltoall(self, x: T, *, out: T | None = None, dtype: Any = None) -> T:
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
        return self._core.call(movement.plan_alltoall, WAIT, x, out, dtype)

    @nonblocking_form_of(alltoall)
    def ialltoall(self, x: T, *, out: T | None = None, dtype: Any = None) -> Request[T]:
        """Start a non-blocking `alltoall`."""
        return self._core.call(movement.plan_alltoall, START, x, out, dtype)

    @with_shared_docs
    def alltoallv(
        self, x: T, counts: Iterable[int], *, out: T | None = None, dtype: Any = None
    ) -> tuple[T, list[int]]:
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
        return movement.alltoallv(self._core, WAIT, x, counts, out, dtype)

    @nonblocking_form_of(alltoallv)
    def ialltoallv(
        self, x: T, counts: Iterable[int], *, out: T | None = None, dtype: Any = None
    ) -> Request[tuple[T, list[int]]]:
        """Start a non-blocking `alltoallv`."""
        return movement.alltoallv(self._core, START, x, counts, out, dtype)

    def barrier(self) -> None:
        """Wait until every rank has called it. This blocks the calling thread, on a GPU too."""
        self._core.call(movement.plan_barrier, WAIT, NO_INPUT, None, None)

    @nonblocking_form_of(barrier)
    def ibarrier(self) -> Request[None]:
        """Start a non-blocking `barrier`."""
        return self._core.call(movement.plan_barrier, START, NO_INPUT, None, None)
