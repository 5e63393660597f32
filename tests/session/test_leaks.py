"""Long use leaves threads, descriptors, memory and scheduler state level."""

import gc
import os
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from ccl_session import CollectiveMismatchError, Comms
from tests.conftest import backend_options
from tests.helpers import assert_nothing_left, sums, until

FULL = bool(os.environ.get("CCL_SESSION_TEST_LARGE"))
MEBIBYTE = 2**20


def gpu_memory():
    """This process's if the driver tells, else the whole GPU's."""
    if "cupy" not in sys.modules:
        return 0
    # This comes first as it makes a context, without which the driver doesn't list the process.
    free, total = sys.modules["cupy"].cuda.runtime.memGetInfo()
    with suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return next(user.usedGpuMemory for user in users if user.pid == os.getpid())
    return total - free


def gauges():
    gc.collect()
    process, gpu = psutil.Process(), gpu_memory()
    kinds = Counter(map(type, gc.get_objects()))
    ours = sum(n for kind, n in kinds.items() if str(kind.__module__).startswith("ccl_session."))
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "memory": process.memory_info().rss,
        "gpu memory": gpu,
        "objects": ours,
    }


def all_gauges(client):
    return client.run(gauges) | {"client and scheduler": gauges()}


def assert_level(client, before):
    # Dask's own pools of connections and threads breathe a little.
    slack = {"threads": 3, "descriptors": 8, "memory": 40 * MEBIBYTE, "gpu memory": 8 * MEBIBYTE}
    growth = {
        (process, name): value - before[process][name]
        for process, values in all_gauges(client).items()
        for name, value in values.items()
    }
    print(growth)
    # A fall means that another process has moved the whole GPU's gauge, which could hide a leak.
    growth |= {key: abs(grown) for key, grown in growth.items() if key[1] == "gpu memory"}
    assert {key: grown for key, grown in growth.items() if grown > slack.get(key[1], 20)} == {}


def fill(handle):
    handle.state["data"] = handle.xp.ones(MEBIBYTE)
    return sums(handle)


def fail(handle):
    return 1 / handle.rank and sums(handle)


def one_round(client, backend, number):
    with Comms(client, **backend_options(backend)) as comms:
        client.gather(comms.submit(fill)) if number % 2 else comms.run(fill)
        if number % 5 == 0:
            # Not result(): Dask keeps for ever the frames through which that raises.
            assert isinstance(comms.submit(fail)[0].exception(), ZeroDivisionError)
            comms.run(sums)
        elif number % 20 == 1:
            with pytest.raises(CollectiveMismatchError):
                comms.run(lambda handle: handle.rank and sums(handle))
    if number % 10 == 3:
        with pytest.raises(ValueError, match="interface"):
            Comms(client, interface="nonesuch0", **backend_options(backend)).init()


@pytest.mark.timeout(900)
def test_many_sessions(bare, backend):
    rounds = 200 if FULL else 40
    for number in range(6):
        one_round(bare, backend, number)
    assert_nothing_left(bare)
    before, tasks = all_gauges(bare), set(bare.cluster.scheduler.tasks)
    for number in range(rounds):
        one_round(bare, backend, number)
    assert_nothing_left(bare)
    assert_level(bare, before)
    until(lambda: set(bare.cluster.scheduler.tasks) <= tasks)


@pytest.mark.timeout(900)
def test_many_jobs(bare, start, backend):
    comms = start(backend, [0, 1])

    def give(jobs):
        for number in range(jobs):
            comms.run(sums) if number % 50 else bare.gather(comms.submit(sums))

    comms.run(lambda handle: [sums(handle) for _ in range(700)])  # Fills the record of calls.
    give(60)
    before = all_gauges(bare)
    give(10_000 if FULL else 1000)
    assert_level(bare, before)
