"""torch.distributed's calls, each checked on a rank against the answer computed there alone."""

from datetime import timedelta
from functools import reduce

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

CASES = []


def case(function):
    CASES.append(function)
    return function


class Scene:
    """One way to make the calls: blocking, with a wait, or through a future."""

    def __init__(self, device, how):
        self.device, self.how = device, how
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.ranks = range(self.size)

    def of(self, rank, *shape, dtype=torch.float32):
        """What a rank contributes."""
        count = torch.Size(shape).numel()
        return ((torch.arange(count) * 3 + rank * 5) % 7 + 1).view(shape).to(self.device, dtype)

    def mine(self, *shape, **options):
        return self.of(self.rank, *shape, **options)

    def blank(self, *shape):
        return torch.full(shape, -1.0, device=self.device)

    def total(self, *shape):
        return sum(self.of(rank, *shape) for rank in self.ranks)

    def call(self, function, *args, **kwargs):
        work = function(*args, async_op=self.how != "blocking", **kwargs)
        if self.how == "future" and isinstance(work, dist.Work):
            work = work.get_future()
        if self.how != "blocking":
            work.wait()


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def run_all(handle, device, how):
    """Every case runs, so that one report names all that fail."""
    scene, failures = Scene(device, how), []
    for function in CASES:
        try:
            function(scene)
        except AssertionError as error:
            failures.append(f"{function.__name__}: {error}")
    assert failures == [], failures
    return len(CASES)


@case
def operations(s):
    combine = {
        "SUM": torch.add,
        "PRODUCT": torch.mul,
        "MIN": torch.minimum,
        "MAX": torch.maximum,
        "BAND": torch.bitwise_and,
        "BOR": torch.bitwise_or,
        "BXOR": torch.bitwise_xor,
    }
    for name, function in combine.items():
        x = s.mine(5, dtype=torch.int32)
        s.call(dist.all_reduce, x, getattr(dist.ReduceOp, name))
        same(x, reduce(function, (s.of(rank, 5, dtype=torch.int32) for rank in s.ranks)))
    for op, factor in [(dist.ReduceOp.AVG, 1 / s.size), (dist._make_nccl_premul_sum(0.5), 0.5)]:
        s.call(dist.all_reduce, x := s.mine(5), op)
        assert_close(x, s.total(5) * factor)


@case
def types(s):
    for dtype in (torch.bfloat16, torch.float16, torch.int8, torch.complex64, torch.bool):
        s.call(dist.all_reduce, x := s.mine(3, dtype=dtype))
        same(x, s.total(3).to(dtype))


@case
def layouts(s):
    for shape in [(), (0, 3)]:
        s.call(dist.all_reduce, x := s.mine(*shape))
        same(x, s.total(*shape))
    x, expected = s.mine(3, 4), s.mine(3, 4)
    s.call(dist.all_reduce, x[:, 1:3].T)
    expected[:, 1:3] = s.total(3, 4)[:, 1:3]
    same(x, expected)
    s.call(dist.all_reduce, weight := torch.nn.Parameter(s.mine(2, 3).T))
    same(weight.detach(), s.total(2, 3).T)
    with torch.inference_mode():
        s.call(dist.all_reduce, x := s.mine(2, 3).T)
    same(x, s.total(2, 3).T)


@case
def storage_stays_resizable(s):
    s.call(dist.all_reduce, x := s.mine(5))
    assert x.untyped_storage().resizable()


@case
def sparse(s):
    def of(rank):  # Rank 0 has no entries.
        return s.of(rank, 5, 3) * (torch.arange(5, device=s.device) < rank)[:, None]

    s.call(dist.all_reduce, x := of(s.rank).to_sparse(1))
    same(x.to_dense(), sum(map(of, s.ranks)))


@case
def rooted(s):
    root = s.size - 1
    s.call(dist.broadcast, x := s.mine(2, 3).T, root)
    same(x, s.of(root, 2, 3).T)
    s.call(dist.reduce, x := s.mine(4), root)
    same(x, s.total(4) if s.rank == root else s.mine(4))
    parts = [s.blank(2, 2) for _ in s.ranks] if s.rank == root else None
    s.call(dist.gather, s.mine(2, 2), parts, root)
    same(parts, parts and [s.of(rank, 2, 2) for rank in s.ranks])
    s.call(dist.scatter, x := s.blank(2, 2), parts, root)
    same(x, s.mine(2, 2))
    if hasattr(dist, "gather_single"):  # PyTorch 2.14 added it.
        s.call(dist.gather_single, x, out := parts and s.blank(s.size, 2, 2), root)
        same(out, parts and torch.stack(parts))


@case
def all_gather(s):
    for rows in ([2] * s.size, s.ranks):
        s.call(dist.all_gather, parts := [s.blank(n, 3) for n in rows], s.mine(rows[s.rank], 3))
        same(parts, [s.of(rank, rows[rank], 3) for rank in s.ranks])
    stacked = torch.stack([s.of(rank, 2, 3) for rank in s.ranks])
    s.call(dist.all_gather_into_tensor, out := s.blank(s.size, 2, 3), s.mine(2, 3))
    same(out, stacked)
    out = s.blank(s.size * 2, 3)
    s.call(dist.all_gather_into_tensor, out, out.chunk(s.size)[s.rank].copy_(s.mine(2, 3)))
    same(out, stacked.flatten(0, 1))


@case
def reduce_scatter(s):
    for rows in ([2] * s.size, s.ranks):
        s.call(dist.reduce_scatter, out := s.blank(rows[s.rank]), [s.mine(n) for n in rows])
        same(out, s.total(rows[s.rank]))
    s.call(dist.reduce_scatter_tensor, out := s.blank(3), s.mine(s.size, 3))
    same(out, s.total(s.size, 3)[s.rank])


@case
def all_to_all(s):
    s.call(dist.all_to_all_single, out := s.blank(s.size, 2), s.mine(s.size, 2))
    same(out, torch.stack([s.of(rank, s.size, 2)[s.rank] for rank in s.ranks]))
    rows, received = list(s.ranks), [s.rank] * s.size  # Rank r gets r rows from each rank.
    expected = [s.of(rank, sum(rows), 2).split(rows)[s.rank] for rank in s.ranks]
    x = s.mine(sum(rows), 2)
    s.call(dist.all_to_all_single, out := s.blank(sum(received), 2), x, received, rows)
    same(out, torch.cat(expected))
    s.call(dist.all_to_all, parts := [s.blank(n, 2) for n in received], list(x.split(rows)))
    same(parts, expected)


@case
def coalesced(s):
    s.call(dist.all_reduce_coalesced, tensors := [s.mine(2), s.mine(3)])
    same(tensors, [s.total(2), s.total(3)])
    outputs = [[s.blank(2), s.blank(3)] for _ in s.ranks]
    s.call(dist.all_gather_coalesced, outputs, [s.mine(2), s.mine(3)])
    same(outputs, [[s.of(rank, 2), s.of(rank, 3)] for rank in s.ranks])


@case
def barrier(s):
    s.call(dist.barrier)


def functional_collectives(handle, device):
    """These call the group from C++."""
    s, group = Scene(device, "blocking"), dist.group.WORLD
    everyone = torch.cat([s.of(rank, s.size, 2) for rank in s.ranks])
    x, total = s.mine(s.size, 2), s.total(s.size, 2)
    same(functional.all_reduce(x, "sum", group).wait(), total)
    same(functional.broadcast(x, 1, group).wait(), s.of(1, s.size, 2))
    same(functional.all_gather_tensor(x, 0, group).wait(), everyone)
    same(functional.reduce_scatter_tensor(x, "sum", 0, group).wait(), total[s.rank, None])
    same(functional.all_to_all_single(x, None, None, group).wait(), everyone[s.rank :: s.size])
    # DTensor moves a shard to another dimension with this, but only on a GPU.
    columns = torch.ops._dtensor.shard_dim_alltoall(s.mine(2, s.size), 0, 1, group.group_name)
    same(columns, torch.cat([s.of(rank, 2, s.size) for rank in s.ranks])[:, s.rank, None])
    dist.all_reduce(pending := functional.all_reduce(x, "sum", group))
    same(pending.wait(), total * s.size)


def objects(handle, device):
    rank, ranks = handle.rank, range(handle.size)
    dist.all_gather_object(everyone := [None] * handle.size, "x" * rank)
    assert everyone == ["x" * r for r in ranks], everyone
    dist.broadcast_object_list(box := [{"from": rank}], src=1)
    assert box == [{"from": 1}], box
    dist.gather_object(rank, gathered := [None] * handle.size if rank == 1 else None, dst=1)
    assert gathered == (list(ranks) if rank == 1 else None), gathered
    dist.scatter_object_list(box, everyone if rank == 1 else None, src=1)
    assert box == ["x" * rank], box
    if rank == 0:
        dist.send_object_list(["hello"], dst=1)
    elif rank == 1:
        dist.recv_object_list(box, src=0)
        assert box == ["hello"], box


def a_barrier_completes_earlier_calls(handle, device):
    for how in "blocking", "wait":
        s = Scene(device, how)
        outputs, strided, large = [s.blank(2) for _ in s.ranks], s.mine(3, 2).T, s.mine(1 << 20)
        dist.all_gather(outputs, s.mine(2), async_op=True)
        dist.all_reduce(strided, async_op=True)
        dist.all_reduce(large, async_op=True)
        s.call(dist.barrier)
        same(large, s.total(1 << 20))
        same(strided, s.total(3, 2).T)
        same(outputs, [s.of(rank, 2) for rank in s.ranks])


def short_forms(handle, device):
    s, group, most = Scene(device, "wait"), dist.group.WORLD, dist.ReduceOp.MAX
    everyone = [s.of(rank, 2) for rank in s.ranks]
    largest, outputs = torch.stack(everyone).amax(0), [s.blank(2) for _ in s.ranks]
    for call, expected in [
        (group.allreduce, s.total(2)),
        (lambda x: group.allreduce([x], most), largest),
        (lambda x: group.allreduce(x, op=most, timeout=timedelta(9)), largest),
        (lambda x: group.broadcast(x, 1), everyone[1]),
        (lambda x: group.reduce(x, 2, most), largest if s.rank == 2 else s.mine(2)),
        (lambda x: group.scatter(x, everyone[::-1] * (s.rank == 1), 1), everyone[-1 - s.rank]),
        (lambda x: group.reduce_scatter(x, [s.mine(2)] * s.size, most), largest),
    ]:
        call(x := s.mine(2)).wait()
        same(x, expected)
    group.gather(outputs * (s.rank == 3), s.mine(2), root=3).wait()
    same(outputs, everyone if s.rank == 3 else [s.blank(2)] * s.size)
    group.allgather(outputs, -s.mine(2)).wait()
    same(outputs, [-x for x in everyone])
    group.alltoall(outputs, [s.mine(2)] * s.size, timedelta(9)).wait()
    same(outputs, everyone)
    group.alltoall_base(x := s.blank(s.size, 2), s.mine(2).repeat(s.size, 1), [], []).wait()
    same(x, torch.stack(everyone))
    group.barrier(timedelta(9)).wait()


def messages(handle, device):
    s = Scene(device, "blocking")
    right, left = (s.rank + 1) % s.size, (s.rank - 1) % s.size
    if s.rank == 0:
        dist.send(s.mine(3, 2).T, 1)
    elif s.rank == 1:
        out = s.blank(3, 2)
        assert dist.recv(out.T, 0) == 0
        same(out, s.of(0, 3, 2))
    # Every rank sends first, and more than a transport buffers.
    count = 1 << 21
    inbox = [s.blank(count), s.blank(2), s.blank(3)]
    batch = [
        dist.P2POp(dist.isend, s.mine(count), right),
        dist.P2POp(dist.isend, s.mine(2), right),
        dist.P2POp(dist.isend, s.mine(3), left),
        *map(dist.P2POp, [dist.irecv] * 3, inbox, [left, left, right]),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(inbox, [s.of(left, count), s.of(left, 2), s.of(right, 3)])
    # A send that is waited for only after a collective has to go out before it.
    sending = dist.isend(s.mine(2), 1) if s.rank == 0 else None
    if s.rank == 1:
        dist.irecv(out := s.blank(2), 0).get_future().wait()
        same(out, s.of(0, 2))
    dist.barrier()
    if sending:
        sending.wait()
    with pytest.raises(ValueError, match="9 is not a rank of this group"):
        dist.group.WORLD.send([s.mine(1)], 9, 0)
