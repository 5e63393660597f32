"""``Handle.on_abort`` frees a rank that waits in another library."""

import os
import signal
import socket
import threading
import time

import pytest

from ccl_session import CommsError, CommsTimeoutError, WorkerLostError, local_handle
from tests.helpers import assert_works, until


def wait_on_a_socket(handle, on_rank_0):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        handle.on_abort(lambda: theirs.shutdown(socket.SHUT_WR))
        handle.world.barrier()
        if handle.rank == 0:
            on_rank_0()
        if not ours.recv(1):
            raise ConnectionError("the other library's own error")


def test_another_rank_raises(start, backend):
    comms = start(backend)
    with pytest.raises(ZeroDivisionError):
        comms.run(wait_on_a_socket, lambda: 1 / 0)
    assert_works(comms)


def test_a_deadline_and_a_cancellation(start, flag):
    comms, running = start(), flag("running")
    with pytest.raises(CommsTimeoutError, match="job_timeout"):
        comms.options(job_timeout=0.3).run(wait_on_a_socket, lambda: None)
    futures = comms.submit(wait_on_a_socket, running.set)
    running.wait()
    futures[0].cancel()
    assert_works(comms)


def test_a_worker_dies(start):
    comms = start(n_workers=4)
    with pytest.raises(WorkerLostError):
        comms.run(wait_on_a_socket, lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert_works(comms.recover())


def test_each_callback_runs_once_and_only_for_its_own_job(start):
    def register(handle, name):
        def note():
            time.sleep(0.1)  # The next job must wait for this.
            handle.state["called"].append(name)

        handle.on_abort(lambda: 1 / 0)
        handle.on_abort(note)

    def fail(handle):
        register(handle, "failed")
        handle.world.barrier()
        if handle.rank == 0:
            raise KeyError
        if handle.rank == 1:
            # A callback that is added after the abort runs too.
            until(lambda: handle.state["called"])
            late = threading.Event()
            handle.on_abort(late.set)
            late.wait()
        handle.world.barrier()

    comms = start()
    comms.run(lambda handle: handle.state.update(called=[]))
    comms.run(register, "succeeded")
    with pytest.raises(KeyError):
        comms.run(fail)
    assert comms.run(lambda handle: handle.state["called"]) == [["failed"]] * 4


def test_misuse(session):
    comms = session(2, 1)
    with pytest.raises(TypeError, match="must be callable, not 3"):
        comms.run(lambda handle: handle.on_abort(3))

    def outside_a_job(session_id, dask_worker):
        local_handle(session_id, dask_worker).on_abort(print)

    with pytest.raises(CommsError, match="only in a job"):
        comms.client.run(outside_a_job, comms.session_id, workers=comms.worker_addresses)
