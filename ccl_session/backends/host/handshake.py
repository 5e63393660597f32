"""Mutual authentication of a TCP connection.

Each end proves that it knows the session's secret by signing the other's random challenge. This
happens inside TLS if the cluster uses TLS.
"""

from __future__ import annotations

import asyncio
import hmac
import secrets
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

_T = TypeVar("_T")
_CHALLENGE_BYTES = 16
_PROOF_BYTES = 32
_RANK_BYTES = 4


@dataclass(frozen=True)
class Handshake:
    """The two sides of the handshake. They raise ``OSError`` if the other end fails it."""

    rank: int
    secret: bytes = field(repr=False)
    tls: tuple[ssl.SSLContext, ssl.SSLContext] | None

    async def admit(self, sock: socket.socket) -> tuple[int, socket.socket]:
        with _AsyncSocket(sock) as stream:
            if self.tls:
                await stream.encrypt(self.tls[0], server_side=True)
            challenge = secrets.token_bytes(_CHALLENGE_BYTES)
            await stream.write(challenge)
            peer = int.from_bytes(await stream.read(_RANK_BYTES))
            self._verify(await stream.read(_PROOF_BYTES), challenge, peer)
            await stream.write(self._proof(await stream.read(_CHALLENGE_BYTES), self.rank, peer))
            return peer, stream.keep()

    async def dial(self, peer: int, host: str, port: int) -> socket.socket:
        with _AsyncSocket(socket.socket(family_of(host))) as stream:
            await asyncio.get_running_loop().sock_connect(stream.sock, (host, port))
            if self.tls:
                await stream.encrypt(self.tls[1], server_side=False)
            proof = self._proof(await stream.read(_CHALLENGE_BYTES), self.rank, peer)
            challenge = secrets.token_bytes(_CHALLENGE_BYTES)
            await stream.write(self.rank.to_bytes(_RANK_BYTES) + proof + challenge)
            self._verify(await stream.read(_PROOF_BYTES), challenge, peer)
            return stream.keep()

    def _proof(self, challenge: bytes, prover: int, verifier: int) -> bytes:
        return hmac.digest(self.secret, b"%d>%d:%b" % (prover, verifier, challenge), "sha256")

    def _verify(self, proof: bytes, challenge: bytes, peer: int) -> None:
        if not hmac.compare_digest(proof, self._proof(challenge, peer, self.rank)):
            raise PermissionError("what answers there does not know the session's secret")


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class _AsyncSocket:
    """A non-blocking socket, plain or TLS. It is closed on exit unless ``keep`` was called."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._kept = False

    def __enter__(self) -> _AsyncSocket:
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
