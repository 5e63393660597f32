"""The errors that a session raises."""

from __future__ import annotations

from collections.abc import Iterable


class CommsError(RuntimeError):
    """The base class of the errors that a session raises.

    A plain ``CommsError`` is a failure of the underlying library or the network, or a misuse that
    its message explains. An exception that a job raises itself keeps its own type.
    """


class BackendUnavailableError(CommsError):
    """A member cannot run the backend.

    The message says which member, why, and what to install. Nothing is left behind, so
    `Comms.init` may be called again.
    """


class UnsupportedOpError(CommsError):
    """The backend cannot make this call, such as this reduction on this dtype.

    Nothing has been sent. The message says if ``emulate=True`` would allow the call.
    """


class CollectiveMismatchError(CommsError):
    """Ranks disagree on a call, or one left the job while others wait for it.

    Every rank of a communicator must make the same calls in the same order, with matching dtypes,
    shapes, operations and roots. The message shows both sides with their source lines. The session
    remains usable.

    Examples
    --------
    >>> from ccl_session import CollectiveMismatchError
    >>> try:
    ...     comms.run(lambda handle: handle.world.allreduce(1, "max" if handle.rank else "sum"))
    ... except CollectiveMismatchError as error:
    ...     print(str(error).splitlines()[0])
    ranks disagree on call 1 on world:
    """


class SessionClosedError(CommsError):
    """The session was used before ``init``, after ``destroy``, or after its client closed."""


class StaleCommunicatorError(CommsError):
    """A communicator was used after its end. Nothing has been sent.

    A communicator ends when it is freed, when its session is destroyed or formed again by
    `Comms.recover`, and when a job fails before all of its ranks have made it. The message says
    which. Take the communicator from the current job's handle, or make it again.
    """


class _MissingRanksError(CommsError):
    def __init__(
        self, message: str, ranks: Iterable[int] = (), workers: Iterable[str] = ()
    ) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.workers = list(workers)

    def __reduce__(self) -> tuple[object, ...]:
        # OSError, a base of TimeoutError, would drop the attributes.
        return type(self), self.args, self.__dict__


class CommsTimeoutError(_MissingRanksError, TimeoutError):
    """A wait passed its deadline.

    The message says which ranks wait in which call, and shows the stacks of the absent ranks. If
    those are only slow, raise the ``timeout`` setting. `Comms.recover` goes on without those that
    do not answer. This error is also a `TimeoutError`.

    Parameters
    ----------
    message : str
        What was waited for.
    ranks : iterable of int, optional
        The absent ranks.
    workers : iterable of str, optional
        The addresses of their workers.

    Attributes
    ----------
    ranks : list of int
        The absent ranks.
    workers : list of str
        The addresses of their workers.
    """


class WorkerLostError(_MissingRanksError):
    """A member died, left the cluster or was retired.

    Call `Comms.recover`, and then run the job again.

    Parameters
    ----------
    message : str
        What happened.
    ranks : iterable of int, optional
        The lost ranks.
    workers : iterable of str, optional
        The addresses of their workers.

    Attributes
    ----------
    ranks : list of int
        The lost ranks.
    workers : list of str
        The addresses of their workers.
    """
