"""What the conformance suite does not vary: spellings, scalars, odd buffers, splits, misuse."""

import array
import ctypes
import math
import operator
import os
import subprocess
import sys
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from ccl_session import Comms, ReduceOp, UnsupportedOpError, selftest
from tests.ccl.jobs import state_of
from tests.conftest import ALL_BACKENDS, HOST_BACKENDS, backend_options
from tests.helpers import assert_works, created, host


@pytest.fixture(params=ALL_BACKENDS)
def comms(request, session):
    return session(1, 3, request.param)


def on_every_rank(comms, job, *args):
    """Runs a job that asserts, and makes sure that it ran to its end."""
    assert comms.run(lambda handle: job(handle, *args) or handle.rank) == list(range(comms.size))


def test_spellings(comms):
    spellings = {
        18: ["sum", "SUM", ReduceOp.SUM, operator.add, np.add, sum],
        162: ["prod", ReduceOp.PROD, operator.mul, np.multiply, math.prod],
        3: ["min", ReduceOp.MIN, min, np.fmin, np.minimum],
        9: ["max", ReduceOp.MAX, max, np.fmax, np.maximum],
        6: ["avg", "Avg", "mean", ReduceOp.AVG, np.mean],
        0: ["band", ReduceOp.BAND, operator.and_, np.bitwise_and],
        15: ["bor", ReduceOp.BOR, operator.or_, np.bitwise_or],
        12: ["bxor", ReduceOp.BXOR, operator.xor, np.bitwise_xor],
        36: [ReduceOp.premul_sum(2)],
    }

    def job(handle):
        x = handle.xp.asarray([3 * handle.rank + 3])
        for expected, ops in spellings.items():
            for op in ops * 2:
                assert int(handle.world.allreduce(x, op, emulate=True)[0]) == expected, op

    on_every_rank(comms, job)


@pytest.mark.gpu
def test_emulation_once_does_not_admit_bitwise_operations_later(session):
    def job(handle):
        x = handle.xp.ones(2, "int32")
        handle.world.allreduce(x, "bor", emulate=True)
        with pytest.raises(UnsupportedOpError, match="emulate=True"):
            handle.world.allreduce(x, "bor")

    on_every_rank(session(1, 3, "gpu"), job)


@pytest.mark.slow
def test_a_type_of_ml_dtypes_can_be_named_before_it_is_imported():
    script = (
        "from ccl_session.collectives.dtypes import family, parse_dtype; "
        "print(parse_dtype('e5m2'), family(parse_dtype('bfloat16')))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [
        b"float8_e5m2",
        b"float",
    ]


def test_scalars_come_back_as_scalars(comms):
    def job(handle):
        world, rank = handle.world, handle.rank
        for value, total in [(rank, 3), (rank / 2, 1.5), (rank * 1j, 3j), (rank == 1, True)]:
            result = world.allreduce(value)
            assert (type(result), result) == (type(total), total)
        assert repr(world.allreduce(np.float32(rank))) == repr(np.float32(3))
        assert world.allreduce(-rank // 2, "avg") == 0
        assert world.broadcast(2.5 if rank == 1 else None, 1) == 2.5
        assert world.reduce(1, root=2) == (3 if rank == 2 else None)
        assert world.allgather(rank).tolist() == [0, 1, 2]
        zero_d = world.allreduce(handle.xp.asarray(rank))
        assert (type(zero_d), zero_d.shape, int(zero_d)) == (handle.xp.ndarray, (), 3)

    on_every_rank(comms, job)


def test_scalars_have_the_same_bits_on_every_rank(comms):
    def job(handle):
        random, world = np.random.default_rng(handle.rank), handle.world
        products = [
            world.allreduce(complex(*random.normal(size=2)), "prod", emulate=True)
            for _ in range(30)
        ]
        zeros = [world.allreduce(random.choice([0.0, -0.0]), op) for op in ["min", "max"] * 10]
        return repr([products, zeros])

    assert len(set(comms.run(job))) == 1


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OnlyCudaInterface:
    def __init__(self, inner):
        self.inner, self.__cuda_array_interface__ = inner, inner.__cuda_array_interface__


def test_kinds_of_buffer(comms):
    def job(handle):
        world, rank, xp = handle.world, handle.rank, handle.xp
        for wrap in [OnlyDLPack] if xp is np else [OnlyDLPack, OnlyCudaInterface]:
            x, out = xp.arange(4.0) + rank, xp.zeros(2)
            world.allreduce(wrap(x[::2]), out=wrap(out))
            assert out.tolist() == [3, 9]
        assert world.allreduce(array.array("i", [rank, 1])).tolist() == [3, 3]
        swapped = world.allreduce(np.array([rank, 256], ">i4"))
        assert (swapped.dtype.str, swapped.tolist()) == (">i4", [3, 768])
        unaligned = np.frombuffer(bytearray(17), np.float64, offset=1)
        unaligned += rank
        for _ in range(2):
            assert world.allreduce(unaligned).tolist() == [3, 3]
        words = world.allgather(np.array([f"rank {rank}"]))
        assert words.tolist() == ["rank 0", "rank 1", "rank 2"]
        days = world.allgather(np.array([rank], "datetime64[D]"))
        assert str(days[2]) == "1970-01-03"
        half = world.allreduce(xp.asarray(np.array([rank, 0.5], ml_dtypes.bfloat16)))
        assert host(half).astype(float).tolist() == [3, 1.5]
        bytes_of_one = xp.asarray(np.array([0x38], np.uint8))
        assert world.allreduce(bytes_of_one, dtype="e4m3fn").tolist() == [0x44]
        assert world.allreduce(bytes_of_one).tolist() == [3 * 0x38]

    on_every_rank(comms, job)


def test_out_may_overlap_x(comms):
    def job(handle):
        world, rank, xp = handle.world, handle.rank, handle.xp
        size = 300_000
        line = xp.arange(size + 1)
        world.allreduce(line[:-1], out=line[1:])
        assert bool((line[1:] == 3 * xp.arange(size)).all())
        x = xp.arange(3) + 10 * rank
        assert world.alltoall(x, out=x).tolist() == [rank, 10 + rank, 20 + rank]
        assert world.allgather(x[rank : rank + 1], out=x).tolist() == [0, 11, 22]
        x = xp.full(size, rank)
        assert (
            int(world.sendrecv(x, (rank + 1) % 3, x, (rank - 1) % 3).sum()) == (rank - 1) % 3 * size
        )
        assert world.broadcast(None, 2, out=xp.full(2, rank)).tolist() == [2, 2]

    on_every_rank(comms, job)


def test_repeats_give_what_first_calls_give(comms):
    def job(handle):
        xp, world, size = handle.xp, handle.world, handle.size
        counts, wrong = [rank % 3 for rank in range(size)], []
        calls = {
            "allreduce": (lambda x, out: world.allreduce(x, "max", out=out), size),
            "allgather": (lambda x, out: world.allgather(x, out=out), size),
            "allgatherv": (lambda x, out: world.allgatherv(x, counts, out=out), handle.rank % 3),
            "reduce_scatter": (lambda x, out: world.reduce_scatter(x, out=out), size),
            "scatterv": (lambda x, out: world.reduce_scatterv(x, counts, out=out), sum(counts)),
            "alltoall": (lambda x, out: world.alltoall(x, out=out), size),
            "broadcast": (lambda x, out: world.broadcast(x, size - 1, out=out), size),
        }
        for name, (call, rows) in calls.items():
            values = np.arange(2.0 * rows).reshape(rows, 2) + 100 * handle.rank
            expected = call(values.copy(order="F"), None)
            for kind in ["new", "new", "other", "strided", "overlapping", "same", "same"]:
                space = xp.zeros((len(expected) + rows + 1, 2))
                x = space[:rows]
                x[:] = xp.asarray(values)
                out = {
                    "other": xp.zeros(expected.shape),
                    "strided": xp.zeros((len(expected), 4))[:, ::2],
                    "overlapping": space[1 : len(expected) + 1],
                    "same": x if x.shape == expected.shape else None,
                }.get(kind)
                result = call(x, out)
                if host(result).tolist() != expected.tolist() or not (out is None or out is result):
                    wrong.append((name, kind))
        x = xp.ones(size)
        world.allreduce(x)
        with pytest.raises(TypeError, match="out has dtype"):
            world.allreduce(x, out=xp.ones(size, "int64"))
        with pytest.raises(TypeError, match="op must be"):
            world.allreduce(x, [])
        return wrong

    assert comms.run(job) == [[]] * comms.size


def test_misuse_is_refused_before_anything_is_sent(comms):
    def job(handle):
        world, x = handle.world, handle.xp.ones(6, "float32")
        world.allreduce(x)
        frozen = np.ones(6, "float32")
        frozen.flags.writeable = False
        misuses = [
            (ValueError, "op='summ' is not a known", lambda: world.allreduce(x, "summ")),
            (ValueError, "not a known operation", lambda: world.allreduce(x, lambda a, b: a)),
            (TypeError, "op must be", lambda: world.allreduce(x, 0)),
            (TypeError, "op must be", lambda: world.allreduce(x, None)),
            (UnsupportedOpError, "skips NaN", lambda: world.allreduce(x, np.maximum)),
            (UnsupportedOpError, "not a number", lambda: world.allreduce(np.array(["a"]))),
            (ValueError, "factor=0.5", lambda: world.allreduce(1, ReduceOp.premul_sum(0.5))),
            (ValueError, r"factor=1e\+60", lambda: world.allreduce(x, ReduceOp.premul_sum(1e60))),
            (ValueError, "root=3 is not a rank", lambda: world.reduce(x, root=3)),
            (ValueError, "dest=-1", lambda: world.send(x, -1)),
            (ValueError, "wait for itself", lambda: world.send(x, world.rank)),
            (TypeError, "root must be an integer", lambda: world.gather(x, 0.0)),
            (ValueError, r"out has shape \(5,\).*\(6,\)", lambda: world.allreduce(x, out=x[:5])),
            (
                TypeError,
                "out has dtype float64.*float32",
                lambda: world.allreduce(x, out=np.ones(6)),
            ),
            (ValueError, "out is read-only", lambda: world.allreduce(frozen, out=frozen)),
            (TypeError, "out must be an array", lambda: world.allreduce(1, out=2)),
            (ValueError, "5 rows, which 3 ranks", lambda: world.alltoall(x[:5])),
            (ValueError, "x is a scalar", lambda: world.reduce_scatter(1.0)),
            (ValueError, "2 entries for 3", lambda: world.alltoallv(x, [3, 3])),
            (ValueError, "add up to 3, but x has 6", lambda: world.reduce_scatterv(x, [1, 1, 1])),
            (ValueError, "negative", lambda: world.alltoallv(x, [7, -1, 0])),
            (TypeError, "sequence of integers", lambda: world.alltoallv(x, [2.0, 2.0, 2.0])),
            (ValueError, "is 1, but x has 6", lambda: world.allgatherv(x, [1, 1, 1])),
            (TypeError, "not list", lambda: world.allreduce([1, 2])),
            (TypeError, "dtype object", lambda: world.allgather(np.array([None]))),
            (TypeError, "masked", lambda: world.allreduce(np.ma.ones(2))),
            (ValueError, "does not fit int64", lambda: world.allreduce(2**70)),
            (
                TypeError,
                "uint8 holds, but x has dtype float32",
                lambda: world.allreduce(x, dtype="e5m2"),
            ),
        ]
        for error, message, misuse in misuses:
            with pytest.raises(error, match=message):
                misuse()
        assert world.allreduce(x).tolist() == [3] * 6

    before = created(comms)
    on_every_rank(comms, job)
    assert created(comms) == before


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_splits_are_cached_on_the_whole_table(session, backend):
    comms = session(4, 1, backend)

    def members(handle, colors, keys):
        part = handle.world.split(colors[handle.rank], keys[handle.rank])
        return part and (part.ranks, part.allgather(handle.rank).tolist(), part.split(0).size)

    def split(colors, keys=(0, 0, 0, 0)):
        before = created(comms)
        results = comms.run(members, colors, keys)
        assert all(r is None or (r[0] == r[1] and len(r[0]) == r[2]) for r in results)
        return [r and r[0] for r in results], [
            b - a for a, b in zip(before, created(comms), strict=True)
        ]

    assert split([0, False, True, 1]) == ([[0, 1], [0, 1], [2, 3], [2, 3]], [2] * 4)
    assert split([0, 0, 1, 1])[1] == [0] * 4
    # Ranks 0, 1 and 3 pass what they passed before, yet their groups differ.
    assert split([0, 0, 0, 1]) == ([[0, 1, 2]] * 3 + [[3]], [2] * 4)
    assert split([7, None, 7, 7], [2, 0, 1, 1]) == (
        [[2, 3, 0], None, [2, 3, 0], [2, 3, 0]],
        [2, 0, 2, 2],
    )


@pytest.mark.cluster
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_tagged_messages_pass_each_other_and_collectives(session, backend):
    def job(handle):
        world, rank = handle.world, handle.rank
        after, before = (rank + 1) % 3, (rank - 1) % 3
        large = [np.full(2_000_000, rank + tag, np.int32) for tag in range(2)]
        sends = [world.isend(x, after, tag) for tag, x in enumerate(large)]
        world.barrier()
        for tag in (1, 0):
            out = np.empty_like(large[0])
            request = world.irecv(out, before, tag)
            while not request.test():
                pass
            assert (out == before + tag).all()
        world.isend(np.array([rank]), rank, 2**70)
        assert world.irecv(np.empty(1, int), rank, 2**70).wait().tolist() == [rank]
        assert [send.wait() for send in sends] == [None, None]
        assert world.native_handle is None

    on_every_rank(session(1, 3, backend), job)


@pytest.mark.gpu
def test_gpu_extras(client, session):
    def job(handle):
        import cupy

        library, count = ctypes.CDLL(handle._context.fabric.driver.library.path), ctypes.c_int()
        library.ncclCommCount(ctypes.c_void_p(handle.row.native_handle), ctypes.byref(count))
        assert count.value == handle.row.size
        # Work before and after a call is ordered with it, on whichever stream is current.
        totals = []
        for stream in handle.streams:
            with stream:
                x = cupy.ones((2000, 2000), "float32")
                totals.append(handle.world.allreduce(x @ x).max())
        for stream in handle.streams:
            stream.synchronize()
        assert [float(total) for total in totals] == [2000 * handle.size] * 2

    options = {"comms_p2p": True, "streams_per_handle": 2, "check": True}
    with Comms(client, **options, **backend_options("gpu")).init([0, 1]) as comms:
        assert (comms.nccl_initialized, comms.ucx_initialized) == (True, True)
        on_every_rank(comms, job)
        (outcome,) = selftest.run(comms, communicators=["world"], dtypes=["float32"], width=70_000)
        assert outcome.failures == []
        assert comms.stats()[0]["calls"]["world"]["irecv"]["calls"] == 2
    with pytest.raises(UnsupportedOpError, match="comms_p2p=True"):
        session(1, 3, "gpu").run(lambda handle: handle.world.isend(1, 0))


@pytest.mark.gpu
def test_a_failure_frees_foreign_code_that_uses_the_native_handle(client):
    def job(handle):
        import cupy

        library, x = handle._context.fabric.driver.library, cupy.ones(4)
        if handle.rank == 1:
            time.sleep(0.3)
            raise KeyError
        comm = handle.world.native_handle
        library.api.ncclAllReduce(x.data.ptr, x.data.ptr, 4, 8, 0, comm, 0)
        while state_of(library, comm) == 7:
            pass
        x.get()
        handle.state["polled after the failure"] = state_of(library, comm)

    with Comms(client, timeout=20, **backend_options("gpu")).init([0, 1]) as comms:
        with pytest.raises(KeyError):
            comms.run(job)
        assert_works(comms)
        assert comms.run(lambda handle: len(handle.state)) == [1, 0]


@pytest.mark.cluster
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_a_long_wait_burns_no_core(session, backend):
    def job(handle):
        time.sleep(handle.rank * 0.6)
        start = time.thread_time()
        handle.world.barrier()
        return time.thread_time() - start

    assert session(2, 1, backend).run(job)[0] < 0.2


@pytest.mark.cluster  # tracemalloc sees the whole process.
@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_in_place_needs_little_memory(session, backend, op):
    def job(handle):
        x = np.full(2**24, 3, np.float32)
        tracemalloc.start()
        try:
            handle.world.allreduce(x, op, out=x)
            return tracemalloc.get_traced_memory()[1], x.min(), x.max()
        finally:
            tracemalloc.stop()

    for peak, *values in session(1, 3, backend).run(job):
        assert values == [9 if op == "sum" else 3] * 2
        assert peak < 2**24


@pytest.mark.cluster
@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_more_than_two_to_the_31_elements(session, backend):
    if backend != "gpu" and not os.environ.get("CCL_SESSION_TEST_LARGE"):
        pytest.skip("takes 9 GB of memory; set CCL_SESSION_TEST_LARGE=1")
    size, marks = 2**31 + 1001, [0, 2**31 - 1, 2**31, -1]

    def job(handle):
        world, x = handle.world, handle.xp.full(size, handle.rank + 1, "int8")
        for place, mark in enumerate(marks):
            x[mark] = place * (handle.rank + 5)

        def assert_holds(rest, factor):
            assert [int(x[mark]) for mark in marks] == [place * factor for place in range(4)]
            pieces = (x[start : start + 2**28] for start in range(0, size, 2**28))
            assert sum(int((piece != rest).sum()) for piece in pieces) == 4

        world.sendrecv(x, 1 - handle.rank, x, 1 - handle.rank)
        assert_holds(2 - handle.rank, 6 - handle.rank)
        world.allreduce(x, out=x)
        assert_holds(3, 11)
        x *= handle.rank
        world.broadcast(x, 1, out=x)
        assert_holds(3, 11)

    on_every_rank(session(2, 1, backend), job)
