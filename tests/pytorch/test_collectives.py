import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor

from ccl_session import CollectiveMismatchError, CommsTimeoutError, UnsupportedOpError
from ccl_session.torch import device_mesh
from tests.helpers import created, until
from tests.pytorch import cases
from tests.pytorch.support import on_ranks


@pytest.mark.parametrize("how", ["blocking", "wait", "future"])
def test_every_collective(comms, how):
    assert on_ranks(comms, cases.run_all, how) == [len(cases.CASES)] * 4


@pytest.mark.parametrize(
    "body",
    [
        cases.functional_collectives,
        cases.objects,
        cases.messages,
        cases.short_forms,
        cases.a_barrier_completes_earlier_calls,
    ],
)
def test_other_calls(comms, body):
    on_ranks(comms, body)


@pytest.mark.gpu
def test_cuda_tensors_on_a_host_backend(cpu_comms):
    on_ranks(cpu_comms, cases.run_all, "future", device="cuda")
    on_ranks(cpu_comms, cases.messages, device="cuda")


@pytest.mark.gpu
def test_a_call_keeps_its_place_between_the_kernels_of_a_side_stream(live_session):
    def body(handle, device):
        for how in ("blocking", "wait", "future"):
            x = torch.zeros(1 << 20, device=device)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(100_000_000 * (handle.rank % 2))
                cases.Scene(device, how).call(dist.all_reduce, x.add_(1))
                assert (x * 2).unique().tolist() == [8], how

    on_ranks(live_session("gpu"), body)


@pytest.mark.gpu
def test_the_default_stream_computes_while_a_call_waits_for_a_peer(live_session):
    def body(handle, device):
        x, y = torch.ones(2, 4, device=device).clone().unbind()
        y.add_(1)  # Loading a kernel may wait for the whole GPU, so load it first.
        dist.barrier()
        if handle.rank == 3:
            handle.world.recv_object(0)
        work = dist.all_reduce(x, async_op=True)
        future = work.get_future()
        if handle.rank == 0:
            y.add_(1)
            until(torch.cuda.current_stream().record_event().query, 10)
            assert not work.is_completed()
            handle.world.send_object("go", 3)
        return future.wait()[0].tolist()

    assert on_ranks(live_session("gpu"), body) == [[4] * 4] * 4


def test_an_async_call_returns_before_its_peers_call(cpu_comms):
    def body(handle, device):
        x = torch.ones(2)
        if handle.rank:
            dist.recv(torch.empty(1), 0)
        work = dist.all_reduce(x, async_op=True)
        doubled = work.get_future().then(lambda done: 2 * done.value()[0])
        if handle.rank == 0:
            with pytest.raises(CommsTimeoutError, match=r"not complete after 0\.05 s"):
                work.wait(timedelta(seconds=0.05))
            assert not work.is_completed()
            assert not doubled.done()
            for rank in (1, 2, 3):
                dist.send(torch.ones(1), rank)
        until(work.is_completed)
        return work.result()[0].tolist(), doubled.wait().tolist()

    assert on_ranks(cpu_comms, body) == [([4, 4], [8, 8])] * 4


def test_calls_from_callbacks_come_in_the_same_order_on_all_ranks(cpu_comms):
    def body(handle, device):
        inner, outer = torch.tensor(1), torch.tensor(100)

        def callback(done):
            time.sleep(0.2 * (handle.rank % 2))
            dist.all_reduce(inner, async_op=True).get_future().wait()

        time.sleep(0.1 * (handle.rank == 0))
        first = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(callback)
        time.sleep(0.15)
        dist.all_reduce(outer)
        first.wait()
        return inner.item(), outer.item()

    assert on_ranks(cpu_comms, body) == [(4, 400)] * 4


def test_the_end_of_the_block_completes_what_nobody_waited_for(cpu_comms):
    def body(handle, device):
        dist.all_gather(
            parts := list(torch.zeros(4, 1)), torch.tensor([handle.rank + 1.0]), async_op=True
        )
        return parts

    assert torch.cat(on_ranks(cpu_comms, body)[0]).tolist() == [1, 2, 3, 4]


def test_messages_match_by_tag(cpu_comms):
    def body(handle, device):
        peer, inbox = handle.rank ^ 1, torch.zeros(2, 1)
        works = [dist.isend(torch.tensor([tag + 1.0]), peer, tag=tag) for tag in (1, 0)]
        works += [dist.irecv(inbox[tag], peer, tag=tag) for tag in (0, 1)]
        assert all(work.wait() for work in works)
        return inbox.tolist()

    assert on_ranks(cpu_comms, body) == [[[1], [2]]] * 4


def test_new_group(comms):
    def body(handle, device):
        def total(group):
            dist.all_reduce(x := torch.tensor([handle.rank], device=device), group=group)
            return x.item()

        rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        odd_ones = dist.new_group([0, 1, 3])
        if handle.rank != 2:
            dist.broadcast(x := torch.tensor([handle.rank], device=device), 3, group=odd_ones)
            assert (x.item(), total(odd_ones)) == (3, 4)
        return total(rows[handle.rank // 2]), dist.get_rank(odd_ones)

    before = created(comms)
    for _ in range(2):
        assert on_ranks(comms, body) == [(1, 0), (1, 1), (5, -1), (5, 2)]
        assert created(comms) == [n + (rank != 2) for rank, n in enumerate(before)]


def test_groups_of_the_same_ranks_are_separate_channels(cpu_comms):
    def body(handle, device):
        groups = [None, dist.new_group(), dist.new_group()]
        values = [torch.tensor(10**i) for i in range(3)]
        order = [(i + handle.rank) % 3 for i in range(3)]
        for work in [dist.all_reduce(values[i], group=groups[i], async_op=True) for i in order]:
            work.wait()
        dist.destroy_process_group(groups[1])
        dist.barrier(dist.new_group(use_local_synchronization=True))
        return list(map(int, values))

    assert on_ranks(cpu_comms, body) == [[4, 40, 400]] * 4


def test_bad_calls_are_refused_before_anything_is_sent(cpu_comms):
    def body(handle, device):
        one, four = torch.ones(1), torch.ones(4)
        replicated = distribute_tensor(one, device_mesh(handle), [Replicate()] * 2)
        refusals = [
            (ValueError, "has 1 elements, but needs 4", dist.all_gather_into_tensor, one, one),
            (ValueError, "has 1 elements, but needs 4", dist.reduce_scatter_tensor, one, one),
            (ValueError, "2 entries, but the group has 4", dist.all_gather, [one, one], one),
            (ValueError, "cannot share equally", dist.all_to_all_single, one, one),
            (ValueError, "add up to 8", dist.all_to_all_single, four, four, None, [2] * 4),
            (TypeError, "has dtype", dist.all_gather_into_tensor, four.double(), one),
            (TypeError, "not a DTensor", dist.all_reduce, replicated),
            (UnsupportedOpError, "on meta", dist.all_reduce, one.to("meta")),
            (UnsupportedOpError, "only all_reduce", dist.broadcast, one.to_sparse(), 0),
            (UnsupportedOpError, "summed", dist.all_reduce, one.to_sparse(), dist.ReduceOp.MAX),
            (UnsupportedOpError, "bitwise", dist.all_reduce, one, dist.ReduceOp.BOR),
            (UnsupportedOpError, "from any rank", dist.recv, one),
            (UnsupportedOpError, "without backend=", lambda: dist.new_group(backend="gloo")),
        ]
        for kind, message, function, *args in refusals:
            with pytest.raises(kind, match=message):
                function(*args)
        dist.all_reduce(one)
        return one.item()

    assert on_ranks(cpu_comms, body) == [4] * 4


def test_split_sizes_that_disagree_with_the_senders_are_an_error(cpu_comms):
    def body(handle, device):
        dist.all_to_all_single(torch.empty(4), torch.ones(4), [2, 0, 1, 1], [1] * 4)

    with pytest.raises(ValueError, match=r"sent \[1, 1, 1, 1\] .* expects \[2, 0, 1, 1\]"):
        on_ranks(cpu_comms, body)


def test_a_mismatch_names_the_line_of_the_program(cpu_comms):
    def body(handle, device):
        dist.all_reduce(torch.ones(2 + (handle.rank == 1)))

    with pytest.raises(CollectiveMismatchError, match=r"(?s)shape=\(3,\).*test_collectives\.py"):
        on_ranks(cpu_comms, body)
