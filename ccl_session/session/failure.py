"""An exception on its way to the client, through a scheduler that must not unpickle it."""

from __future__ import annotations

import pickle
import traceback
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from types import TracebackType
from typing import Any

import cloudpickle
from tblib import pickling_support

from ccl_session.backends.protocol import LinkBrokenError
from ccl_session.errors import CollectiveMismatchError, CommsError, CommsTimeoutError


class Fault(Enum):
    """What a rank knows of its own failure. All but the first are for the scheduler to explain."""

    RAISED = auto()
    TIMED_OUT = auto()
    DISAGREED = auto()
    DISCONNECTED = auto()


_MOST_FRAMES = 60
_FAULTS: dict[type, Fault] = {
    CommsTimeoutError: Fault.TIMED_OUT,
    CollectiveMismatchError: Fault.DISAGREED,
    LinkBrokenError: Fault.DISCONNECTED,
}


def _pickled(error: BaseException) -> bytes:
    pickling_support.install(error)
    data: bytes = cloudpickle.dumps(error)
    if str(pickle.loads(data)) != str(error):
        # tblib skips __init__, where some of Python's own errors set what their message shows.
        with suppress(Exception):
            plain: bytes = cloudpickle.dumps(_ByOwnReduce(error))
            return plain if str(pickle.loads(plain)) == str(error) else data
    return data


@dataclass
class _ByOwnReduce:
    error: BaseException

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.error.__reduce__()


def _stand_in(error: BaseException, text: str) -> BaseException:
    """For an error that holds something unpicklable: its type with its message, if that works."""
    try:
        twin = type(error).__new__(type(error))
        twin.args = (str(error),)
        str(twin)
        _pickled(twin)
    except Exception:
        twin = CommsError(text)
    twin.__dict__["__notes__"] = list(map(str, error.__notes__))
    return twin


def _innermost(frames: TracebackType | None) -> TracebackType | None:
    """Pickling a traceback recurses, and fails on one as long as a ``RecursionError``'s."""
    for _ in range(sum(1 for _ in traceback.walk_tb(frames)) - _MOST_FRAMES):
        frames = frames and frames.tb_next
    return frames


@dataclass(frozen=True)
class Failure:
    exception: bytes
    traceback: bytes
    text: str
    fault: Fault = Fault.RAISED
    is_cancellation: bool = False

    @classmethod
    def of(cls, error: BaseException, note: str | None = None) -> Failure:
        if isinstance(error, FailureError):
            return error.failure
        try:
            return cls._pack(error, note)
        except Exception:  # Nothing may keep a failure from being reported.
            stand_in = CommsError(f"a {type(error).__name__} was raised, which cannot be read")
            return cls._pack(stand_in.with_traceback(error.__traceback__), note)

    @classmethod
    def _pack(cls, error: BaseException, note: str | None) -> Failure:
        frames = _innermost(error.__traceback__)
        if not isinstance(error, Exception):
            # SystemExit and its kin would end the client instead of the job.
            error = CommsError(f"the job was ended by {error!r}")
        # By its dict: a frozen dataclass refuses add_note, and a __getattr__ may answer anything.
        notes = vars(error)["__notes__"] = list(vars(error).get("__notes__", ()))
        text = "".join(traceback.format_exception_only(error)).strip()
        if note is not None:
            notes.append(note)
        try:
            data = _pickled(error.with_traceback(frames))
        except Exception:
            data = _pickled(_stand_in(error, text))
        return cls(data, pickle.dumps(frames), text, _FAULTS.get(type(error), Fault.RAISED))

    @classmethod
    def cancellation(cls) -> Failure:
        error = CancelledError("the job, or an input of it, was cancelled")
        return cls(pickle.dumps(error), pickle.dumps(None), str(error), is_cancellation=True)

    def unpack(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.exception)
        except Exception:
            # Its class may come from a GPU library that the client lacks.
            error = CommsError(self.text)
        return error.with_traceback(pickle.loads(self.traceback))


class FailureError(Exception):
    """Raises a failure without unpacking it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure
