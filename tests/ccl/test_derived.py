"""``dup``, ``group`` and ``free`` on native communicators."""

import pytest

from tests.ccl.jobs import RANK_SUMS, assert_counts_agree, rank_sums


@pytest.mark.parametrize("variant", ["rccl", "rccl-2.17"])
def test_a_group_is_built_by_its_members_and_free_releases_it(rig, variant):
    def use(handle):
        if handle.rank != 1:
            return handle.world.group([2, 0]).allgather(handle.xp.full(1, handle.rank)).tolist()
        return None

    rig.equip(variant)
    comms = rig.start("rccl")
    before = rig.build.unfreed()
    for _ in range(2):
        assert comms.run(use) == [[2, 0], None, [2, 0]]
    assert_counts_agree(rig, comms, [4, 3, 4])
    assert rig.build.unfreed() > before
    comms.run(lambda handle: handle.rank == 1 or handle.world.group([2, 0]).free())
    assert rig.build.unfreed() == before
    assert comms.run(rank_sums) == RANK_SUMS


def test_a_rank_that_fails_ends_the_others_free_and_the_dup_is_rebuilt(pair):
    def job(handle):
        handle.state["private"] = private = handle.world.dup("library")
        if handle.rank == 0:
            raise KeyError("planned")
        private.free()

    def use_and_free(handle):
        private = handle.state.pop("private")
        request = private.iallreduce(handle.xp.full(2, handle.rank + 1))
        private.free()
        return request.wait().tolist(), handle.world.allreduce(handle.xp.ones(1)).item()

    with pytest.raises(KeyError):
        pair.run(job)
    assert pair.run(use_and_free) == [([3, 3], 2)] * 2
