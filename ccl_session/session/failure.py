"""Carries an exception to the client, through a scheduler that must not unpickle it."""

from __future__ import annotations

import pickle
import sys
import traceback
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from types import TracebackType
from typing import Any

import cloudpickle
from tblib import pickling_support

from ccl_session.backends.protocol import LinkBrokenError
from ccl_session.collectives.state import StateLostError
from ccl_session.errors import (
    CollectiveMismatchError,
    CommsError,
    CommsTimeoutError,
    WorkerLostError,
)


class SessionRecoveredError(CommsError):
    """The session was formed again between a job's submission and its start."""


class FailureKind(Enum):
    """What is known of a failure. The scheduler finds the cause of the middle three."""

    RAISED = auto()
    TIMED_OUT = auto()
    MISMATCHED = auto()
    DISCONNECTED = auto()
    #: The session lost a member or was formed again, so the job may succeed if it is retried.
    SESSION_CHANGED = auto()


SCATTERED_DATA = "Dask also cancels scattered data if its worker is lost, as it cannot compute it"
_MOST_FRAMES = 60
_KINDS: dict[type, FailureKind] = {
    CommsTimeoutError: FailureKind.TIMED_OUT,
    CollectiveMismatchError: FailureKind.MISMATCHED,
    LinkBrokenError: FailureKind.DISCONNECTED,
    WorkerLostError: FailureKind.SESSION_CHANGED,
    SessionRecoveredError: FailureKind.SESSION_CHANGED,
    StateLostError: FailureKind.SESSION_CHANGED,
}


@dataclass(frozen=True)
class Failure:
    """A pickled exception with its traceback, and what the scheduler may know of it."""

    exception: bytes
    traceback: bytes
    text: str
    kind: FailureKind = FailureKind.RAISED
    is_cancellation: bool = False

    @classmethod
    def of(cls, error: BaseException, note: str | None = None) -> Failure:
        """Pack any exception, and add the note to it. This never raises."""
        if isinstance(error, RemoteError):
            return error.failure
        try:
            return cls._pack(error, note)
        except Exception:
            substitute = CommsError(f"a {type(error).__name__} was raised, which cannot be read")
            return cls._pack(substitute.with_traceback(error.__traceback__), note)

    @classmethod
    def cancellation(cls) -> Failure:
        error = CancelledError(f"the job, or an input of it, was cancelled. {SCATTERED_DATA}")
        return cls(pickle.dumps(error), pickle.dumps(None), str(error), is_cancellation=True)

    def with_note(self, note: str) -> Failure:
        if self.is_cancellation:
            return self
        return replace(Failure.of(self.unpack(), note), kind=self.kind)

    def unpack(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.exception)
        except Exception:
            # Its class may come from a GPU library that the client lacks.
            error = CommsError(self.text)
        return error.with_traceback(pickle.loads(self.traceback))

    @classmethod
    def _pack(cls, error: BaseException, note: str | None) -> Failure:
        frames = _innermost_frames(error.__traceback__)
        if not isinstance(error, Exception):
            error = _as_exception(error)
        # Not add_note, which a frozen dataclass refuses and a __getattr__ can mislead.
        notes = vars(error)["__notes__"] = list(vars(error).get("__notes__", ()))
        text = "".join(traceback.format_exception_only(error)).strip()
        if note is not None:
            notes.append(note)
        try:
            data = _pickle_error(error.with_traceback(frames))
        except Exception:
            data = _pickle_error(_picklable_substitute(error, text))
        return cls(data, pickle.dumps(frames), text, kind_of(error))


class RemoteError(Exception):
    """Raises a failure without unpickling it. The client unpacks it for the user."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


def kind_of(error: BaseException) -> FailureKind:
    if isinstance(error, RemoteError):
        return error.failure.kind
    return _KINDS.get(type(error), FailureKind.RAISED)


def _as_exception(error: BaseException) -> Exception:
    """Replace an error such as ``SystemExit``, which would end the client instead of the job."""
    if "pytest" in sys.modules:
        from ccl_session.session.pytest_outcomes import as_exception

        if (outcome := as_exception(error)) is not None:
            return outcome
    return CommsError(f"the job was ended by {error!r}")


def _pickle_error(error: BaseException) -> bytes:
    pickling_support.install(error)
    data: bytes = cloudpickle.dumps(error)
    if str(pickle.loads(data)) != str(error):
        # tblib skips __init__, where some of Python's own errors set what their message shows.
        with suppress(Exception):
            plain: bytes = cloudpickle.dumps(_WithoutTblib(error))
            return plain if str(pickle.loads(plain)) == str(error) else data
    return data


@dataclass
class _WithoutTblib:
    """Pickles an error by its own ``__reduce__``."""

    error: BaseException

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.error.__reduce__()


def _picklable_substitute(error: BaseException, text: str) -> BaseException:
    """Return an error of the same type and message if possible, and otherwise a ``CommsError``."""
    try:
        substitute = type(error).__new__(type(error))
        substitute.args = (str(error),)
        _pickle_error(substitute)
    except Exception:
        substitute = CommsError(text)
    substitute.__dict__["__notes__"] = list(map(str, error.__notes__))
    return substitute


def _innermost_frames(frames: TracebackType | None) -> TracebackType | None:
    """Shorten a traceback. Pickling one recurses, and fails on that of a ``RecursionError``."""
    for _ in range(sum(1 for _ in traceback.walk_tb(frames)) - _MOST_FRAMES):
        frames = frames and frames.tb_next
    return frames
