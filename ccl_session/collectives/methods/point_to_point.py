"""The messages between two ranks, of arrays and of objects."""

# The dispatcher returns whatever kind of array it is given, which only these signatures can say.
# mypy: no-warn-return-any

from __future__ import annotations

from typing import Any, overload

from ccl_session.collectives import point_to_point
from ccl_session.collectives.channels import ANY_SOURCE, ANY_TAG, Wildcard
from ccl_session.collectives.dispatch import NO_INPUT
from ccl_session.collectives.mailbox import Status
from ccl_session.collectives.methods.base import WAIT, MethodsBase, T
from ccl_session.collectives.methods.docstrings import with_shared_docs
from ccl_session.collectives.requests import Request


class PointToPointMethods(MethodsBase):
    @with_shared_docs
    def send(self, x: Any, dest: int | None, *, dtype: Any = None) -> None:
        """Send `x` to a rank, which receives it with `recv` or `sendrecv`.

        Messages to one rank arrive in order. The call may wait for the matching receive, so ranks
        that all send before they receive, as in a ring, must use `sendrecv`.

        Parameters
        ----------
        x : array or scalar
            The data to send.
        dest : int or None
            The receiver's rank in this communicator. It must be another rank than this one.
            With None, nothing is sent.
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
        if dest is None:
            self._core.raise_if_aborted()
            return
        dest = self._core.parse_rank("dest", dest)
        self._core.call(point_to_point.plan_sendrecv, WAIT, x, None, dtype, dest)

    @with_shared_docs
    def recv(self, out: T, source: int | None, *, dtype: Any = None) -> T:
        """Receive the next message that a rank sends with `send` or `sendrecv`.

        Parameters
        ----------
        out : array
            The array to fill. It must have the message's dtype and number of elements.
        source : int or None
            The sender's rank in this communicator. It must be another rank than this one.
            With None, nothing is received, and `out` stays as it is.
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
        if source is None:
            self._core.raise_if_aborted()
            return out
        source = self._core.parse_rank("source", source)
        return self._core.call(
            point_to_point.plan_sendrecv, WAIT, NO_INPUT, out, dtype, None, source
        )

    @with_shared_docs
    def sendrecv(
        self, x: Any, dest: int | None, out: T, source: int | None, *, dtype: Any = None
    ) -> T:
        """Send and receive at the same time, so that ranks in a ring do not deadlock.

        Parameters
        ----------
        x : array or scalar
            The data to send.
        dest : int or None
            The receiver's rank in this communicator.
            With None, nothing is sent.
        out : array
            The array to fill. It must have the incoming message's dtype and number of elements.
        source : int or None
            The sender's rank in this communicator. It may be this rank only if `dest` is too.
            With None, nothing is received, and `out` stays as it is.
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
        dest, source = self._core.parse_peer("dest", dest), self._core.parse_peer("source", source)
        if dest is None or source is None:
            point_to_point.sendrecv_at_edge(self._core, x, dest, out, source, dtype)
            return out
        return self._core.call(point_to_point.plan_sendrecv, WAIT, x, out, dtype, dest, source)

    @with_shared_docs
    def isend(self, x: Any, dest: int | None, tag: int = 0, *, dtype: Any = None) -> Request[None]:
        """Start sending `x` to a rank, which receives it with `irecv` and the same tag.

        It does not match `recv` or `sendrecv`. Messages to one rank with one tag arrive in order.

        Parameters
        ----------
        x : array or scalar
            The data to send. Do not modify it until the request is complete.
        dest : int or None
            The receiver's rank in this communicator, which may be this rank.
            With None, nothing is sent.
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
        return point_to_point.isend(self._core, x, dest, tag, dtype)

    @with_shared_docs
    def irecv(self, out: T, source: int | None, tag: int = 0, *, dtype: Any = None) -> Request[T]:
        """Start receiving the next message that a rank sends with `isend` and the same tag.

        It does not match `send` or `sendrecv`.

        Parameters
        ----------
        out : array
            The array to fill. It must have the message's dtype and number of elements. Do not use
            it until the request is complete.
        source : int or None
            The sender's rank in this communicator, which may be this rank.
            With None, nothing is received, and `out` stays as it is.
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
        return point_to_point.irecv(self._core, out, source, tag, dtype)

    def shift(self, n: int, periodic: bool = False) -> tuple[int | None, int | None]:
        """Return this rank's peers when every rank passes data `n` ranks up, as in a halo exchange.

        It does not communicate.

        Parameters
        ----------
        n : int
            The distance, which may be negative.
        periodic : bool, default False
            Whether the ranks form a ring. If not, a peer past either end is None, with which the
            point-to-point calls do nothing.

        Returns
        -------
        source : int or None
            The rank to receive from, ``rank - n``.
        dest : int or None
            The rank to send to, ``rank + n``.

        Raises
        ------
        TypeError
            If `n` is not an integer.

        Examples
        --------
        >>> def job(handle):
        ...     source, dest = handle.world.shift(1)
        ...     halo = handle.xp.full(1, -1)
        ...     return handle.world.sendrecv(10 * handle.rank, dest, halo, source).item()
        >>> comms.run(job)
        [-1, 0, 10, 20]
        """
        return point_to_point.shift(self._core, n, periodic)

    @with_shared_docs
    def send_object(self, obj: Any, dest: int | None, tag: int = 0) -> None:
        """Send a Python object to a rank, which receives it with `recv_object`.

        It pickles the object and returns, without waiting for the receiver. The message takes up
        memory until it is received, which must happen in the same job.

        Parameters
        ----------
        obj : object
            Any object that cloudpickle can pickle.
        dest : int or None
            The receiver's rank in this communicator, which may be this rank.
            With None, nothing is sent.
        tag : int, default 0
            A number from 0 to ``2**64 - 1``, by which the receiver can choose among messages.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     source, dest = handle.world.shift(1, periodic=True)
        ...     handle.world.send_object({"from": handle.rank}, dest)
        ...     return handle.world.recv_object(source)
        >>> comms.run(job)[0]
        {'from': 3}
        """
        self._mailbox.send(obj, dest, tag)

    @with_shared_docs
    def recv_object(self, source: int | Wildcard | None, tag: int | Wildcard = 0) -> Any:
        """Receive an object that a rank sends with `send_object`.

        Of one sender's messages that match, it takes the one that was sent first.

        Parameters
        ----------
        source : int, ANY_SOURCE or None
            The sender's rank in this communicator. With None, the result is None.
        tag : int or ANY_TAG, default 0
            The tag that the message must have.

        Returns
        -------
        object
            A copy of the object.

        Raises
        ------
        {argument_errors}

        See Also
        --------
        probe : Learn a message's sender and tag before receiving it.
        """
        return self._mailbox.receive(source, tag)

    @overload
    def probe(
        self, source: int | Wildcard = ANY_SOURCE, tag: int | Wildcard = ANY_TAG
    ) -> Status: ...

    @overload
    def probe(self, source: None, tag: int | Wildcard = ANY_TAG) -> None: ...

    @with_shared_docs
    def probe(
        self, source: int | Wildcard | None = ANY_SOURCE, tag: int | Wildcard = ANY_TAG
    ) -> Status | None:
        """Wait for a message from `send_object`, and describe it without receiving it.

        The next `recv_object` with its source and tag gets that message. Arrays that are sent with
        `send` or `isend` are not seen.

        Parameters
        ----------
        {probe_arguments}

        Returns
        -------
        Status
            The message's ``source``, ``tag`` and ``size``.

        Raises
        ------
        {argument_errors}

        Examples
        --------
        >>> def job(handle):
        ...     world, answers = handle.world, {}
        ...     if handle.rank > 0:
        ...         return world.send_object(handle.rank**2, dest=0, tag=handle.rank)
        ...     for _ in range(3):
        ...         status = world.probe()
        ...         answers[status.source] = world.recv_object(status.source, status.tag)
        ...     return sorted(answers.items())
        >>> comms.run(job)[0]
        [(1, 1), (2, 4), (3, 9)]
        """
        return self._mailbox.probe(source, tag)

    @with_shared_docs
    def iprobe(
        self, source: int | Wildcard | None = ANY_SOURCE, tag: int | Wildcard = ANY_TAG
    ) -> Status | None:
        """Do the same as `probe`, but return None if no such message has arrived.

        A loop that polls it counts as computing, so it has no deadline.

        Parameters
        ----------
        {probe_arguments}

        Returns
        -------
        Status or None
            The message's ``source``, ``tag`` and ``size``, if there is one.

        Raises
        ------
        {argument_errors}
        """
        return self._mailbox.iprobe(source, tag)
