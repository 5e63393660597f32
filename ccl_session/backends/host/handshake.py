"""Connects every pair of ranks over TCP, admitting only those that know the session's secret.

Each rank dials the ranks below it. Both ends prove the secret by signing the other's random
challenge, inside TLS if the cluster uses it. All handshakes run at once, so a stray connection
delays no other.
"""

from __future__ import annotations

import asyncio
import hmac
import secrets
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ccl_session.backends.protocol import Alarm, LinkBrokenError

_T = TypeVar("_T")
_CHALLENGE_BYTES = 16
_PROOF_BYTES = 32
_RANK_BYTES = 4
#: Unproven connections kept beyond one for each rank; then the oldest is dropped.
_SPARE_CONNECTIONS = 64
_DIAL_ATTEMPTS = 5


def connect_mesh(
    listener: socket.socket,
    rank: int,
    addresses: Sequence[tuple[str, int]],
    secret: bytes,
    tls: tuple[ssl.SSLContext, ssl.SSLContext] | None,
    alarm: Alarm,
) -> dict[int, socket.socket]:
    mesh = _Mesh(rank, len(addresses), secret, tls)
    try:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(mesh.connect(listener, addresses, alarm))
    except BaseException:
        for sock in mesh.sockets.values():
            sock.close()
        raise
    return mesh.sockets


class _Wire:
    """A non-blocking socket, plain or TLS, that is closed unless it is kept."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._kept = False

    def __enter__(self) -> _Wire:
        self.sock.setblocking(False)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self._kept:
            self.sock.close()

    def keep(self) -> socket.socket:
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._kept = True
        return self.sock

    async def encrypt(self, context: ssl.SSLContext, server_side: bool) -> None:
        self.sock = context.wrap_socket(self.sock, server_side, do_handshake_on_connect=False)
        await self._retry(self.sock.do_handshake)

    async def write(self, data: bytes) -> None:
        while data:
            data = data[await self._retry(self.sock.send, data, writing=True) :]

    async def read(self, nbytes: int) -> bytes:
        data = b""
        while len(data) < nbytes:
            more = await self._retry(self.sock.recv, nbytes - len(data))
            if not more:
                raise ConnectionResetError("closed during the handshake")
            data += more
        return data

    async def _retry(self, action: Callable[..., _T], *args: object, writing: bool = False) -> _T:
        while True:
            try:
                return action(*args)
            except BlockingIOError:
                await self._ready(writing)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                await self._ready(isinstance(want, ssl.SSLWantWriteError))

    async def _ready(self, writing: bool) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        (loop.add_writer if writing else loop.add_reader)(self.sock, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(self.sock)


class _Mesh:
    def __init__(
        self, rank: int, size: int, secret: bytes, tls: tuple[ssl.SSLContext, ssl.SSLContext] | None
    ) -> None:
        self.sockets: dict[int, socket.socket] = {}
        self._rank, self._size, self._secret, self._tls = rank, size, secret, tls
        self._joined = asyncio.Event()

    async def connect(
        self, listener: socket.socket, addresses: Sequence[tuple[str, int]], alarm: Alarm
    ) -> None:
        tasks = [asyncio.create_task(self._accept(listener))]
        tasks += [asyncio.create_task(self._dial(to, addresses[to])) for to in range(self._rank)]
        while len(self.sockets) < self._size - 1:
            alarm.check()
            for task in tasks:
                if task.done():
                    task.result()
            timer = asyncio.get_running_loop().call_later(0.02, self._joined.set)
            await self._joined.wait()
            self._joined.clear()
            timer.cancel()

    def _proof(self, challenge: bytes, prover: int, verifier: int) -> bytes:
        return hmac.digest(self._secret, b"%d>%d:%b" % (prover, verifier, challenge), "sha256")

    def _join(self, peer: int, wire: _Wire) -> None:
        self.sockets[peer] = wire.keep()
        self._joined.set()

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        unproven: dict[asyncio.Task[Any], None] = {}
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                continue
            if len(unproven) >= self._size + _SPARE_CONNECTIONS:
                next(iter(unproven)).cancel()
            task = asyncio.create_task(self._admit(sock))
            unproven[task] = None
            task.add_done_callback(unproven.pop)
            await asyncio.sleep(0)

    async def _admit(self, sock: socket.socket) -> None:
        try:
            with _Wire(sock) as wire:
                if self._tls:
                    await wire.encrypt(self._tls[0], server_side=True)
                challenge = secrets.token_bytes(_CHALLENGE_BYTES)
                await wire.write(challenge)
                peer = int.from_bytes(await wire.read(_RANK_BYTES))
                proof = await wire.read(_PROOF_BYTES)
                if hmac.compare_digest(proof, self._proof(challenge, peer, self._rank)):
                    theirs = await wire.read(_CHALLENGE_BYTES)
                    await wire.write(self._proof(theirs, self._rank, peer))
                    self._join(peer, wire)
        except OSError:
            pass  # A stranger's trouble is not ours, and a real peer dials again.

    async def _dial(self, peer: int, address: tuple[str, int]) -> None:
        for attempts_left in reversed(range(_DIAL_ATTEMPTS)):
            try:
                return await self._dial_once(peer, address)
            except OSError as error:
                if not (attempts_left and isinstance(error, ConnectionResetError)):
                    raise LinkBrokenError(
                        f"cannot connect to rank {peer} at {address[0]} port {address[1]}: "
                        f"{error}. Workers must reach each other; see the interface= argument."
                    ) from error

    async def _dial_once(self, peer: int, address: tuple[str, int]) -> None:
        with _Wire(socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)) as wire:
            await asyncio.get_running_loop().sock_connect(wire.sock, tuple(address))
            if self._tls:
                await wire.encrypt(self._tls[1], server_side=False)
            proof = self._proof(await wire.read(_CHALLENGE_BYTES), self._rank, peer)
            challenge = secrets.token_bytes(_CHALLENGE_BYTES)
            await wire.write(self._rank.to_bytes(_RANK_BYTES) + proof + challenge)
            answer = await wire.read(_PROOF_BYTES)
            if not hmac.compare_digest(answer, self._proof(challenge, peer, self._rank)):
                raise PermissionError("what answers there does not know the session's secret")
            self._join(peer, wire)
