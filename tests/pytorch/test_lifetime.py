"""Failures, later jobs, other sessions, and what a block leaves in PyTorch's global state."""

import gc
import importlib
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from ccl_session import (
    CollectiveMismatchError,
    Comms,
    CommsError,
    CommsTimeoutError,
    WorkerLostError,
)
from ccl_session.torch import device_mesh, process_group
from tests.conftest import WORKERS
from tests.helpers import DEADLINE, created, listeners, until
from tests.pytorch.support import assert_trained, new_model, new_optimizer, on_ranks, train
from tests.pytorch.test_training import ddp, hybrid_sharding, sharded

WRAPPERS = {
    "ddp": lambda handle, model: DDP(model, bucket_cap_mb=0.0003),
    "fsdp": lambda handle, model: sharded(model, device_mesh(handle)),
}


def global_state(handle):
    world, backend = dist.distributed_c10d._world, dist.Backend
    tables = world.pg_map, world.pg_names, world.pg_group_ranks, world.tags_to_pg
    return {
        "initialized": dist.is_initialized(),
        "groups": (list(map(len, tables)), world.group_count),
        "backends": (list(backend.backend_list), list(backend._plugins), dir(backend)),
        "excepthook": id(sys.excepthook),
        "functional work": torch._C._distributed_c10d._get_work_registry_size(),
    }


def test_the_calls_are_the_sessions_own(cpu_comms):
    def count(name, call):
        return cpu_comms.stats()[0]["calls"].get(name, {}).get(call, {"calls": 0})["calls"]

    def job(handle):
        ports = listeners()
        with process_group(handle) as group:
            assert group is dist.group.WORLD
            assert (dist.get_rank(), dist.get_world_size()) == (handle.rank, 4)
            mesh = device_mesh(handle)
            assert (mesh.mesh_dim_names, mesh.device_type) == (("col", "row"), "cpu")
            assert tuple(mesh.get_coordinate()) == handle.coords
            for times, group in enumerate([None, mesh.get_group("row"), mesh.get_group("col")], 1):
                for _ in range(times):
                    dist.all_reduce(torch.ones(1), group=group)
            assert listeners() == ports

    before = [count(name, "allreduce") for name in ("world", "row", "col")]
    built = created(cpu_comms)
    cpu_comms.run(job)
    assert [count(name, "allreduce") for name in ("world", "row", "col")] == [
        calls + times for times, calls in enumerate(before, 1)
    ]
    assert created(cpu_comms) == built


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_model_that_stays_on_the_ranks_trains_on_in_later_jobs(cpu_comms, kind):
    def one_step(handle, device, step):
        if step == 0:
            model = WRAPPERS[kind](handle, new_model(device))
            handle.state["training"] = model, new_optimizer(model)
        model, optimizer = handle.state["training"]
        train(model, device, handle.rank, handle.size, [step], optimizer)

    for step in range(3):
        on_ranks(cpu_comms, one_step, step)
    on_ranks(cpu_comms, lambda handle, device: assert_trained(handle.state.pop("training")[0]))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_rank_raises_in_a_backward_pass_and_the_next_job_trains(comms, kind):
    def fail(gradient):
        raise ZeroDivisionError("a bad batch")

    def body(handle, device):
        model = new_model(device)
        wrapped = train(WRAPPERS[kind](handle, model), device, steps=range(2))
        if handle.rank == 2:
            model[1].register_forward_hook(lambda _, x, y: y.register_hook(fail) and None)
        train(wrapped, device, steps=range(50))

    before = comms.run(global_state)
    with pytest.raises(ZeroDivisionError, match="a bad batch") as caught:
        on_ranks(comms, body)
    assert "rank 2" in "".join(caught.value.__notes__)
    on_ranks(comms, {"ddp": ddp, "fsdp": hybrid_sharding}[kind])
    assert comms.run(global_state) == before


def test_a_rank_that_stops_training_early_is_named(cpu_comms):
    def body(handle, device):
        train(DDP(new_model(device)), device, steps=range(3 - (handle.rank == 1)))

    with pytest.raises(CollectiveMismatchError, match=r"(?s)rank 1 left the job.*\.backward\(\)"):
        on_ranks(cpu_comms, body)


def test_a_rank_that_hangs_ends_the_others_backward_pass(cpu_comms, tmp_path):
    def body(handle, device):
        model = DDP(new_model(device))
        if handle.rank == 3:
            until(lambda: len(os.listdir(tmp_path)) == 3)
            return
        try:
            train(model, device)
        finally:
            (tmp_path / str(handle.rank)).touch()

    with pytest.raises(CommsTimeoutError, match="for rank 3"):
        on_ranks(cpu_comms.options(timeout=2), body)
    on_ranks(cpu_comms, ddp)


def test_a_failed_block_does_not_wait_for_its_calls_and_keeps_nothing(cpu_comms):
    def body(handle, device):
        if handle.rank == 0:
            x = torch.ones(1)
            handle.state["tensor"] = weakref.ref(x.untyped_storage())
            functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
            dist.all_reduce(x, async_op=True).get_future()
            dist.irecv(torch.ones(1), 1)
            raise KeyError("early")

    def is_clean(handle):
        gc.collect()
        threads = [type(thread).__name__ for thread in threading.enumerate()]
        tensor = handle.state.get("tensor", lambda: None)()
        return tensor is None and "CompletionThread" not in threads

    before = cpu_comms.run(global_state)
    with pytest.raises(KeyError, match="early"):
        on_ranks(cpu_comms, body)
    assert cpu_comms.run(global_state) == before
    until(lambda: all(cpu_comms.run(is_clean)), 10)


def test_training_goes_on_after_a_worker_is_lost(client):
    def die_in_training(handle, device):
        model = train(DDP(new_model(device)), device)
        if handle.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        train(model, device)

    with Comms(client, backend="tcp", pcols=1).init(sorted(client.nthreads())[-2:]) as comms:
        with pytest.raises(WorkerLostError, match="rank 1"):
            on_ranks(comms, die_in_training)
        until(lambda: len(client.nthreads()) == WORKERS, DEADLINE)
        comms.recover()
        on_ranks(comms, ddp)
        on_ranks(
            comms,
            lambda h, device: assert_trained(train(WRAPPERS["fsdp"](h, new_model(device)), device)),
        )


def test_a_job_is_retried_after_an_earlier_one_has_used_pytorch(client):
    def count(handle, device, dying):
        dist.barrier()
        if (handle.generation, handle.rank) == dying:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(x := torch.ones(1))
        return x.item()

    client.wait_for_workers(WORKERS, DEADLINE)
    with Comms(client, backend="tcp", retries=1).init(sorted(client.nthreads())[-2:]) as comms:
        assert on_ranks(comms, count, None) == [2, 2]
        assert on_ranks(comms, count, (0, 1)) == [1]
    until(lambda: len(client.nthreads()) == WORKERS, DEADLINE)


def test_no_call_goes_to_the_group_of_another_session(cpu_comms, client):
    def keep_the_group(handle, device):
        """This is what a first import inside a block does."""
        importlib.reload(importlib.import_module("torch.distributed.nn.functional"))
        dist.kept_by_a_test = dist.group.WORLD

    def count(handle, device):
        with pytest.raises(CommsError, match="belongs to another session"):
            vars(dist).pop("kept_by_a_test").allreduce(torch.ones(1))
        return dist.nn.functional.all_reduce(torch.ones(1)).item()

    on_ranks(cpu_comms, keep_the_group)
    with Comms(client, backend="tcp").init(cpu_comms.worker_addresses[:2]) as other:
        assert on_ranks(other, count) == [2, 2]


def shards_and_gradients(handle, device):
    """DTensor caches this rank's place in the mesh, in each thread that computes."""
    mesh, whole = device_mesh(handle), torch.arange(15.0, device=device).view(5, 3)
    x = distribute_tensor(whole, mesh, [Replicate(), Replicate()]).requires_grad_()
    y = (x * 2).redistribute(placements=[Shard(0), Shard(1)])
    (y * y).sum().full_tensor().backward()
    row, col = handle.coords
    assert y.to_local().equal(2 * whole.chunk(2)[row].chunk(2, 1)[col])
    assert x.grad.full_tensor().equal(8 * whole)


def test_a_worker_has_another_rank_in_another_session(cpu_comms, client):
    other = Comms(client, backend="tcp", prows=2).init(cpu_comms.worker_addresses[::-1])
    with other:
        assert other.worker_addresses != cpu_comms.worker_addresses
        for comms in (cpu_comms, other, cpu_comms):
            on_ranks(comms, shards_and_gradients)
            on_ranks(comms, hybrid_sharding)


@pytest.mark.gpu
def test_the_autograd_thread_forgets_its_meshes(live_session):
    def cached_in_autograd_thread(handle):
        counts = []
        view = torch.ones(1, device="cuda", requires_grad=True).view(1)
        view.register_hook(
            lambda _: counts.extend(torch._C._get_DTensor_sharding_propagator_cache_stats())
        )
        view.sum().backward()
        return sum(counts)

    def body(handle, device):
        shards_and_gradients(handle, device)
        return cached_in_autograd_thread(handle)

    comms = live_session("gpu")
    assert all(on_ranks(comms, body))
    assert comms.run(cached_in_autograd_thread) == [0] * 4


def test_a_mesh_from_an_earlier_block_never_finds_the_wrong_group(cpu_comms):
    def job(handle):
        with process_group(handle):
            old = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))["a"]
        with process_group(handle):
            for ranks in ([0, 1], [2, 3]):
                dist.new_group(ranks)
            with pytest.raises(RuntimeError, match="Could not resolve the process group"):
                DTensor.from_local(torch.ones(1), old, [Shard(0)]).full_tensor()

    cpu_comms.run(job)


def test_blocks_nest_and_a_script_may_destroy_the_group(cpu_comms):
    def job(handle):
        with process_group(handle) as outer:
            with process_group(handle) as inner:
                assert inner is outer
            dist.barrier()
            dist.destroy_process_group()

    before = cpu_comms.run(global_state)
    cpu_comms.run(job)
    assert cpu_comms.run(global_state) == before


def test_a_programs_own_default_group_is_left_alone(cpu_comms):
    def job(handle):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            with pytest.raises(CommsError, match="already has a default process group"):
                process_group(handle).__enter__()
            dist.barrier()
            return dist.get_backend()
        finally:
            dist.destroy_process_group()
            del os.environ["GLOO_SOCKET_IFNAME"]

    assert cpu_comms.run(job) == ["gloo"] * 4
    on_ranks(cpu_comms, ddp)


def test_misuse_is_explained(cpu_comms):
    with pytest.raises(TypeError, match="the Handle that a job is given, not Comms"):
        process_group(cpu_comms).__enter__()
    with pytest.raises(CommsError, match="inside 'with process_group"):
        cpu_comms.run(device_mesh)
    with pytest.raises(ValueError, match="'cpu' or 'cuda', not 'gpu'"):
        on_ranks(cpu_comms, lambda handle, device: device_mesh(handle, "gpu"))


def test_the_module_does_not_load_pytorch():
    script = (
        "import sys, ccl_session; ccl_session.torch.process_group; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
