"""NCCL sessions beside raft-dask, and the host's cost of a call beside nccl4py and PyTorch.

The ranks share one GPU and take turns on it, so nothing here says anything about bandwidth.
"""

from __future__ import annotations

import ctypes
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distributed import Client, get_worker

from benchmarks.harness import Row, local_cluster, medians, per_call, seconds
from ccl_session import Comms, Handle

RANKS = 4
_NCCL_SUM, _NCCL_FLOAT32, _NCCL_IN_PROGRESS = 0, 7, 7


def _allreduce(handle: Handle) -> bool:
    """What RAFT's self-test does: one integer goes to the GPU, is summed, and comes back."""
    import numpy as np

    return handle.world.allreduce(np.ones(1, np.int32))[0] == handle.size


def _raft_allreduce(session_id: bytes) -> bool:
    from raft_dask.common import local_handle, perform_test_comms_allreduce

    return perform_test_comms_allreduce(local_handle(session_id, get_worker()), 0)


def _prepare_worker() -> None:
    """Lets raft-dask's ranks share the GPU too, and keeps imports out of both sides' times."""
    os.environ.update(NCCL_HOSTID=f"{os.uname().nodename}-{os.getpid()}", NCCL_NET="Socket")
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # raft-dask needs it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # RAFT's self-test prints into our table.
    import cupy  # noqa: F401
    import raft_dask.common  # noqa: F401

    import ccl_session  # noqa: F401


@contextmanager
def _fresh_client(size: int = RANKS) -> Iterator[Client]:
    with local_cluster(size) as cluster, Client(cluster) as client:
        client.run(_prepare_worker)
        yield client


class _Ours:
    def __init__(self, client: Client) -> None:
        self.comms = Comms(client, backend="nccl", share_gpu=True).init()

    def job(self) -> None:
        assert self.comms.run(_allreduce) == [True] * RANKS


class _Raft:
    def __init__(self, client: Client) -> None:
        from raft_dask.common import Comms as RaftComms

        self.client = client
        self.comms = RaftComms(client=client, nccl_root_location="worker")
        self.comms.init()

    def job(self) -> None:
        futures = [
            self.client.submit(_raft_allreduce, self.comms.sessionId, workers=[worker], pure=False)
            for worker in self.comms.worker_addresses
        ]
        assert self.client.gather(futures) == [True] * RANKS


def _cold(kind: type[_Ours | _Raft]) -> float:
    with _fresh_client() as client:
        start = time.perf_counter()
        session = kind(client)
        session.job()
        elapsed = time.perf_counter() - start
        session.comms.destroy()
    return elapsed


def _raft_whole_life(client: Client) -> None:
    session = _Raft(client)
    session.job()
    session.comms.destroy()


def _host_costs(handle: Handle, store: str) -> dict[str, float]:
    import cupy
    import nccl.core as nccl4py
    import torch
    import torch.distributed as dist

    x, tensor = cupy.ones(2, "float32"), torch.ones(2, device="cuda")
    theirs = nccl4py.Communicator.init(nranks=1, rank=0, unique_id=nccl4py.get_unique_id())
    dist.init_process_group("nccl", f"file://{store}", rank=0, world_size=1)
    calls: dict[str, Callable[[], Any]] = {
        "ours": partial(handle.world.allreduce, x, out=x),
        "nccl4py": partial(theirs.allreduce, x, x, nccl4py.SUM),
        "torch.distributed": partial(dist.all_reduce, tensor),
    }
    times = medians({name: per_call(call, 5000) for name, call in calls.items()})
    assert x.tolist() == tensor.tolist() == [1, 1]
    theirs.destroy()
    dist.destroy_process_group()
    return times


def _bare_allreduce(library: str, native_handle: int | None, x: Any) -> Callable[[], None]:
    """The least that a non-blocking communicator needs: the call, and polling for its launch."""
    nccl, state = ctypes.CDLL(library), ctypes.c_int()
    data, comm = ctypes.c_void_p(x.data.ptr), ctypes.c_void_p(native_handle)
    count, answer = ctypes.c_size_t(x.size), ctypes.byref(state)

    def call() -> None:
        nccl.ncclAllReduce(data, data, count, _NCCL_FLOAT32, _NCCL_SUM, comm, None)
        state.value = _NCCL_IN_PROGRESS
        while state.value == _NCCL_IN_PROGRESS:
            nccl.ncclCommGetAsyncError(comm, answer)

    return call


def _host_costs_with_peers(handle: Handle, library: str) -> dict[str, float]:
    """Only the queueing is timed. The GPU catches up between the rounds."""
    import cupy
    import nccl.core as nccl4py

    x, device = cupy.zeros(2, "float32"), cupy.cuda.Device()
    unique_id = handle.world.broadcast_object(
        None if handle.rank else bytes(nccl4py.get_unique_id())
    )
    theirs = nccl4py.Communicator.init(
        nranks=handle.size, rank=handle.rank, unique_id=nccl4py.UniqueId.from_bytes(unique_id)
    )

    def timed(call: Callable[[], Any]) -> float:
        x[:] = 2.0**-50
        device.synchronize()
        elapsed = per_call(call, 50)()
        assert x.tolist() == [1, 1]
        return elapsed

    ours = partial(timed, partial(handle.world.allreduce, x, out=x))
    peer = partial(timed, partial(theirs.allreduce, x, x, nccl4py.SUM))
    bare = partial(timed, _bare_allreduce(library, handle.world.native_handle, x))
    times = medians({"ours": ours, "nccl4py": peer, "bare": bare}, rounds=9)
    theirs.destroy()
    return times


def gpu() -> Iterator[Row]:
    with _fresh_client(1) as client, tempfile.TemporaryDirectory() as folder:
        comms = Comms(client, backend="nccl", share_gpu=True)
        with comms:
            (times,) = comms.run(_host_costs, f"{folder}/store")
    ours = times.pop("ours")
    for name, peer in times.items():
        goal = 3 if peer == min(times.values()) else None
        yield Row("Host cost of one allreduce call, 1 rank", ours, name, peer, goal)

    with _fresh_client(2) as client, Comms(client, backend="nccl", share_gpu=True) as comms:
        times = comms.run(_host_costs_with_peers, comms.members[0]["path"])[0]
    work, note = "Host cost of one allreduce call, 2 ranks", "non-blocking against blocking"
    yield Row(work, times["ours"], "nccl4py", times["nccl4py"], note=note)
    yield Row(work, times["ours"], "bare NCCL by ctypes", times["bare"], note="both non-blocking")

    with _fresh_client() as client:
        mine, raft = _Ours(client), _Raft(client)
        contenders = {"ours": per_call(mine.job, 10), "live": per_call(raft.job, 10)}
        times = medians(
            contenders | {"whole": lambda: seconds(partial(_raft_whole_life, client))}, 5
        )
        mine.comms.destroy()
        raft.comms.destroy()
    work = f"An allreduce job, {RANKS} ranks"
    yield Row(work, times["ours"], "raft-dask, live session", times["live"], 2)
    yield Row(work, times["ours"], "raft-dask, init and destroy each time", times["whole"], 10)

    times = medians({"ours": partial(_cold, _Ours), "raft": partial(_cold, _Raft)}, rounds=5)
    work = f"Cold `init` and first job, {RANKS} ranks"
    yield Row(work, times["ours"], "raft-dask", times["raft"], 1, "three communicators against one")
