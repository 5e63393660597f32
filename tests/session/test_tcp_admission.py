"""Who gets into the TCP mesh, when it listens, and TLS."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from distributed import Client, Security

from ccl_session import Comms, selftest
from ccl_session.backends.host.tcp import TcpTransport
from ccl_session.backends.protocol import BackendOptions, LinkBrokenError
from ccl_session.backends.work import AbortSignal, CallHeader
from tests.conftest import local_cluster
from tests.helpers import DEADLINE, assert_works, listeners

SECRET = b"s" * 32


@pytest.fixture
def pair():
    abort_signal = AbortSignal(lambda error: None)
    transports = [
        TcpTransport(BackendOptions("127.0.0.1", "lo"), rank, 2, abort_signal) for rank in range(2)
    ]
    with ThreadPoolExecutor(2) as pool:
        yield transports, {transport.rank: transport.address() for transport in transports}, pool
        abort_signal.set(RuntimeError("the test is over"))
    for transport in transports:
        transport.close()


def test_strays_neither_join_nor_delay(pair):
    (first, second), peer_infos, pool = pair
    host, port = peer_infos[0].decode().split()
    assert host == "127.0.0.1"
    listening = pool.submit(first.connect, peer_infos, SECRET)
    with ExitStack() as stack:
        strays = [
            stack.enter_context(socket.create_connection((host, port), DEADLINE))
            for _ in range(100)
        ]
        talker = strays[-1]
        assert len(talker.recv(100)) == 16
        talker.sendall((1).to_bytes(4) + bytes(32))
        assert talker.recv(100) == b""
        assert not listening.done()

        second.connect(peer_infos, SECRET)
        listening.result(DEADLINE)
        second.message(0, 3, receiving=False).run(CallHeader(), np.full(3, 7, np.uint8), None)
        first.message(1, 3, receiving=True).run(
            CallHeader(), None, received := np.zeros(3, np.uint8)
        )
        assert received.tolist() == [7, 7, 7]
        assert all(len(stray.makefile("rb").read()) in (0, 16) for stray in strays[:-1])


def test_a_peer_with_another_secret_is_not_admitted(pair):
    (first, second), peer_infos, pool = pair
    listening = pool.submit(first.connect, peer_infos, SECRET)
    with pytest.raises(LinkBrokenError, match="cannot connect to rank 0"):
        second.connect(peer_infos, b"x" * 32)
    assert not listening.done()


def test_a_listener_without_the_secret_is_not_trusted(pair):
    (_, second), peer_infos, pool = pair
    with socket.create_server(("127.0.0.1", 0)) as other:
        impostor = {0: b"127.0.0.1 %d" % other.getsockname()[1]}
        dialling = pool.submit(second.connect, peer_infos | impostor, SECRET)
        with other.accept()[0] as sock:
            sock.sendall(bytes(16 + 32))
            with pytest.raises(LinkBrokenError, match="does not know the session's secret"):
                dialling.result(DEADLINE)


def test_nothing_listens_after_init(bare, start):
    before = bare.run(listeners)
    loopback = next(
        n for n, found in psutil.net_if_addrs().items() if found[0].address == "127.0.0.1"
    )
    comms = start(interface=loopback)
    assert bare.run(listeners) == before
    assert {member["interface"] for member in comms.members} == {loopback}


@pytest.mark.filterwarnings("ignore:backend='auto' leaves GPUs unused")
def test_a_tls_cluster_gets_tls():
    pytest.importorskip("cryptography")
    security = Security.temporary()

    def socket_types(handle):
        links = handle._context.fabric.transport.links
        return {type(link.sock) for peer, link in links.items() if peer != handle.rank}

    with local_cluster(3, security=security, protocol="tls://") as cluster:
        with (
            Client(cluster, security=security, set_as_default=False) as client,
            Comms(client, shared_memory=False) as comms,
        ):
            assert comms.backend == "tcp"
            assert comms.run(socket_types) == [{ssl.SSLSocket}] * 3
            options = {"dtypes": ["float64"], "operations": ["sum"], "all_roots": False}
            for width in (3, 30_000):
                (outcome,) = selftest.run(comms, communicators=["world"], width=width, **options)
                assert outcome.failures == []
            with pytest.raises(ZeroDivisionError):
                comms.run(lambda handle: 1 / handle.rank and handle.world.barrier())
            assert_works(comms)
