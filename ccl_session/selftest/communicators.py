"""The suite's calls that make and free communicators."""

from __future__ import annotations

from ccl_session import StaleCommunicatorError
from ccl_session.selftest.checker import Checker


def check_communicators(checker: Checker) -> None:
    comm, world_rank = checker.comm, checker.handle.rank
    # The even ranks and the odd ones make their groups at the same time, each in reverse order.
    members = [rank for rank in reversed(range(comm.size)) if rank % 2 == comm.rank % 2]
    private = comm.dup("ccl-session check")
    group = private.group(members)
    checker.check_equal("dup is cached", comm.dup("ccl-session check") is private, True)
    checker.check_equal("group is cached", private.group(members) is group, True)
    checker.check_equal("dup", private.allgather(world_rank).tolist(), comm.ranks)
    private.free()
    expected = [comm.ranks[rank] for rank in members]
    checker.check_equal("group", group.allgather(world_rank).tolist(), expected)
    group.free()
    try:
        group.barrier()
    except StaleCommunicatorError:
        checker.verified += 1
    else:
        checker.fail("a call after free", "it ran, but should be refused")
