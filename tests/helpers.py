"""Small things that tests and their jobs share."""

import gc
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from ccl_session.session.messages import PLUGIN_NAME

#: Far beyond what anything should take: tests assert outcomes, not speed.
DEADLINE = 60
#: With Dask's defaults, every idle cluster takes a tenth of a core.
LITTLE_MONITORING = {
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "2s",
    "distributed.admin.tick.cycle": "10s",
    "distributed.worker.profile.enabled": False,
}


def until(condition, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"still false after {seconds} s: {condition}"
        time.sleep(0.01)
    return result


class Flag:
    """A file by which a test and its jobs signal each other."""

    def __init__(self, folder, name):
        self.path = Path(folder) / name

    def set(self):
        self.path.touch()

    def is_set(self):
        return self.path.exists()

    def wait(self):
        until(self.is_set)


@contextmanager
def engine_held(handle, seconds):
    """Keeps a host rank's messages still for a while, as a loaded machine might."""
    held = threading.Event()

    def hold():
        with handle._context.fabric.transport.engine:
            held.set()
            time.sleep(seconds)

    # Under this name, the thread does not count as one that may yet communicate.
    thread = threading.Thread(target=hold, name="ccl-session-test")
    thread.start()
    held.wait()
    yield
    thread.join()


def host(array):
    return array.get() if type(array).__module__ == "cupy" else array


def sums(handle):
    x = handle.xp.asarray([handle.rank + 1.0])
    return [float(comm.allreduce(x)[0]) for comm in (handle.world, handle.row, handle.col)]


def assert_works(comms):
    prows, pcols = comms.shape
    grid = [[row * pcols + col + 1 for col in range(pcols)] for row in range(prows)]
    expected = [
        [sum(map(sum, grid)), sum(grid[row]), sum(line[col] for line in grid)]
        for row in range(prows)
        for col in range(pcols)
    ]
    assert comms.run(sums) == expected


def through(method, comms):
    """``run``, or ``submit`` and a wait for every future, which must all end alike."""
    if method == "run":
        return comms.run

    def submit(*args, **kwargs):
        futures = comms.submit(*args, **kwargs)
        errors = [future.exception(timeout=DEADLINE) for future in futures]
        assert len({(type(error), str(error)) for error in errors}) == 1
        return [future.result() for future in futures]

    return submit


def pids(comms):
    return comms.run(lambda handle: os.getpid())


def listeners():
    sockets = psutil.Process().net_connections("tcp")
    return sorted(s.laddr for s in sockets if s.status == psutil.CONN_LISTEN)


def created(comms):
    return [rank["communicators_created"] for rank in comms.stats()]


def _on_scheduler(dask_scheduler):
    plugin = dask_scheduler.plugins[PLUGIN_NAME]
    coordinator = plugin.coordinator
    parts = [coordinator.sessions, coordinator.operations, coordinator.attempts]
    parts += [plugin.jobs_with_tasks, coordinator.connections.by_worker, coordinator.queue._queues]
    parts += [coordinator.replicas.entries, coordinator.results.expected]
    return sum(map(len, parts))


def _on_worker(dask_worker):
    plugin = dask_worker.plugins.get(PLUGIN_NAME)
    threads = [t.name for t in threading.enumerate() if t.name.startswith("ccl-session")]
    return threads + (["agent"] if plugin and plugin.agent else [])


def assert_nothing_left(client):
    collected = time.monotonic()

    def is_clean():
        nonlocal collected
        left = client.run_on_scheduler(_on_scheduler)
        # A caught exception's frames may hold futures, whose kept results last as long as they do.
        # That is rare, and a collection takes long.
        if left and time.monotonic() > collected + 0.5:
            gc.collect()
            collected = time.monotonic()
        return not left

    until(is_clean)
    until(lambda: not any(client.run(_on_worker).values()))
