"""A DDP step and single calls, beside PyTorch's own Gloo and NCCL groups in the same processes."""

from __future__ import annotations

import gc
import os
import statistics
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from distributed import Client

from benchmarks.harness import Row, local_cluster, medians, seconds
from ccl_session import Comms, Handle
from ccl_session.torch import process_group

RANKS, LAYERS = 2, 4
#: DDP rearranges its buckets in the second step.
WARM_UP_STEPS = 3
#: Fewer than a rank may have in flight, so that the host never waits for the GPU.
CALLS_IN_A_BURST = 12


class Case(NamedTuple):
    width: int
    batch: int
    #: DDP's ``gradient_as_bucket_view``, which saves a copy of the gradients.
    is_view: bool
    steps: int


CASES = [Case(2048, 1, True, 6), Case(2048, 8, False, 6), Case(64, 8, False, 50)]


@contextmanager
def _peer_group(handle: Handle, peer: str, folder: str) -> Iterator[None]:
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = handle.world.broadcast_object(f"file://{folder}/{uuid.uuid4()}")
    dist.init_process_group(peer, store, rank=handle.rank, world_size=handle.size)
    yield
    dist.destroy_process_group()


def _step_times(handle: Handle, peer: str, folder: str, case: Case) -> dict[str, float]:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    width, batch, is_view, steps = case
    device = "cpu" if peer == "gloo" else "cuda"
    weights = {}

    def train(name: str) -> float:
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width, device=device) for _ in range(LAYERS)]
        x = torch.randn(RANKS, batch, width, device=device)[handle.rank]
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*layers), gradient_as_bucket_view=is_view
        )
        if name == "no allreduce":
            model.register_comm_hook(None, noop_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def take(steps: int) -> None:
            for _ in range(steps):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            weights[name] = layers[0].bias.detach().cpu()  # This waits for the GPU.

        take(WARM_UP_STEPS)
        return seconds(partial(take, steps)) / steps

    def step_time(name: str, group: Callable[[], AbstractContextManager[Any]]) -> float:
        with group():
            elapsed = train(name)
            gc.collect()  # Gloo can deadlock if DDP holds the last reference to its group.
        return elapsed

    ours, theirs = partial(process_group, handle), partial(_peer_group, handle, peer, folder)
    groups = {"ours": ours, "peer": theirs, "no allreduce": ours}
    times = medians({name: partial(step_time, name, group) for name, group in groups.items()}, 5)
    torch.testing.assert_close(weights["ours"], weights["peer"], rtol=0, atol=1e-7)
    return times


def _host_times(handle: Handle, folder: str, async_op: bool) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    x = torch.empty(2**14, device="cuda")

    def call() -> None:
        if work := dist.all_reduce(x, async_op=async_op):
            work.wait()

    def burst() -> float:
        x.fill_(1)
        elapsed = statistics.median(seconds(call) for _ in range(CALLS_IN_A_BURST))
        assert x[0].item() == RANKS**CALLS_IN_A_BURST
        return elapsed

    def host_time(group: Callable[[], AbstractContextManager[Any]]) -> float:
        with group():
            return statistics.median(burst() for _ in range(10))

    ours, theirs = partial(process_group, handle), partial(_peer_group, handle, "nccl", folder)
    return medians({"ours": partial(host_time, ours), "peer": partial(host_time, theirs)}, 5)


def _rows(peer: str, peer_name: str, goal: float, **settings: Any) -> Iterator[Row]:
    with (
        local_cluster(RANKS) as cluster,
        Client(cluster) as client,
        tempfile.TemporaryDirectory() as folder,
        Comms(client, **settings) as comms,
    ):
        for async_op in (False, True) if peer == "nccl" else ():
            ranks = comms.run(_host_times, folder, async_op)
            ours, theirs = (statistics.mean(r[name] for r in ranks) for name in ranks[0])
            work = f"Host time of all_reduce{' with async_op, and its wait' * async_op}"
            yield Row(work, ours, peer_name, theirs)
        for case in CASES:
            ranks = comms.run(_step_times, peer, folder, case)
            ours, theirs, least = (statistics.mean(r[name] for r in ranks) for name in ranks[0])
            size = 4 * LAYERS * case.width * (case.width + 1) / 2**20
            work = f"A DDP step, {size:.2g} MiB of gradients{' as bucket views' * case.is_view}"
            work += f", batches of {case.batch}, {RANKS} {comms.backend} ranks"
            note = f"{1e3 * least:.3g} ms without the allreduce"
            yield Row(work, ours, peer_name, theirs, goal if case.width > 64 else None, note)


def cpu() -> Iterator[Row]:
    return _rows("gloo", "Gloo", 1.25, backend="tcp")


def gpu() -> Iterator[Row]:
    # share_gpu sets the variables with which PyTorch's own NCCL ranks can share the GPU too.
    return _rows("nccl", "PyTorch's NCCL group", 1, backend="nccl", share_gpu=True)
