"""The collectives that reduce."""

# The dispatcher returns whatever kind of array it is given, which only these signatures can say.
# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ccl_session.collectives import reductions
from ccl_session.collectives.methods.base import START, WAIT, MethodsBase, T
from ccl_session.collectives.methods.docstrings import nonblocking_form_of, with_shared_docs
from ccl_session.collectives.ops import OpLike
from ccl_session.collectives.requests import Request


class ReductionMethods(MethodsBase):
    @with_shared_docs
    def allreduce(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> T:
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
        return self._core.call(reductions.plan_allreduce, WAIT, x, out, dtype, op, emulate)

    @nonblocking_form_of(allreduce)
    def iallreduce(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request[T]:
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
        return self._core.call(reductions.plan_allreduce, START, x, out, dtype, op, emulate)

    @with_shared_docs
    def reduce(
        self,
        x: T,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> T | None:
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
        return core.call(reductions.plan_reduce, WAIT, x, out, dtype, op, emulate, root)

    @nonblocking_form_of(reduce)
    def ireduce(
        self,
        x: T,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request[T | None]:
        """Start a non-blocking `reduce`."""
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return core.call(reductions.plan_reduce, START, x, out, dtype, op, emulate, root)

    @with_shared_docs
    def reduce_scatter(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> T:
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
        return self._core.call(reductions.plan_reduce_scatter, WAIT, x, out, dtype, op, emulate)

    @nonblocking_form_of(reduce_scatter)
    def ireduce_scatter(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request[T]:
        """Start a non-blocking `reduce_scatter`."""
        return self._core.call(reductions.plan_reduce_scatter, START, x, out, dtype, op, emulate)

    @with_shared_docs
    def reduce_scatterv(
        self,
        x: T,
        counts: Iterable[int],
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> T:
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
            reductions.plan_reduce_scatter, WAIT, x, out, dtype, op, emulate, rows
        )

    @nonblocking_form_of(reduce_scatterv)
    def ireduce_scatterv(
        self,
        x: T,
        counts: Iterable[int],
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request[T]:
        """Start a non-blocking `reduce_scatterv`."""
        rows = self._core.parse_counts(counts)
        return self._core.call(
            reductions.plan_reduce_scatter, START, x, out, dtype, op, emulate, rows
        )

    @with_shared_docs
    def scan(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> T:
        """Give each rank the reduction of `x` over the ranks up to and including it.

        Parameters
        ----------
        x : array or scalar
            This rank's values, of the same shape and dtype on all ranks.
        {scan_op}
        {out}
        {dtype}
        {scan_emulate}

        Returns
        -------
        array or scalar
            The elementwise reduction over ranks 0 to `rank`, with the shape and dtype of `x`.

        Raises
        ------
        {argument_errors}
        {unsupported_op}

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.scan(handle.rank + 1))
        [1, 3, 6, 10]
        """
        return self._core.call(reductions.plan_scan, WAIT, x, out, dtype, op, False)

    @nonblocking_form_of(scan)
    def iscan(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request[T]:
        """Start a non-blocking `scan`."""
        return self._core.call(reductions.plan_scan, START, x, out, dtype, op, False)

    @with_shared_docs
    def exscan(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> T | None:
        """Give each rank the reduction of `x` over the ranks before it.

        Parameters
        ----------
        x : array or scalar
            This rank's values, of the same shape and dtype on all ranks.
        {scan_op}
        {out}
        {dtype}
        {scan_emulate}

        Returns
        -------
        array, scalar or None
            The elementwise reduction over ranks 0 to ``rank - 1``. Rank 0 gets the operation's
            identity, such as zeros for a sum. "min", "max", "minloc", "maxloc" and custom
            operations have none: rank 0 then gets None, and its `out` is ignored.

        Raises
        ------
        {argument_errors}
        {unsupported_op}

        Examples
        --------
        Each rank finds the offset of its rows in the whole:

        >>> comms.run(lambda handle: handle.world.exscan([5, 3, 4, 2][handle.rank]))
        [0, 5, 8, 12]
        """
        return reductions.exscan(self._core, WAIT, x, op, out, dtype)

    @nonblocking_form_of(exscan)
    def iexscan(
        self,
        x: T,
        op: OpLike = "sum",
        *,
        out: T | None = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request[T | None]:
        """Start a non-blocking `exscan`."""
        return reductions.exscan(self._core, START, x, op, out, dtype)
