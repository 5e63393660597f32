"""Lets one piece of code serve both synchronous and asynchronous clients.

Code that waits is a generator which yields ``concurrent.futures.Future`` objects and is sent their
results. ``run_blocking`` drives it in the caller's thread, and ``run_async`` in a coroutine.
"""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NoReturn, ParamSpec, TypeAlias, TypeVar

from ccl_session.session.failure import Failure, RemoteError

_T = TypeVar("_T")
_P = ParamSpec("_P")
FutureGenerator: TypeAlias = Generator["Future[Any]", Any, _T]


def result_of(future: Future[_T]) -> FutureGenerator[_T]:
    result: _T = yield future
    return result


def run_blocking(generator: FutureGenerator[_T], check_connection: Callable[[], None]) -> _T:
    """Return the generator's result. ``check_connection`` is called while it waits, and may raise.

    Ctrl-C is thrown into the generator, which can then cancel what it asked for.
    """
    try:
        future = next(generator)
        while True:
            try:
                _wait(future, check_connection)
            except BaseException as error:
                future.cancel()
                future = generator.throw(error)
            else:
                future = _resume(generator, future)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    except RemoteError as remote:
        failure = remote.failure
    _raise_remote(failure)  # Outside the handler, so that it has no context of ours.


async def run_async(generator: FutureGenerator[_T]) -> _T:
    """Return the generator's result. A cancellation is thrown into it."""
    try:
        future = next(generator)
        while True:
            waiter = asyncio.wrap_future(future)
            try:
                await asyncio.wait([waiter])
            except BaseException as error:
                waiter.cancel()
                future = generator.throw(error)
            else:
                waiter.exception()  # Or asyncio would log it. The generator gets it next.
                future = _resume(generator, future)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    except RemoteError as remote:
        failure = remote.failure
    try:
        _raise_remote(failure)
    except BaseException as error:
        error.__traceback__ = _without_client_frames(error.__traceback__)
        raise


def hide_client_frames(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a remote error's traceback go from the user's call straight to the remote frames."""

    @functools.wraps(method)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = _without_client_frames(error.__traceback__)
            raise  # Unlike `raise error`, this does not add the present frame again.

    return wrapper


def _raise_remote(failure: Failure) -> NoReturn:
    raise failure.unpack()


def _without_client_frames(frames: TracebackType | None) -> TracebackType | None:
    """Return the part of a traceback that another process made, or all of it if none did."""
    entry = frames
    while entry is not None:
        if entry.tb_frame.f_code is _raise_remote.__code__:
            return entry.tb_next
        entry = entry.tb_next
    return frames


def _wait(future: Future[Any], check_connection: Callable[[], None]) -> None:
    done = threading.Lock()
    done.acquire()
    future.add_done_callback(lambda _: done.release())
    while not done.acquire(timeout=0.25):
        if not future.done():
            check_connection()


def _resume(generator: FutureGenerator[Any], future: Future[Any]) -> Future[Any]:
    error = future.exception()
    if error is None:
        return generator.send(future.result())
    return generator.throw(error)
