"""The host algorithms and the engine, with threads as ranks, on many layouts of hosts."""

import ctypes
import mmap
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from ccl_session.backends import open_fabric
from ccl_session.backends.bootstrap import make_bootstrap_infos
from ccl_session.backends.host.kernels import host_kernel
from ccl_session.backends.protocol import BackendOptions, LinkBrokenError, messages_of
from ccl_session.backends.work import AbortSignal, CallHeader
from tests.conftest import needs_ucx
from tests.helpers import DEADLINE, until
from tests.topologies import on_hosts

TRANSPORTS = ["tcp", pytest.param("ucx", marks=[pytest.mark.slow, needs_ucx])]
#: A letter for each rank names its host.
LAYOUTS = ["a", "aa", "ab", "aaa", "abc", "aab", "abab"]
MANY_RANKS = "abcde", "abacba", "a" * 8, "a" * 11, "aaabbbccc", "ab" * 9
LAYOUTS += [pytest.param(layout, marks=pytest.mark.slow) for layout in MANY_RANKS]
SUM = host_kernel("sum", np.dtype(np.int64))


@contextmanager
def ranks(transport, layout):
    """Yields the fabrics, and a function that calls ``job(world)`` on every rank."""
    size, abort_signal = len(layout), AbortSignal(lambda error: None)
    with ExitStack() as stack:
        stack.enter_context(on_hosts(layout.encode()))
        options = BackendOptions("127.0.0.1", "lo")
        fabrics = [
            open_fabric(transport, options, rank, size, abort_signal) for rank in range(size)
        ]
        for fabric in fabrics:
            stack.callback(fabric.close)
        pool = stack.enter_context(ThreadPoolExecutor(size))
        stack.callback(abort_signal.set, RuntimeError("the test is over"))
        each = make_bootstrap_infos([fabric.peer_info() for fabric in fabrics], b"secret")
        worlds = list(pool.map(lambda f: f.connect(each[f.rank]), fabrics, timeout=DEADLINE))
        yield fabrics, lambda job: list(pool.map(job, worlds, timeout=DEADLINE))


def header(tag):
    call = CallHeader()
    call.tag = call.send_tag = tag
    return call


def cases(world, length, seed):
    """For each collective: its schedule, ``src``, the right ``dst``, and whether they are one."""
    rank, size, random = world.rank, world.size, np.random.default_rng(seed)
    inputs = random.integers(-(2**40), 2**40, (size, length))
    cuts = np.array([0, *sorted(random.integers(0, length + 1, size - 1)), length])
    counts, parts = (8 * np.diff(cuts)).tolist(), list(map(slice, cuts, cuts[1:]))
    root, x, total, nbytes = int(random.integers(size)), inputs[rank], inputs.sum(0), 8 * length
    at_root = rank == root
    for in_place in (False, True):
        yield world.allreduce(nbytes, SUM), x, total, in_place
        yield world.reduce(nbytes, SUM, root), x, total if at_root else None, in_place and at_root
        yield (
            world.broadcast(nbytes, root),
            x if at_root else None,
            inputs[root],
            in_place and at_root,
        )
    yield world.reduce_scatter(counts, SUM), x, total[parts[rank]], False
    yield world.allgather(counts), total[parts[rank]], total, False
    exchange = world.exchange(messages_of(counts), messages_of([counts[rank]] * size))
    yield exchange, x, inputs[:, parts[rank]].ravel(), False
    yield world.barrier(), None, None, False


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_algorithm_alone_and_all_at_once(transport, layout):
    lengths = [0, 1, 4, 5, 255, 257, 2049, 8193, 70_001] + [600_011] * (len(layout) <= 6)

    def job(world):
        compared = 0
        for number, length in enumerate(lengths):
            for overlapping in (False, True):
                started = []
                for index, (schedule, x, right, in_place) in enumerate(
                    cases(world, length, number)
                ):
                    src = None if x is None else x.copy()
                    dst = src if in_place else None if right is None else np.full_like(right, -1)
                    call = header(1 + index + 100 * (2 * number + overlapping))
                    work = (schedule.start if overlapping else schedule.run)(call, src, dst)
                    started.append((work, x, src, right, dst))
                for work, x, src, right, dst in started[:: -1 if world.rank % 2 else 1]:
                    if overlapping:
                        work.wait()
                    assert np.array_equal(dst, right)
                    assert src is dst or np.array_equal(src, x)
                    compared += 1
        return compared

    with ranks(transport, layout) as (fabrics, run):
        assert list(fabrics[0].transport.host_of) == list(map(layout.index, layout))
        assert run(job) == [20 * len(lengths)] * len(layout)


@pytest.mark.parametrize("layout", ["aa", "aaaa", "abc", "abab", "a" * 9])
def test_no_rank_leaves_a_barrier_before_the_last_has_come(layout):
    def job(world):
        seen = []
        for late in range(world.size):
            time.sleep(0.02 * (world.rank == late))
            arrived[late][world.rank] = True
            world.barrier().run(header(late + 1), None, None)
            seen.append(all(arrived[late]))
        return seen

    arrived = [[False] * len(layout) for _ in layout]
    with ranks("tcp", layout) as (_, run):
        assert np.all(run(job))


def test_little_crosses_the_network_between_hosts():
    def job(world):
        x = np.ones(2**20, np.int64)
        world.allreduce(x.nbytes, SUM).run(header(1), x, x)

    def over_sockets():
        links = [link for f in fabrics for link in f.transport.links.values()]
        sockets = [link.sock for link in links if getattr(link, "sock", None)]
        return sum(map(bytes_received, sockets))

    def bytes_received(sock):
        return int.from_bytes(sock.getsockopt(6, 11, 136)[128:], "little")  # of TCP_INFO

    with ranks("tcp", "abababab") as (fabrics, run):
        before = over_sockets()
        run(job)
        # A flat ring would send 14 times the data, and the least possible is twice.
        assert 2 <= (over_sockets() - before) / 2**23 < 2.01


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_messages_wait_for_their_receives_in_any_order(transport, layout):
    """More than a ring holds, of all sizes around its cells and fragments."""
    sizes = [0, 1, 31, 32, 33, 63, 65, 16383, 16384, 16385, 70_000, 600_000] * 4 + [8] * 600
    data = [np.random.default_rng(size).integers(0, 256, size, np.uint8) for size in sizes]

    def job(world):
        link, peer = fabrics[world.rank].transport, 1 - world.rank
        sends = [
            link.message(peer, len(x), False).start(header(tag + 1), x, None)
            for tag, x in enumerate(data)
        ]
        got = [np.zeros_like(x) for x in data]
        for tag in np.random.default_rng(world.rank).permutation(len(data)):
            link.message(peer, sizes[tag], True).run(header(tag + 1), None, got[tag])
        for send in sends:
            send.wait()
        return all(map(np.array_equal, got, data))

    with ranks(transport, layout) as (fabrics, run):
        assert run(job) == [True, True]


@pytest.mark.parametrize("layout", ["aa", "ab"])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_message_of_another_size_is_an_error_and_overruns_nothing(layout, is_early):
    with ranks("tcp", layout) as ((first, second), _):
        first.transport.message(1, 64, False).run(header(1), np.ones(64, np.uint8), None)
        if is_early:
            first.transport.message(1, 0, False).run(header(2), None, None)
            second.transport.message(0, 0, True).run(header(2), None, None)
        out = np.zeros(64, np.uint8)
        with pytest.raises(LinkBrokenError, match=r"rank 0 failed: .* another size"):
            second.transport.message(0, 8, True).run(header(1), None, out)
        assert not out.any()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_closing_ends_the_waits_of_all_threads(transport, layout):
    with ranks(transport, layout) as ((first, _), _), ThreadPoolExecutor(3) as pool:
        receive = first.transport.message(1, 8, True)
        works = [receive.start(header(tag), None, np.zeros(1)) for tag in (1, 2, 3)]
        waits = [pool.submit(work.wait) for work in works]
        until(lambda: all(wait.running() for wait in waits))
        time.sleep(0.05)
        first.close()
        assert [type(wait.exception(DEADLINE)) for wait in waits] == [LinkBrokenError] * 3
        with pytest.raises(LinkBrokenError, match="closed"):
            receive.run(header(4), None, np.zeros(1))


def test_memory_that_a_peer_cannot_read_goes_through_the_ring():
    def job(world):
        mine, both = np.frombuffer(fresh[world.rank], np.uint8), np.zeros(2**21, np.uint8)
        mine[:] = world.rank + 1
        for tag in (1, 2):
            world.allgather([2**20] * 2).run(header(tag), mine, both)
        return np.unique_counts(both).counts.tolist(), both[0], both[-1]

    with ranks("tcp", "aa") as (fabrics, run):
        # A child has the segments, but not what is mapped after its birth.
        if not (child := os.fork()):
            time.sleep(DEADLINE)
            os._exit(0)
        try:
            for own, peer in (fabrics, fabrics[::-1]):
                address = peer._segment.address
                own.transport.links[peer.rank].probe_single_copy(
                    child, address, ctypes.string_at(address, 16)
                )
            fresh = [mmap.mmap(-1, 2**20) for _ in fabrics]
            assert run(job) == [([2**20] * 2, 1, 2)] * 2
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def test_a_full_ring_clears_without_any_rank_being_idle():
    def job(world):
        link, large, x = fabrics[world.rank].transport, np.ones(2**21, np.uint8), np.ones(1, int)
        # Without the background thread, nothing drains the rings after a pause.
        link.engine.on_thread_start = over.wait
        link.message(1 - world.rank, len(large), False).start(header(1), large, None)
        until(world.allreduce(8, SUM).start(header(2), x, x).test, seconds=20)
        return x[0]

    over = threading.Event()
    with ranks("tcp", "aa") as (fabrics, run):
        try:
            assert run(job) == [2, 2]
        finally:
            over.set()
