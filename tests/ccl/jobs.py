"""Jobs and checks that several test modules share."""

from collections import Counter
from ctypes import byref, c_int

from ccl_session.backends.ccl.binding import IN_PROGRESS

#: What ``rank_sums`` gives on the 3x1 grid.
RANK_SUMS = [[6, 1, 6], [6, 2, 6], [6, 3, 6]]


def rank_sums(handle):
    x = handle.xp.full(2, handle.rank + 1, "int32")
    return [int(comm.allreduce(x)[1]) for comm in (handle.world, handle.row, handle.col)]


def assert_counts_agree(rig, comms, expected):
    counted = Counter(event.pid for event in rig.build.created())
    reported = [stats["communicators_created"] for stats in comms.stats()]
    assert reported == [counted[pid] for pid in rig.pids] == expected


def library_of(handle):
    return handle._context.fabric.driver.library


def state_of(library, comm):
    state = c_int()
    return library.api.ncclCommGetAsyncError(comm, byref(state)) or state.value


def raw_allreduce(handle, x, type_code, op_code):
    """Calls the library in place, as foreign code does, past all of the package's precautions."""
    library, comm = library_of(handle), handle.world.native_handle
    status = library.api.ncclAllReduce(x.data.ptr, x.data.ptr, x.size, type_code, op_code, comm, 0)
    while status == IN_PROGRESS:
        status = state_of(library, comm)
    library.check(status, "ncclAllReduce")
    return x.get()
