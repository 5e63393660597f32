"""Makes TCP connections to other ranks, and listens only while it expects one.

Of two ranks that need a connection, the lower listens and the higher dials. All handshakes run
concurrently, so a stray connection delays no other.
"""

from __future__ import annotations

import asyncio
import itertools
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from ccl_session._advice import Advice, AdviceText
from ccl_session.backends.host.handshake import Handshake, family_of
from ccl_session.backends.protocol import LinkBrokenError

#: How many unverified connections are kept beyond one for each rank. Then the oldest is dropped.
_SPARE_CONNECTIONS = 64
_DIAL_ATTEMPTS = 5
_LONGEST_PAUSE = 0.1
#: A rank that waits for any sender dials peers that may never answer, so the total is limited too.
_DIALS_PER_SECOND = 500
#: Lets one socket listen on a port that another socket has bound in order to reserve it.
_SHARE_PORT = getattr(socket, "SO_REUSEPORT", socket.SO_REUSEADDR)


class Connector:
    """Owns the listening socket, and a thread with an event loop that runs the handshakes.

    Both callbacks run in that thread. ``on_connection`` takes over the verified socket.
    """

    def __init__(
        self,
        ip: str,
        size: int,
        on_connection: Callable[[int, socket.socket], None],
        on_failure: Callable[[LinkBrokenError], None],
    ) -> None:
        self._on_connection, self._on_failure = on_connection, on_failure
        self._ip, self._port, self._size = ip, 0, size
        self._listener: socket.socket | None = None
        self._port = self._listen().getsockname()[1]
        self._port_holder: socket.socket | None = None
        self._thread: threading.Thread | None = None
        self._joined: set[int] = set()
        self._expected: set[int] = set()
        self._accepting: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def address(self) -> bytes:
        return f"{self._ip} {self._port}".encode()

    def start(self, handshake: Handshake, first: Mapping[int, bytes]) -> None:
        """Start the thread, and connect to the first peers, which are listening already."""
        if len(first) < self._size - 1:
            self._port_holder = self._bind()  # Reserve the port for ranks that connect later.
        self._handshake = handshake
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(
            target=self._run, args=(first,), name="ccl-session-connector", daemon=True
        )
        self._thread.start()

    def want(self, peer: int, address: bytes) -> None:
        """Connect to the peer as soon as it asks for this rank too. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._want, {peer: address}, True)

    def stop(self) -> None:
        """End all dialling and listening, without waiting. Any thread may call it."""
        if self._thread is not None:
            with suppress(RuntimeError):  # It has stopped already.
                self._loop.call_soon_threadsafe(self._closing.set)

    def close(self) -> None:
        self.stop()
        if self._thread is not None:
            self._thread.join()
        self._stop_listening()
        if self._port_holder is not None:
            self._port_holder.close()

    def _run(self, first: Mapping[int, bytes]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._loop.call_soon(self._want, first, False)
            runner.run(self._closing.wait())
        self._stop_listening()

    def _bind(self) -> socket.socket:
        sock = socket.socket(family_of(self._ip))
        try:
            sock.setsockopt(socket.SOL_SOCKET, _SHARE_PORT, 1)
            sock.bind((self._ip, self._port))
        except OSError:
            sock.close()
            raise
        return sock

    def _listen(self) -> socket.socket:
        if self._listener is None:
            self._listener = self._bind()
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
        return self._listener

    def _want(self, addresses: Mapping[int, bytes], keep_retrying: bool) -> None:
        for peer in addresses.keys() - self._joined:
            if peer > self._handshake.rank:
                self._expected.add(peer)
            else:
                self._spawn(self._dial(peer, addresses[peer], keep_retrying))
        self._listen_while_expecting()

    def _listen_while_expecting(self) -> None:
        if self._expected:
            self._accepting = self._accepting or self._spawn(self._accept())
            return
        if self._accepting is not None:
            self._accepting.cancel()
            self._accepting = None
        if self._listener is not None:
            self._loop.remove_reader(self._listener)
        self._stop_listening()

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            # Shut it down, or a forked child's copy would keep listening and take later
            # connections.
            with listener, suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _join(self, peer: int, sock: socket.socket) -> None:
        self._joined.add(peer)
        self._expected.discard(peer)
        self._listen_while_expecting()
        self._on_connection(peer, sock)

    async def _accept(self) -> None:
        unverified: dict[asyncio.Task[None], None] = {}
        readable = asyncio.Event()
        try:
            listener = self._listen()
            self._loop.add_reader(listener, readable.set)
            while await readable.wait():
                readable.clear()
                with suppress(BlockingIOError, ConnectionError):
                    sock, _ = listener.accept()
                    if len(unverified) >= self._size + _SPARE_CONNECTIONS:
                        next(iter(unverified)).cancel()
                    task = self._spawn(self._admit(sock))
                    unverified[task] = None
                    task.add_done_callback(unverified.pop)
        except OSError as error:
            self._on_failure(LinkBrokenError(f"cannot accept other ranks at {self._ip}: {error}"))
        finally:
            for task in unverified:
                task.cancel()

    async def _admit(self, sock: socket.socket) -> None:
        with suppress(OSError):  # Ignore a failed handshake: a real peer dials again.
            self._join(*await self._handshake.admit(sock))

    async def _dial(self, peer: int, address: bytes, keep_retrying: bool) -> None:
        host, port = address.decode().split()
        for attempt in itertools.count(1):
            try:
                return self._join(peer, await self._handshake.dial(peer, host, int(port)))
            except OSError as error:
                was_dropped = isinstance(error, ConnectionResetError | ssl.SSLEOFError)
                if keep_retrying and (was_dropped or isinstance(error, ConnectionError)):
                    longest = max(_LONGEST_PAUSE, len(self._tasks) / _DIALS_PER_SECOND)
                    await asyncio.sleep(min(attempt**2 / 2000, longest))
                elif not was_dropped or attempt == _DIAL_ATTEMPTS:
                    message = AdviceText(
                        f"cannot connect to rank {peer} at {host} port {port}: {error}. "
                        "Workers must reach each other",
                        Advice("; see the {} argument", "interface"),
                        ".",
                    )
                    return self._on_failure(LinkBrokenError(message))
