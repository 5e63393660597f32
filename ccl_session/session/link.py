"""An ordered, two-way channel of requests over one Dask connection.

Dask's own streams wait some milliseconds to batch, and its calls keep no order among themselves.
A request ``op`` goes to the handler's method ``on_<op>``, which may return a value or an awaitable.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
import pickle
from functools import partial
from time import monotonic
from typing import Any

from distributed.comm import Comm

from ccl_session.session.dask_internals import Pipe
from ccl_session.session.failure import Failure, FailureError

logger = logging.getLogger(__name__)


class LinkClosedError(ConnectionError):
    pass


class Link:
    def __init__(self, comm: Comm, handler: object) -> None:
        self.closed = False
        self.last_heard = monotonic()
        self._pipe = Pipe(comm)
        self._handler = handler
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Future[Any]] = set()  # The loop holds tasks only weakly.

    def tell(self, op: str, *args: object) -> None:
        self._send(op, 0, args)

    def ask(self, op: str, *args: object) -> asyncio.Future[Any]:
        """The answer, which may be ignored. It raises ``FailureError`` or ``LinkClosedError``."""
        future = asyncio.get_running_loop().create_future()
        if self.closed:
            _reject(future, LinkClosedError())
        else:
            number = next(self._numbers)
            self._send(op, number, args)
            self._asked[number] = future
        return future

    async def serve(self) -> None:
        """Returns when the connection ends."""
        try:
            while True:
                message = pickle.loads(await self._pipe.read())
                self.last_heard = monotonic()
                self._dispatch(*message)
                del message
        except OSError:
            pass
        finally:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._pipe.close()
            for future in self._asked.values():
                _reject(future, LinkClosedError())
            self._asked.clear()

    def _send(self, op: str | None, number: int, body: object) -> None:
        if not self.closed:
            self._pipe.write(pickle.dumps((op, number, body), protocol=5))

    def _dispatch(self, op: str | None, number: int, body: Any) -> None:
        if op is None:
            future, (ok, value) = self._asked.pop(number, None), body
            if future is not None and not future.done():
                if ok:
                    future.set_result(value)
                else:
                    _reject(future, FailureError(value))
            return
        try:
            value = getattr(self._handler, f"on_{op}")(*body)
        except Exception as error:
            self._refuse(op, number, error)
            return
        if inspect.isawaitable(value):
            answer = asyncio.ensure_future(value)
            self._answering.add(answer)
            answer.add_done_callback(partial(self._answer, op, number))
        elif number:
            self._send(None, number, (True, value))

    def _answer(self, op: str, number: int, answer: asyncio.Future[Any]) -> None:
        self._answering.discard(answer)
        if answer.cancelled():
            self._refuse(op, number, FailureError(Failure.cancellation()))
        elif (error := answer.exception()) is not None:
            self._refuse(op, number, error)
        elif number:
            self._send(None, number, (True, answer.result()))

    def _refuse(self, op: str, number: int, error: BaseException) -> None:
        if number:
            self._send(None, number, (False, Failure.of(error)))
        elif not isinstance(error, FailureError):
            logger.error("Failed to handle %r", op, exc_info=error)


def _reject(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
        future.exception()  # Many answers are awaited by no one, once their job has failed.
