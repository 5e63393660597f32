"""Each kind of parallelism must arrive at the weights that one process does."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from ccl_session import ANY_SOURCE, ANY_TAG, Comms
from ccl_session._tags import CHECKPOINT_TAG
from ccl_session.torch import device_mesh
from tests.helpers import created
from tests.pytorch.support import (
    STEPS,
    assert_trained,
    new_model,
    new_optimizer,
    on_ranks,
    train,
    weights,
)


def sharded(model, mesh, **options):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def ddp(handle, device, **options):
    model = new_model(device)
    for parameter in model.parameters():
        parameter.data += handle.rank  # DDP starts from rank 0's.
    model = DDP(model, bucket_cap_mb=0.0003, **options)
    assert_trained(train(model, device, handle.rank, handle.size))


def ddp_with_options(handle, device):
    ddp(handle, device, find_unused_parameters=True, gradient_as_bucket_view=True)


def ddp_with_uneven_inputs(handle, device):
    """All ranks have the same rows, so those that go on take the steps of one process."""
    model = DDP(new_model(device), find_unused_parameters=True)
    with model.join(divide_by_initial_world_size=False):
        train(model, device, steps=range(min(handle.rank + 1, STEPS)))
    assert_trained(model)


def ddp_with_the_bf16_hook(handle, device):
    def hook(group, bucket):  # By its own name, DDP accepts it only in a build with NCCL.
        return default_hooks.bf16_compress_hook(group, bucket)

    model = DDP(new_model(device), bucket_cap_mb=0.0003)
    model.register_comm_hook(None, default_hooks.bf16_compress_hook if device == "cuda" else hook)
    assert_trained(train(model, device, handle.rank, handle.size), atol=3e-3)


def fsdp(handle, device):
    model = sharded(new_model(device), init_device_mesh(device, (handle.size,)))
    assert model[0].weight.to_local().shape == ([3, 3, 3, 1][handle.rank], 6)
    assert_trained(train(model, device, handle.rank, handle.size))


def hybrid_sharding(handle, device):
    model = sharded(new_model(device), device_mesh(handle))
    assert model[0].weight.placements == (Replicate(), Shard(0))
    assert_trained(train(model, device, handle.rank, handle.size))


def hybrid_sharding_in_bf16(handle, device):
    policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64)
    model = sharded(
        new_model(device),
        init_device_mesh(device, (2, 2), mesh_dim_names=("a", "b")),
        mp_policy=policy,
    )
    assert_trained(train(model, device, handle.rank, handle.size), atol=5e-3)


def tensor_parallelism(handle, device):
    model = tensor_parallel(new_model(device), device_mesh(handle)["row"])
    assert model[0].weight.to_local().shape == (5, 6)
    assert_trained(train(model, device))


def sharding_with_tensor_parallelism(handle, device):
    mesh = device_mesh(handle)
    model = sharded(tensor_parallel(new_model(device), mesh["row"]), mesh["col"])
    assert_trained(train(model, device, handle.col.rank, handle.col.size))


def dtensor(handle, device):
    mesh, whole = device_mesh(handle), torch.arange(35.0, device=device).view(5, 7)
    x = distribute_tensor(whole + handle.rank, mesh, [Shard(0), Shard(1)])  # from rank 0
    assert_close(x.to_local(), whole.chunk(2)[handle.coords[0]].chunk(2, 1)[handle.coords[1]])
    assert_close((x @ x.T).full_tensor(), whole @ whole.T)
    assert x.sum().placements == (Partial(), Partial())
    for placements in ([Shard(1), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Shard(0)]):
        assert_close(x.redistribute(placements=placements).full_tensor(), whole)


@pytest.mark.parametrize(
    "body",
    [
        ddp,
        ddp_with_options,
        ddp_with_uneven_inputs,
        ddp_with_the_bf16_hook,
        fsdp,
        hybrid_sharding,
        hybrid_sharding_in_bf16,
        tensor_parallelism,
        sharding_with_tensor_parallelism,
        dtensor,
    ],
)
def test_it_matches_one_process_and_builds_nothing(comms, body):
    before = created(comms)
    on_ranks(comms, body)
    assert created(comms) == before


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def after_one_step(handle, device):
    model = sharded(new_model(device), device_mesh(handle, device))
    optimizer = new_optimizer(model)
    return train(model, device, steps=[0], optimizer=optimizer), optimizer


def save(handle, device, folder):
    dcp.save(state_of(*after_one_step(handle, device)), checkpoint_id=folder)


def save_while_training(handle, device, folder):
    model, optimizer = after_one_step(handle, device)
    saving, done = dcp.async_save(state_of(model, optimizer), checkpoint_id=folder), False
    while not done:  # The default group is in use for as long as any rank saves.
        train(model, device, steps=[0], optimizer=optimizer)
        dist.all_reduce(done := torch.tensor([saving.done()], device=device), dist.ReduceOp.MIN)
    saving.result()


def save_without_waiting(handle, device, folder):
    dcp.async_save(state_of(*after_one_step(handle, device)), checkpoint_id=folder)


@pytest.mark.parametrize("save", [save, save_while_training, save_without_waiting])
def test_training_resumes_from_a_checkpoint_with_other_sharding(comms, save, tmp_path):
    def resume(handle, device):
        model = sharded(new_model(device), init_device_mesh(device, (handle.size,)))
        optimizer = new_optimizer(model)
        dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_trained(train(model, device, handle.rank, handle.size, range(1, STEPS), optimizer))

    before = created(comms)
    on_ranks(comms, save, tmp_path)
    on_ranks(comms, resume)
    assert created(comms) == before


def test_a_wildcard_takes_no_message_of_a_checkpoint(cpu_comms, tmp_path):
    def body(handle, device):
        if handle.rank == 0:
            # The others' saves have sent their first messages, and wait for this rank.
            handle.world.probe(1, CHECKPOINT_TAG)
            handle.world.send_object("mine", 0)
            assert handle.world.recv_object(ANY_SOURCE, ANY_TAG) == "mine"
        dcp.async_save({"x": torch.ones(2)}, checkpoint_id=tmp_path).result()

    on_ranks(cpu_comms, body)


def test_a_mesh_follows_the_named_axes(client):
    def body(handle, device):
        mesh = device_mesh(handle)
        groups = {name: dist.get_process_group_ranks(mesh.get_group(name)) for name in handle.axes}
        assert groups == {name: axis.ranks for name, axis in handle.axes.items()}
        model = sharded(tensor_parallel(new_model(device), mesh["model"]), mesh["data"])
        assert_trained(train(model, device, handle.axes["data"].rank, 2))
        return mesh.mesh_dim_names, mesh.mesh.tolist()

    comms = Comms(client, backend="tcp", mesh={"data": 2, "stage": 1, "model": 2})
    with comms.init(sorted(client.nthreads())[:4]):
        before = created(comms)
        assert on_ranks(comms, body)[0] == (("data", "stage", "model"), [[[0, 1]], [[2, 3]]])
        assert created(comms) == before


def test_a_hook_that_communicates_from_callbacks(cpu_comms):
    def body(handle, device):
        model = DDP(new_model(device), bucket_cap_mb=0.0003)
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=10, start_powerSGD_iter=2, min_compression_rate=0
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        # At full rank the compression loses next to nothing.
        assert_trained(train(model, device, handle.rank, handle.size, range(4)), 4, atol=1e-6)

    on_ranks(cpu_comms, body)


def test_a_sharded_optimizer(cpu_comms):
    def body(handle, device):
        model = DDP(new_model(device))
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.3, momentum=0.5
        )
        assert_trained(train(model, device, handle.rank, handle.size, optimizer=optimizer))

    on_ranks(cpu_comms, body)


def test_sparse_gradients(cpu_comms):
    def body(handle, device):
        model = DDP(nn.Embedding(5, 2, sparse=True))
        model(torch.tensor([0, handle.rank])).sum().backward()
        return model.module.weight.grad.to_dense()[:, 0].tolist()

    assert on_ranks(cpu_comms, body) == [[1.25, 0.25, 0.25, 0.25, 0]] * 4


def test_ranks_with_unequal_numbers_of_batches_can_join(cpu_comms):
    def body(handle, device):
        model = DDP(new_model(device))
        with model.join():
            train(model, device, steps=range(handle.rank))
        return weights(model)

    first, *others = on_ranks(cpu_comms, body)
    assert_close(others, [first] * 3, rtol=0, atol=0)
    assert (first - weights(new_model("cpu"))).abs().max() > 0.01
