"""The bridge's bookkeeping, on stand-ins for NCCL and RAFT. test_real_raft.py has the real ones."""

import ctypes
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest

from ccl_session import BackendUnavailableError, Handle
from ccl_session.compat import cugraph
from ccl_session.compat.raft import Comms, get_raft_comm_state, local_handle
from tests.compat.pinned import on_each_member
from tests.helpers import created

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NCCL exists only on Linux")


class RaftHandle:
    def __init__(self, n_streams):
        self.n_streams, self.row_sizes = n_streams, []


def inject(handle, nccl, size, rank, verbose):
    handle.native = ctypes.c_void_p.from_address(nccl.get_comm()).value
    handle.place = rank, size


MODULES = {
    "pylibraft": {},
    "pylibraft.common.handle": {"Handle": RaftHandle},
    "raft_dask.common.comms_utils": {"inject_comms_on_handle_coll_only": inject},
    "pylibcugraph": {},
    "pylibcugraph.comms": {"init_subcomms": lambda handle, size: handle.row_sizes.append(size)},
}


def install(present):
    for name, contents in MODULES.items():
        sys.modules[name] = module_from_spec(ModuleSpec(name, None)) if present else None
        if present:
            vars(sys.modules[name]).update(contents)


@pytest.fixture
def start(rig):
    def start(**options):
        rig.sessions.append(comms := Comms(client=rig.client, timeout=20, **options))
        return comms.init(rig.workers)

    rig.equip("nccl", "sm90")
    rig.client.run(install, True)
    return start


def describe(session_id):
    handle = local_handle(session_id)
    return id(handle), handle.native, handle.place, handle.n_streams, handle.row_sizes


def natives(comms):
    return comms.run(lambda handle: handle.blocking_native_handle())


def kinds(comms):
    return set(on_each_member(comms, lambda session_id: type(local_handle(session_id))))


def test_it_is_built_once_on_the_fourth_communicator(start):
    comms = start(streams_per_handle=2)
    assert created(comms) == [4] * 3
    first = on_each_member(comms, describe)
    expected = [(native, (rank, 3), 2, []) for rank, native in enumerate(natives(comms))]
    assert [facts[1:] for facts in first] == expected
    with pytest.warns(UserWarning, match="initialized already"):
        comms.init()
    assert on_each_member(comms, describe) == first
    assert created(comms) == [4] * 3


def test_it_follows_a_rebuild_and_recover(start):
    def fail_on_one(handle):
        handle.world.allreduce(1 / handle.rank)

    cugraph.initialize(comms := start(prows=1))
    try:
        with pytest.raises(ZeroDivisionError):
            comms.run(fail_on_one)
        comms.run(lambda handle: None)
        assert created(comms) == [7] * 3
        alone = comms.client.run(cugraph.get_worker_id, comms.sessionId)
        assert (sorted(alone.values()), created(comms)) == ([0, 1, 2], [7] * 3)
        after = on_each_member(comms, describe)
        assert [(facts[1], facts[4]) for facts in after] == [(n, [3]) for n in natives(comms)]
        assert created(comms) == [8] * 3
        comms.recover(comms.worker_addresses[:2])
        assert [facts[2] for facts in on_each_member(comms, describe)] == [(0, 2), (1, 2)]
    finally:
        cugraph.destroy()


def test_one_rank_may_ask_for_its_handle_alone(start):
    def ask(handle, session_id):
        return handle.rank == 1 and get_raft_comm_state(session_id)["handle"].place

    comms = start(check=True)
    assert comms.run(ask, comms.sessionId) == [False, (1, 3), False]


def test_it_can_be_declined(start):
    comms = start(raft_handle=False)
    assert (kinds(comms), created(comms)) == ({Handle}, [3] * 3)


def test_all_ranks_have_it_or_none(start, rig):
    rig.on(1, install, False)
    with pytest.warns(RuntimeWarning, match=f"on {rig.workers[1]}, .*install pylibraft"):
        comms = start()
    assert (kinds(comms), created(comms)) == ({Handle}, [3] * 3)
    with pytest.raises(BackendUnavailableError, match="install pylibraft"):
        start(raft_handle=True)
    assert not rig.sessions[-1].nccl_initialized


def test_the_warning_points_at_the_callers_line(start, rig):
    rig.on(1, install, False)
    rig.sessions.append(comms := Comms(client=rig.client, timeout=20))
    with pytest.warns(RuntimeWarning, match="install pylibraft") as caught, comms:
        comms.recover()
    assert [warning.filename for warning in caught] == [__file__] * 2
