"""The errors that a session raises, beside a job's own."""

from __future__ import annotations

from collections.abc import Iterable


class CommsError(RuntimeError):
    """Base of every error of ccl_session."""


class BackendUnavailableError(CommsError):
    """A member cannot run the backend."""


class UnsupportedOpError(CommsError):
    """The backend cannot do this operation on this type. Nothing was sent."""


class CollectiveMismatchError(CommsError):
    """Ranks disagree on a call, or one left the job while others wait for it."""


class SessionClosedError(CommsError):
    """The session was used before ``init`` or after ``destroy``."""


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
    """A wait passed its deadline. ``ranks`` and ``workers`` are the absent ones."""


class WorkerLostError(_MissingRanksError):
    """A member died or left. ``ranks`` and ``workers`` are the lost ones."""
