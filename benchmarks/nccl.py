"""NCCL sessions beside raft-dask, and the host's cost of a call beside nccl4py and PyTorch.

The ranks share one GPU and take turns on it, so nothing here says anything about bandwidth.
"""

from __future__ import annotations

import ctypes
import os
import statistics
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
#: Fewer calls than may be in flight, so that none waits for the GPU.
BURST = 12
_NCCL_SUM, _NCCL_FLOAT32 = 0, 7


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


def _bare_allreduce(library: str, comm: int, x: Any) -> Callable[[], Any]:
    """The library's own cost, on a blocking communicator."""
    data, count = ctypes.c_void_p(x.data.ptr), ctypes.c_size_t(x.size)
    terms = _NCCL_FLOAT32, _NCCL_SUM, ctypes.c_void_p(comm), None
    return partial(ctypes.CDLL(library).ncclAllReduce, data, data, count, *terms)


def _host_costs(handle: Handle, library: str, store: str) -> dict[str, float]:
    """Only the queueing is timed. The GPU catches up between the bursts."""
    import cupy
    import nccl.core as nccl4py
    import torch
    import torch.distributed as dist

    world, x = handle.world, cupy.zeros(2, "float32")
    tensor = torch.from_dlpack(x)
    unique_id = world.broadcast_object(None if handle.rank else bytes(nccl4py.get_unique_id()))
    theirs = nccl4py.Communicator.init(
        nranks=handle.size, rank=handle.rank, unique_id=nccl4py.UniqueId.from_bytes(unique_id)
    )
    dist.init_process_group("nccl", f"file://{store}", rank=handle.rank, world_size=handle.size)
    calls: dict[str, Callable[[], Any]] = {
        "ours": partial(world.allreduce, x, out=x),
        "nccl4py": partial(theirs.allreduce, x, x, nccl4py.SUM),
        "torch.distributed": partial(dist.all_reduce, tensor),
        "bare NCCL by ctypes": _bare_allreduce(library, handle.blocking_native_handle(), x),
        "ours, started": lambda: world.iallreduce(x, out=x).wait(),
        "torch, started": lambda: dist.all_reduce(tensor, async_op=True).wait(),
    }
    burst = BURST if handle.size > 1 else 5000

    def timed(call: Callable[[], Any]) -> float:
        x[:] = float(handle.size) ** -burst
        world.barrier()
        elapsed = per_call(call, burst)()
        assert x.tolist() == [1, 1]
        return elapsed

    times = medians({name: partial(timed, call) for name, call in calls.items()}, rounds=11)
    theirs.destroy()
    dist.destroy_process_group()
    return times


def host_cost_rows(size: int) -> Iterator[Row]:
    with (
        _fresh_client(size) as client,
        tempfile.TemporaryDirectory() as folder,
        Comms(client, backend="nccl", share_gpu=True) as comms,
    ):
        ranks = comms.run(_host_costs, comms.members[0]["path"], f"{folder}/store")
    times = {name: statistics.median(rank[name] for rank in ranks) for name in ranks[0]}
    where = "1 rank" if size == 1 else f"{size} ranks"
    better = min(("nccl4py", "torch.distributed"), key=times.__getitem__)
    for peer in ("nccl4py", "torch.distributed", "bare NCCL by ctypes"):
        goal = (3 if size == 1 else 1.5) if peer == better else None
        yield Row(f"Host cost of `allreduce`, {where}", times["ours"], peer, times[peer], goal)
    work = f"Host cost of `iallreduce` and `wait`, {where}"
    yield Row(work, times["ours, started"], "torch.distributed", times["torch, started"])


def job_rows() -> Iterator[Row]:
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


def cold_rows() -> Iterator[Row]:
    times = medians({"ours": partial(_cold, _Ours), "raft": partial(_cold, _Raft)}, rounds=5)
    work = f"Cold `init` and first job, {RANKS} ranks"
    yield Row(
        work, times["ours"], "raft-dask", times["raft"], 0.84, "three communicators against one"
    )


def gpu() -> Iterator[Row]:
    for size in (1, 2, RANKS):
        yield from host_cost_rows(size)
    yield from job_rows()
    yield from cold_rows()
