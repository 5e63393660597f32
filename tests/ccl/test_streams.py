"""A call is ordered after the work that made its input and before the work that uses its result.

Each test runs on the stand-in and on a real GPU. Rank 1 is always late, so that rank 0's call is
still under way when it returns.
"""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache

import pytest

from ccl_session import Comms, UnsupportedOpError, wait_any
from tests.conftest import backend_options
from tests.helpers import Flag, until

DELAY = 0.1
FORMS = pytest.mark.parametrize("form", ["allreduce", "iallreduce"])
_SLOW_COPY = """
extern "C" __global__ void slow_copy(float* target, const float* source, int n, long long ns) {
    long long start, time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)); while (time - start < ns);
    for (int i = 0; i < n; i++) target[i] = ((volatile const float*)source)[i];
}
"""


@cache
def _slow_kernel(cupy):
    return cupy.RawKernel(_SLOW_COPY, "slow_copy")


def copy_slowly(cupy, target, source, seconds=DELAY):
    """Queue a long computation on CuPy's current stream."""
    if hasattr(cupy.cuda, "copy_slowly"):
        cupy.cuda.copy_slowly(target, source, seconds)
    else:
        terms = cupy.int32(source.size), cupy.int64(seconds * 1e9)
        _slow_kernel(cupy)((1,), (1,), (target, source, *terms))


def prepared(handle, *values):
    """Return an array for each value. Nothing is left to compile or load, which would wait."""
    cupy = handle.xp
    arrays = [cupy.full(4, value, "float32") for value in values]
    copy_slowly(cupy, arrays[0], arrays[0], 0)
    handle.world.allreduce(arrays[0].copy())
    cupy.cuda.Device().synchronize()
    handle.world.barrier()
    return arrays


def late(handle):
    time.sleep(3 * DELAY * handle.rank)


def call(handle, form, *args, **kwargs):
    late(handle)
    result = getattr(handle.world, form)(*args, **kwargs)
    return result.wait() if form.startswith("i") else result


class WithInterface:
    """An array of a library that works on one stream, and says so."""

    def __init__(self, array, stream):
        self.array, self._stream = array, stream
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (array.data.ptr, False),
            "version": 3,
            "stream": stream.ptr,
        }


class WithDlpack:
    """An array of a library that works on one stream, and does not say which."""

    def __init__(self, array, stream):
        self.array, self._stream = array, stream

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self._stream:
            return self.array.__dlpack__(**options)


@contextmanager
def library(cupy, name):
    """Give the library's stream, as CuPy knows it, and a way to make its arrays."""
    if name in ("torch", "torch and cupy"):
        import torch

        stream = torch.cuda.Stream()
        in_cupy = cupy.cuda.Stream.from_external(stream)
        with torch.cuda.stream(stream), nullcontext() if name == "torch" else in_cupy:
            yield in_cupy, torch.from_dlpack
    elif name in ("cupy", "per-thread"):
        stream = cupy.cuda.Stream(non_blocking=True) if name == "cupy" else cupy.cuda.Stream.ptds
        with stream:
            yield stream, lambda array: array
    else:
        stream = cupy.cuda.Stream(non_blocking=True)
        kind = WithInterface if name == "interface" else WithDlpack
        yield stream, lambda array: kind(array, stream)


LIBRARIES = pytest.mark.parametrize(
    "name", ["cupy", "per-thread", "torch", "torch and cupy", "interface", "dlpack"]
)


@FORMS
@LIBRARIES
def test_in_place_on_the_arrays_own_stream(pair, name, form):
    def job(handle):
        x, fresh, seen = prepared(handle, 0, handle.rank + 1, 0)
        with library(handle.xp, name) as (stream, wrap):
            theirs = wrap(x)
            with stream:
                copy_slowly(handle.xp, x, fresh)
            call(handle, form, theirs, out=theirs)
            with stream:
                copy_slowly(handle.xp, seen, x, 0)
        handle.xp.cuda.Device().synchronize()
        return seen.tolist()

    assert pair.run(job) == [[3] * 4] * 2


@pytest.mark.parametrize("form", ["allreduce", "iallgatherv", "gatherv"])
@LIBRARIES
def test_an_input_is_read_before_its_library_overwrites_it(pair, name, form):
    def job(handle):
        x, zeros = prepared(handle, handle.rank + 1, 0)
        with library(handle.xp, name) as (stream, wrap):
            theirs = wrap(x)
            # This keeps the call from reading its input for a while.
            blocker = handle.world.iallreduce(zeros.copy()) if handle.rank == 0 else None
            late(handle)
            blocker = blocker or handle.world.iallreduce(zeros.copy())
            options = {"counts": [4, 4], "root": 1} if form == "gatherv" else {}
            result = call(handle, form, theirs, **options)
            with stream:
                copy_slowly(handle.xp, x, zeros, 0)
            handle.xp.cuda.Device().synchronize()
            return result if result is None else result.tolist()

    joined = [1] * 4 + [2] * 4
    expected = {"allreduce": [[3] * 4] * 2, "iallgatherv": [joined] * 2, "gatherv": [None, joined]}
    assert pair.run(job) == expected[form]


@FORMS
def test_a_new_tensor_belongs_to_torchs_stream(pair, form):
    def job(handle):
        cupy = handle.xp
        x, seen, other = prepared(handle, handle.rank + 1, 0, 9)
        with library(cupy, "torch") as (stream, wrap):
            result = call(handle, form, wrap(x))
            cupy.cuda.Device().synchronize()
            time.sleep(DELAY)  # The call lets go of its buffers.
            with stream:
                copy_slowly(cupy, seen, cupy.from_dlpack(result))
        del result
        for reused in [cupy.empty(16, "uint8").view("float32") for _ in range(8)]:
            copy_slowly(cupy, reused, other, 0)
        cupy.cuda.Device().synchronize()
        return seen.tolist()

    assert pair.run(job) == [[3] * 4] * 2


def test_tensors_on_cupys_stream_may_overlap_be_strided_or_differ_from_the_other_ranks(pair):
    def job(handle):
        cupy, world, first = handle.xp, handle.world, 8 * handle.rank
        # One rank's tensors take the short cut, and the other's are staged.
        with library(cupy, "torch" if handle.rank else "torch and cupy") as (stream, wrap):
            with stream:
                a, b, c, d = (cupy.asarray(range(first, first + 8), "int32") for _ in range(4))
            out = wrap(a[2:6])
            assert world.allreduce(wrap(a[:4]), out=out) is out
            world.allreduce(wrap(b[::2]), out=wrap(b[4:]))
            world.allgather(wrap(c[:4]), out=wrap(c))
            world.broadcast(None, root=1, out=wrap(d))
            with pytest.raises(TypeError, match="int32"):
                world.allreduce(wrap(a), out=wrap(a.view("float32")))
        cupy.cuda.Device().synchronize()
        return a[2:6].tolist(), b[4:].tolist(), c.tolist(), d.tolist()

    expected = [8, 10, 12, 14], [8, 12, 16, 20], [0, 1, 2, 3, 8, 9, 10, 11], [*range(8, 16)]
    assert pair.run(job) == [expected] * 2


def test_a_late_result_is_not_reused_while_the_job_reads_it(pair):
    def job(handle):
        cupy, world = handle.xp, handle.world
        x, y = prepared(handle, 1, 2)
        seen = cupy.zeros(8, "float32")
        first = world.iallgatherv(x).wait()
        late(handle)
        second = world.iallgatherv(y)  # It allocates its result once rank 1 has come.
        copy_slowly(cupy, seen, first, 6 * DELAY)
        del first
        return second.wait().tolist(), seen.tolist()

    assert pair.run(job) == [([2] * 8, [1] * 8)] * 2


def test_a_started_call_holds_its_buffers_until_it_is_complete(pair):
    def job(handle):
        cupy = handle.xp
        x, out, nines = prepared(handle, handle.rank + 1, 0, 9)
        temporary = cupy.empty(4, "float32")
        copy_slowly(cupy, temporary, x, 0)
        blocker = handle.world.iallreduce(x) if handle.rank == 0 else None
        late(handle)
        blocker = blocker or handle.world.iallreduce(x)
        request = handle.world.iallreduce(temporary, out=out)
        is_held = weakref.ref(temporary)
        del temporary
        copy_slowly(cupy, cupy.empty(4, "float32"), nines, 0)
        total = request.wait().tolist()
        until(lambda: is_held() is None, 10)
        return total

    assert pair.run(job) == [[3] * 4] * 2


def test_a_request_outlives_the_stream_that_it_was_started_on(pair):
    def job(handle):
        (x,) = prepared(handle, handle.rank + 1)
        late(handle)
        with handle.xp.cuda.Stream(non_blocking=True):
            requests = [handle.world.iallreduce(x[::2]), handle.world.iallgatherv(x[:1])]
        return [request.wait().tolist() for request in requests]

    assert pair.run(job) == [[[3, 3], [1, 2]]] * 2


def test_a_result_may_be_collected_together_with_its_stream(pair):
    def job(handle):
        (x,) = prepared(handle, handle.rank + 1)
        with handle.xp.cuda.Stream(non_blocking=True):
            # The memory, since the collector cannot see through the stand-in's arrays.
            cycle = [handle.world.iallgatherv(x).wait().data]
        cycle.append(cycle)
        handle.xp.cuda.Device().synchronize()
        time.sleep(DELAY)  # The call lets go of its buffers.
        del cycle
        gc.collect()
        return handle.world.iallgatherv(x).wait().tolist()

    assert pair.run(job) == [[1] * 4 + [2] * 4] * 2


def test_starting_waits_for_no_peer_and_holds_up_no_computation(pair, tmp_path):
    computed = Flag(tmp_path, "computed")

    def job(handle):
        x, seen = prepared(handle, handle.rank + 1, 0)
        handle.world.iallgatherv(x).wait()
        if handle.rank == 1:
            computed.wait()
        requests = [handle.world.iallgatherv(x), *(handle.world.iallreduce(x) for _ in range(100))]
        requests.append(handle.world.ibarrier())
        if handle.rank == 0:
            time.sleep(DELAY)
            copy_slowly(handle.xp, seen, x, 0)
            assert seen.tolist() == [1] * 4
            assert not any(request.test() for request in requests)
            computed.set()
        until(requests[-1].test)  # They advance while nobody waits for them.
        assert all(request.test() for request in requests)
        return [request.wait().tolist() for request in requests[-2::-1]]

    assert pair.run(job) == [[[3] * 4] * 100 + [[1] * 4 + [2] * 4]] * 2


def test_calls_of_several_threads_are_launched_as_they_were_made(pair):
    def job(handle):
        world, arrays = handle.world, prepared(handle, *range(60))
        late(handle)
        requests = []
        with ThreadPoolExecutor(3) as pool:
            for i, x in enumerate(arrays):
                form = [world.iallreduce, world.iallgatherv, handle.col.iallreduce][i % 3]
                if i == 50:  # A blocking call takes its place behind them.
                    requests.append(pool.submit(world.allreduce, x).result())
                else:
                    requests.append(pool.submit(form, x).result())
        results = [r if i == 50 else r.wait() for i, r in enumerate(requests)]
        return [result.tolist()[0] for result in results]

    assert pair.run(job) == [[i if i % 3 == 1 else 2 * i for i in range(60)]] * 2


def test_capture_is_refused_before_anything_is_recorded(pair):
    def job(handle):
        world, stream = handle.world, handle.xp.cuda.Stream(non_blocking=True)
        (x,) = prepared(handle, 1)
        calls = [
            lambda: world.allreduce(x, out=x),
            lambda: world.iallreduce(x[::2]),
            lambda: world.allreduce(1.5),
            lambda: world.allgatherv(x),
            lambda: world.allgather_object(None),
            world.barrier,
        ]
        if handle.rank == 0:  # The other rank would notice a call that was counted.
            with stream:
                stream.begin_capture()
                for refused in calls:
                    with pytest.raises(UnsupportedOpError, match="captured in a CUDA graph"):
                        refused()
                stream.end_capture()
            for name in ("torch", "torch and cupy", "interface"):
                with library(handle.xp, name) as (stream, wrap):
                    theirs = wrap(x)
                    stream.begin_capture()
                    with pytest.raises(UnsupportedOpError, match="captured in a CUDA graph"):
                        world.allreduce(theirs)
                    with pytest.raises(UnsupportedOpError, match="captured in a CUDA graph"):
                        world.allreduce(theirs, out=theirs)
                    stream.end_capture()
        return world.allreduce(x).tolist()

    rebuilds = pair.stats()[0]["rebuilds"]
    assert pair.run(job) == [[2] * 4] * 2
    assert pair.stats()[0]["rebuilds"] == rebuilds


@pytest.mark.parametrize("name", ["cupy", "torch", "interface"])
def test_a_request_is_not_waited_for_during_a_capture(pair, name):
    def job(handle):
        (x,) = prepared(handle, 1)
        with library(handle.xp, name) as (stream, wrap):
            theirs = wrap(x)
            complete = handle.world.iallreduce(theirs, out=theirs)
            complete.wait()
            request = handle.world.iallreduce(theirs, out=theirs)
            stream.begin_capture()
            for refused in (request.wait, request.test, lambda: wait_any([request])):
                with pytest.raises(UnsupportedOpError, match="captured in a CUDA graph"):
                    refused()
            assert complete.test()
            assert complete.wait() is theirs
            stream.end_capture()
            assert wait_any([request])[1] is theirs
        handle.xp.cuda.Device().synchronize()
        return x.tolist()

    rebuilds = pair.stats()[0]["rebuilds"]
    assert pair.run(job) == [[4] * 4] * 2
    assert pair.stats()[0]["rebuilds"] == rebuilds


@pytest.mark.gpu
def test_a_graph_can_be_captured_while_a_call_is_in_flight(session):
    def job(handle):
        cuda, stream = handle.xp.cuda, handle.xp.cuda.Stream(non_blocking=True)
        x, y, seen = prepared(handle, 1, 5, 0)
        late(handle)
        request = handle.world.iallreduce(x)
        with stream:
            stream.begin_capture(cuda.runtime.streamCaptureModeGlobal)
            copy_slowly(handle.xp, seen, y, 0)
            time.sleep(DELAY)  # Meanwhile the call's event is polled.
            graph = stream.end_capture()
        total = request.wait().tolist()
        graph.launch()
        return total, seen.tolist()

    assert session(2, 1, "gpu").run(job) == [([2] * 4, [5] * 4)] * 2


@pytest.mark.gpu
def test_tagged_messages_of_gpu_arrays_advance_while_the_job_does_not_call(client):
    def job(handle):
        x, other = handle.xp.full(1 << 22, handle.rank + 1, "int32"), 1 - handle.rank
        out = handle.xp.zeros_like(x)
        handle.world.isend(x, other), handle.world.irecv(out, other)
        return until(lambda: bool((out == other + 1).all()), 10)

    with Comms(client, comms_p2p=True, **backend_options("gpu")).init([0, 1]) as comms:
        assert comms.run(job) == [True] * 2
