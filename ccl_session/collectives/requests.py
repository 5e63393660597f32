"""``Request``, which a non-blocking call returns, and the functions that wait for several."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from ccl_session.backends.pacing import pause
from ccl_session.backends.work import AbortSignal, Work, clock
from ccl_session.collectives.buffers import GpuDelivery
from ccl_session.collectives.recorder import Call

if TYPE_CHECKING:
    import typing_extensions

    from ccl_session.collectives.context import Context

    # With this default, a bare ``Request`` is a valid annotation.
    _T = typing_extensions.TypeVar("_T", covariant=True, default=Any)
else:
    _T = TypeVar("_T", covariant=True)


class Request(Generic[_T]):
    """A non-blocking call that has been started, as `Communicator.iallreduce` returns it.

    The call advances in the background. Until it is complete, do not modify its input or use its
    ``out``. Requests may be waited for in any order, by any of the job's threads, and the end of
    the job waits for those that are left. A request cannot be pickled. In annotations,
    ``Request[T]`` is a request whose `wait` returns a ``T``.

    See Also
    --------
    wait_all : Wait for several requests.
    wait_any : Wait for the first of several requests.

    Examples
    --------
    >>> def job(handle):
    ...     total = handle.world.iallreduce(handle.rank)
    ...     largest = handle.world.iallreduce(handle.rank, "max")
    ...     return largest.wait(), total.wait()
    >>> comms.run(job)[0]
    (3, 6)
    """

    def __init__(
        self,
        context: Context,
        abort_signal: AbortSignal,
        call: Call,
        work: Work,
        result: Any,
        deliver: Callable[[Any], Any] | None,
    ) -> None:
        self._context = context
        self._abort_signal = abort_signal
        self._call = call
        self._work: Work | None = work
        self._result: _T = result
        self._deliver = deliver
        self._error: Exception | None = None
        self._is_reported = False
        self._completing = threading.Lock()
        context.requests[self] = call

    def __repr__(self) -> str:
        signature = self._call.signature
        state = "complete" if self._work is None else "pending"
        return f"<Request {signature.name}({signature.terms}) on {signature.end[0]}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Request belongs to its rank, and cannot be pickled; wait() for it")

    def wait(self) -> _T:
        """Wait until the call is complete, and return its result.

        On a GPU it returns once the call is launched, and makes the current stream wait for it.

        Returns
        -------
        object
            What the blocking form returns, or for ``irecv`` its ``out``. Waiting again returns the
            same object.

        Raises
        ------
        UnsupportedOpError
            During a CUDA graph capture. The request can still be waited for afterwards.
        CommsError
            If the call failed, or the job was stopped.
        """
        if (work := self._work) is not None:
            self._refuse_capture()
            self._complete(self._context.wait_in(self._call, self._abort_signal, work.wait))
        if self._error is not None:
            raise self._error
        return self._result

    def test(self) -> bool:
        """Return whether the call is complete, without blocking.

        Returns
        -------
        bool
            If True, ``out`` holds the result, and `wait` returns at once.

        Raises
        ------
        UnsupportedOpError
            During a CUDA graph capture. The request can still be tested afterwards.
        CommsError
            If the call failed, or the job was stopped.
        """
        if not self._poll():
            return False
        self.wait()
        return True

    def _poll(self) -> bool:
        if (work := self._work) is None:
            return True
        self._refuse_capture()
        return bool(self._context.guarded(self._abort_signal, work.test))

    def _refuse_capture(self) -> None:
        """Raise during a CUDA graph capture. The call goes on, and can be waited for afterwards."""
        buffers, deliver = self._context.buffers, self._deliver
        if buffers.device is not None:
            buffers.refuse_capture()
        if type(deliver) is GpuDelivery:
            deliver.refuse_capture()

    def _complete(self, outcome: Any) -> None:
        with self._completing:
            if self._work is None:
                return
            try:
                if self._deliver is not None:
                    self._result = self._deliver(outcome)
            except Exception as error:
                self._error = error
            self._work = self._deliver = None
            self._context.requests.pop(self, None)


class CompleteRequest(Request[_T]):
    """The request of a message whose peer is None."""

    def __init__(self, result: _T) -> None:
        self._work = self._error = None
        self._result, self._is_reported = result, False

    def __repr__(self) -> str:
        return "<Request without a peer: complete>"


def wait_all(requests: Iterable[Request[_T]]) -> list[_T]:
    """Wait until all of the given requests are complete.

    Parameters
    ----------
    requests : iterable of Request
        Requests from any of this rank's communicators.

    Returns
    -------
    list
        What each request's ``wait`` returns, in the order given.

    Raises
    ------
    TypeError
        If `requests` is not an iterable of `Request`.

    Examples
    --------
    >>> from ccl_session import wait_all
    >>> def job(handle):
    ...     return wait_all([handle.world.iallreduce(handle.rank, op) for op in ("min", "max")])
    >>> comms.run(job)[0]
    [0, 3]
    """
    return [request.wait() for request in _listed(requests)]


def wait_any(requests: Iterable[Request[_T]]) -> tuple[int, _T]:
    """Wait until one of the given requests is complete.

    Each request is reported only once, so ``len(requests)`` calls with one list report them all.

    Parameters
    ----------
    requests : iterable of Request
        Requests from any of this rank's communicators.

    Returns
    -------
    index : int
        The position of the complete request in `requests`.
    result : object
        What its ``wait`` returns.

    Raises
    ------
    TypeError
        If `requests` is not an iterable of `Request`.
    ValueError
        If `requests` is empty, or all of them have been reported already.

    Examples
    --------
    >>> from ccl_session import wait_any
    >>> def job(handle):
    ...     requests = [handle.row.iallreduce(1), handle.world.iallreduce(1)]
    ...     return sorted(wait_any(requests) for _ in requests)
    >>> comms.run(job)[0]
    [(0, 2), (1, 4)]
    """
    listed = _listed(requests)
    unreported = {i: request for i, request in enumerate(listed) if not request._is_reported}
    if not unreported:
        why = "wait_any has reported them all" if listed else "requests is empty"
        raise ValueError(f"there is no request to wait for: {why}")
    index = _first_complete(unreported)
    if index is None:
        index = _wait_for_first(unreported)
    listed[index]._is_reported = True
    return index, listed[index].wait()


def _first_complete(requests: dict[int, Request]) -> int | None:
    return next((index for index, request in requests.items() if request._poll()), None)


def _wait_for_first(requests: dict[int, Request]) -> int:
    started = clock()
    with ExitStack() as waits:
        for request in requests.values():
            request._context.recorder.begin_wait(request._call, started)
            waits.callback(request._context.recorder.end_wait, request._call)
        while (index := _first_complete(requests)) is None:
            pause(clock() - started)
    return index


def _listed(requests: Iterable[Request[_T]]) -> list[Request[_T]]:
    if not isinstance(requests, Iterable):
        raise TypeError(f"requests must be a list of Request objects, not {requests!r}")
    listed = list(requests)
    for index, request in enumerate(listed):
        if not isinstance(request, Request):
            raise TypeError(
                f"requests[{index}] must be a Request, as iallreduce and isend return, "
                f"not {type(request).__name__}"
            )
    return listed
