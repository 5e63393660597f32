"""Operations that the library lacks, or gets wrong."""

import numpy as np
import pytest

from ccl_session import ANY_SOURCE, ANY_TAG, CollectiveMismatchError, ReduceOp, UnsupportedOpError
from ccl_session.backends.ccl.kernels import OPS
from tests.ccl.jobs import RANK_SUMS, assert_counts_agree, rank_sums, raw_allreduce
from tests.collectives import test_derived, test_mpi_operations, test_object_messages

BITS = np.array([[0b1100, 0b0111, -1], [0b1010, 0b0110, 5], [0b1001, 0b1110, 4]], np.int32)
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def test_bitwise_operations_are_refused_before_the_library_sees_them(rig):
    def job(handle):
        for op in [*BITWISE, *BITWISE.values(), ReduceOp.BXOR]:
            for comm in (handle.world, handle.row):
                for call in (comm.allreduce, comm.reduce, comm.reduce_scatter):
                    with pytest.raises(UnsupportedOpError, match=r"rccl has no b.*emulate=True"):
                        call(handle.xp.asarray(BITS[handle.rank]), op)

    comms = rig.start("rccl")
    before = rig.events("reduce"), rig.events("move")
    comms.run(job)
    assert (rig.events("reduce"), rig.events("move")) == before
    assert comms.run(rank_sums) == RANK_SUMS
    assert_counts_agree(rig, comms, [3, 3, 3])


def test_emulated_bitwise_operations_use_no_reduction_of_the_library(rig):
    def job(handle):
        x = handle.xp.asarray(BITS[handle.rank])
        return [handle.world.allreduce(x, op, emulate=True).tolist() for op in BITWISE]

    comms = rig.start("rccl")
    before = rig.events("reduce")
    assert comms.run(job) == [[ufunc.reduce(BITS).tolist() for ufunc in BITWISE.values()]] * 3
    assert rig.events("reduce") == before


def test_the_librarys_integer_avg_wraps_and_ours_does_not(rig):
    types = [np.iinfo(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]

    def job(handle):
        means = []
        for info in types:
            x = np.array([info.max - handle.rank, info.min + (handle.rank == 0)], info.dtype)
            means.append(handle.world.allreduce(handle.xp.asarray(x), "avg").tolist())
        return means

    comms = rig.start("rccl")
    assert comms.run(job) == [[[info.max - 1, info.min + (info.min < 0)] for info in types]] * 3
    assert "avg" not in {event.op for event in rig.events("reduce")}
    raw = comms.run(lambda h: raw_allreduce(h, h.xp.full(1, 100, "int8"), 0, OPS["avg"]).item())
    assert raw == [(300 - 256) // 3] * 3


def test_objects_pass_on_the_host_while_a_collective_is_stuck_on_the_gpu(pair):
    def job(handle):
        world, x = handle.world, handle.xp.ones(1)
        world.allreduce(x).item()  # A first call may wait for its peer, in order to connect.
        if handle.rank == 1:
            note = world.recv_object(ANY_SOURCE, ANY_TAG)
        world.allreduce(x, out=x)
        if handle.rank == 0:
            world.send_object(note := "go", 1, 3)
        return note, x.item()

    assert pair.run(job) == [("go", 2)] * 2


def test_a_wait_for_an_object_behind_a_stuck_collective_is_diagnosed(pair):
    def job(handle):
        if handle.rank == 0:
            handle.world.barrier()
        handle.world.recv_object(ANY_SOURCE)

    with pytest.raises(CollectiveMismatchError, match=r"(?s)no rank can send.*barrier"):
        pair.run(job)
    assert pair.run(lambda handle: handle.world.alltoall_object([handle.rank] * 2)) == [[0, 1]] * 2


@pytest.mark.parametrize("check", [False, True])
def test_what_mpi_programs_need_runs_without_comms_p2p(rig, check):
    comms = rig.start("rccl", prows=1, check=check)
    test_derived.test_only_members_make_a_group_and_it_is_built_once_until_freed(comms)
    test_object_messages.test_a_task_farm(comms)
    test_object_messages.test_a_halo_exchange_needs_no_special_case_at_the_ends(comms)
    test_mpi_operations.test_scans_of_scalars_into_out_and_of_nothing(comms)
    test_mpi_operations.test_pairs_as_tuples_and_records_keep_a_large_index_exact(comms)
    test_mpi_operations.test_a_custom_function_gets_whole_operands_of_the_callers_kind(comms)
    test_mpi_operations.test_any_rank_may_give_gatherv_the_counts(comms)
    test_mpi_operations.test_wrong_counts_at_the_root_of_gatherv_fail_the_job(comms)
