"""Typed remote calls in both directions over one Dask connection, handled in the order sent.

Dask's own channels do not serve: its batched streams hold each message for some milliseconds,
and its RPCs keep no order among themselves.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
import pickle
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

from distributed.comm import Comm

from ccl_session.session.failure import Failure, RemoteError
from ccl_session.session.pickled import set_aside_large
from ccl_session.session.pipe import FramePipe

logger = logging.getLogger(__name__)

Reply = TypeVar("Reply")
#: The request number of a message that wants no reply.
_NO_REPLY = 0


class Rpc(Generic[Reply]):
    """The base of all messages. The type argument is what the receiver replies."""


class ConnectionClosedError(ConnectionError):
    """The connection ended before the reply came."""


class RpcConnection:
    """One end of a connection. It owns the Dask comm, and is used only on the event loop.

    Each message that arrives goes to ``handler``, which returns the reply or an awaitable of it.
    """

    def __init__(self, comm: Comm, handler: Callable[[Any], object]) -> None:
        self.closed = False
        self.last_heard = monotonic()
        self._pipe = FramePipe(comm)
        self._handler = handler
        self._numbers = itertools.count(_NO_REPLY + 1)
        self._awaiting_reply: dict[int, asyncio.Future[Any]] = {}
        self._replying: set[asyncio.Future[Any]] = set()  # The loop holds tasks only weakly.

    def tell(self, message: Rpc[Any]) -> None:
        """Send a message without asking for its reply."""
        self._send(_NO_REPLY, message)

    def ask(self, message: Rpc[Reply]) -> asyncio.Future[Reply]:
        """Send a message, and return a future of the reply, which may be ignored.

        The future raises ``RemoteError`` if the handler did, or ``ConnectionClosedError``.
        """
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        if self.closed:
            _reject(future, ConnectionClosedError())
        else:
            number = next(self._numbers)
            self._send(number, message)
            self._awaiting_reply[number] = future
        return future

    async def serve(self) -> None:
        """Handle messages and replies until the connection ends."""
        try:
            while True:
                stream, buffers = await self._pipe.read()
                number, body = pickle.loads(stream, buffers=buffers)
                self.last_heard = monotonic()
                if isinstance(body, Rpc):
                    self._handle(number, body)
                else:
                    self._receive_reply(number, *body)
                del body, buffers  # They may be large, and the next message may be long in coming.
        except OSError:
            pass
        finally:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._pipe.close()
            for future in self._awaiting_reply.values():
                _reject(future, ConnectionClosedError())
            self._awaiting_reply.clear()

    def _send(self, number: int, body: Rpc[Any] | tuple[object, Failure | None]) -> None:
        if not self.closed:
            buffers: list[memoryview] = []
            stream = pickle.dumps((number, body), 5, buffer_callback=set_aside_large(buffers))
            self._pipe.write(stream, buffers)

    def _receive_reply(self, number: int, value: object, failure: Failure | None) -> None:
        future = self._awaiting_reply.pop(number, None)
        if future is not None and not future.done():
            if failure is None:
                future.set_result(value)
            else:
                _reject(future, RemoteError(failure))

    def _handle(self, number: int, message: Rpc[Any]) -> None:
        name = type(message).__name__
        try:
            value = self._handler(message)
        except Exception as error:
            self._reply_with_error(name, number, error)
            return
        if inspect.isawaitable(value):
            reply = asyncio.ensure_future(value)
            self._replying.add(reply)
            reply.add_done_callback(partial(self._reply_when_done, name, number))
        elif number != _NO_REPLY:
            self._send(number, (value, None))

    def _reply_when_done(self, name: str, number: int, reply: asyncio.Future[Any]) -> None:
        self._replying.discard(reply)
        if reply.cancelled():
            self._reply_with_error(name, number, RemoteError(Failure.cancellation()))
        elif (error := reply.exception()) is not None:
            self._reply_with_error(name, number, error)
        elif number != _NO_REPLY:
            self._send(number, (reply.result(), None))

    def _reply_with_error(self, name: str, number: int, error: BaseException) -> None:
        if number != _NO_REPLY:
            self._send(number, (None, Failure.of(error)))
        elif not isinstance(error, RemoteError):
            logger.error("Failed to handle %s", name, exc_info=error)


def _reject(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
        # Once a job has failed nobody awaits its replies, and asyncio would log each of them.
        future.exception()
