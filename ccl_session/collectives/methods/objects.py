"""The collectives on pickled objects."""

# The dispatcher returns whatever kind of array it is given, which only these signatures can say.
# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Iterable

from ccl_session.collectives import objects
from ccl_session.collectives.methods.base import START, WAIT, MethodsBase, T
from ccl_session.collectives.methods.docstrings import nonblocking_form_of, with_shared_docs
from ccl_session.collectives.requests import Request


class ObjectMethods(MethodsBase):
    @with_shared_docs
    def broadcast_object(self, obj: T | None, root: int = 0) -> T:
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
        return objects.broadcast_object(self._core, WAIT, obj, root)

    @nonblocking_form_of(broadcast_object)
    def ibroadcast_object(self, obj: T | None, root: int = 0) -> Request[T]:
        """Start a non-blocking `broadcast_object`."""
        return objects.broadcast_object(self._core, START, obj, root)

    def allgather_object(self, obj: T) -> list[T]:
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
        return objects.allgather_object(self._core, WAIT, obj)

    @nonblocking_form_of(allgather_object)
    def iallgather_object(self, obj: T) -> Request[list[T]]:
        """Start a non-blocking `allgather_object`."""
        return objects.allgather_object(self._core, START, obj)

    @with_shared_docs
    def gather_object(self, obj: T, root: int = 0) -> list[T] | None:
        """Give the root a Python object from each rank, by pickling them.

        Parameters
        ----------
        obj : object
            Any object that cloudpickle can pickle.
        {root}

        Returns
        -------
        list or None
            At the root, copies of all ranks' objects, in rank order. None on the other ranks.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> comms.run(lambda handle: handle.world.gather_object("x" * handle.rank, root=1))
        [None, ['', 'x', 'xx', 'xxx'], None, None]
        """
        return objects.gather_object(self._core, WAIT, obj, root)

    @nonblocking_form_of(gather_object)
    def igather_object(self, obj: T, root: int = 0) -> Request[list[T] | None]:
        """Start a non-blocking `gather_object`."""
        return objects.gather_object(self._core, START, obj, root)

    @with_shared_docs
    def scatter_object(self, objs: Iterable[T] | None, root: int = 0) -> T:
        """Give each rank one of the root's Python objects, by pickling them.

        Parameters
        ----------
        objs : sequence or None
            At the root, an object for each rank. It is ignored on the other ranks.
        {root}

        Returns
        -------
        object
            A copy of the root's ``objs[rank]``.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     return handle.world.scatter_object([1, "b", None, {}] if handle.rank == 0 else None)
        >>> comms.run(job)
        [1, 'b', None, {}]
        """
        return objects.scatter_object(self._core, WAIT, objs, root)

    @nonblocking_form_of(scatter_object)
    def iscatter_object(self, objs: Iterable[T] | None, root: int = 0) -> Request[T]:
        """Start a non-blocking `scatter_object`."""
        return objects.scatter_object(self._core, START, objs, root)

    @with_shared_docs
    def alltoall_object(self, objs: Iterable[T]) -> list[T]:
        """Send each rank a Python object, and receive one from each, by pickling them.

        Parameters
        ----------
        objs : sequence
            An object for each rank.

        Returns
        -------
        list
            Copies of the objects that were meant for this rank, in the order of their senders.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     notes = [f"{handle.rank} to {peer}" for peer in handle.row.ranks]
        ...     return handle.row.alltoall_object(notes)
        >>> comms.run(job)[3]
        ['2 to 3', '3 to 3']
        """
        return objects.alltoall_object(self._core, WAIT, objs)

    @nonblocking_form_of(alltoall_object)
    def ialltoall_object(self, objs: Iterable[T]) -> Request[list[T]]:
        """Start a non-blocking `alltoall_object`."""
        return objects.alltoall_object(self._core, START, objs)
