"""A DDP training step, beside PyTorch's own Gloo and NCCL groups in the same processes."""

from __future__ import annotations

import gc
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from distributed import Client

from benchmarks.harness import Row, local_cluster, medians, seconds
from ccl_session import Comms, Handle
from ccl_session.torch import process_group

RANKS, LAYERS, BATCH = 2, 4, 8
#: DDP rearranges its buckets in the second step.
WARM_UP_STEPS = 3
#: The width of the layers, and the number of steps to time.
LARGE, SMALL = (2048, 8), (64, 50)


def _step_times(handle: Handle, peer: str, folder: str, width: int, steps: int) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    device = "cpu" if peer == "gloo" else "cuda"
    stores = (f"file://{folder}/{width}-{number}" for number in itertools.count())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    weights = {}

    @contextmanager
    def peer_group() -> Iterator[None]:
        dist.init_process_group(peer, next(stores), rank=handle.rank, world_size=handle.size)
        yield
        dist.destroy_process_group()

    def train(name: str) -> float:
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width, device=device) for _ in range(LAYERS)]
        x = torch.randn(RANKS, BATCH, width, device=device)[handle.rank]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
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

    groups = {"ours": partial(process_group, handle), "peer": peer_group}
    times = medians({name: partial(step_time, name, group) for name, group in groups.items()}, 5)
    torch.testing.assert_close(weights["ours"], weights["peer"], rtol=0, atol=1e-7)
    return times


def _rows(peer: str, peer_name: str, goal: float, **settings: Any) -> Iterator[Row]:
    with (
        local_cluster(RANKS) as cluster,
        Client(cluster) as client,
        tempfile.TemporaryDirectory() as folder,
        Comms(client, **settings) as comms,
    ):
        for width, steps in (LARGE, SMALL):
            ranks = comms.run(_step_times, peer, folder, width, steps)
            ours, theirs = (statistics.mean(r[name] for r in ranks) for name in ("ours", "peer"))
            size = 4 * LAYERS * width * (width + 1) / 2**20
            work = f"A DDP step, {size:.2g} MiB of gradients, {RANKS} {comms.backend} ranks"
            yield Row(work, ours, peer_name, theirs, goal if (width, steps) == LARGE else None)


def cpu() -> Iterator[Row]:
    return _rows("gloo", "Gloo", 1.25, backend="tcp")


def gpu() -> Iterator[Row]:
    # share_gpu sets the variables with which PyTorch's own NCCL ranks can share the GPU too.
    return _rows("nccl", "PyTorch's NCCL group", 1, backend="nccl", share_gpu=True)
