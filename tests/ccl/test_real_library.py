"""The binding against NVIDIA's own library, as far as that goes without a GPU."""

import ctypes
import importlib.metadata
import os
import socket

import psutil
import pytest

from ccl_session import BackendUnavailableError, CommsError
from ccl_session.backends import make_unique_id
from ccl_session.backends.ccl.binding import OPTIONAL, REQUIRED, UniqueId
from ccl_session.backends.ccl.discovery import load_library
from tests.ccl.cluster import LOOPBACK, forget_environment
from tests.ccl.conftest import skip_outside_ci
from tests.ccl.processes import in_new_process


@pytest.fixture(scope="module")
def wheel():
    for name in ("nvidia-nccl-cu13", "nvidia-nccl-cu12"):
        for distribution in importlib.metadata.distributions(name=name):
            return distribution
    return skip_outside_ci("NVIDIA's NCCL wheel is not installed")


def path_in(wheel):
    return os.path.realpath(wheel.locate_file("nvidia/nccl/lib/libnccl.so.2"))


def describe():
    library = load_library("nccl")
    missing = [name for name in REQUIRED | OPTIONAL if not library.has(name)]
    return os.path.realpath(library.path), library.version_text, missing


def test_the_wheels_library_is_found_with_its_version_and_all_symbols(wheel):
    assert in_new_process(describe) == (path_in(wheel), wheel.version.partition(".post")[0], [])


def test_it_is_not_taken_for_rccl(wheel):
    with pytest.raises(BackendUnavailableError, match="is NCCL, not RCCL"):
        in_new_process(load_library, "rccl", path_in(wheel))


def address_in(unique_id):
    """An ID is a tag of eight bytes, and then a ``sockaddr_in``."""
    return socket.inet_ntoa(unique_id[12:16]), int.from_bytes(unique_id[10:12])


def make_ids():
    forget_environment()
    ids = [make_unique_id("nccl", LOOPBACK) for _ in range(2)]
    sockets = psutil.Process().net_connections("tcp")
    return ids, {tuple(entry.laddr) for entry in sockets if entry.status == psutil.CONN_LISTEN}


def test_each_id_names_a_listener_on_the_sessions_interface(wheel):
    ids, listeners = in_new_process(make_ids)
    assert [len(unique_id) for unique_id in ids] == [128, 128]
    assert len(listeners) == 2
    assert set(map(address_in, ids)) == listeners
    assert {host for host, _ in listeners} == {"127.0.0.1"}


def id_with_port_ff00():
    forget_environment()
    # With this the library only writes the address into the ID, and opens nothing.
    os.environ["NCCL_COMM_ID"] = f"127.0.0.1:{0xFF00}"
    library = load_library("nccl")
    unique_id, received = library.unique_id(), []

    def init(comm, size, id_by_value, rank, config):
        received.append((size, bytes(id_by_value), rank))
        return 0

    as_declared = ctypes.CFUNCTYPE(ctypes.c_int, *library.api.ncclCommInitRankConfig.argtypes)
    as_declared(init)(None, 5, UniqueId.from_buffer_copy(unique_id), 4, None)
    return unique_id, received


def test_an_id_with_the_bytes_00_and_ff_survives_the_binding(wheel):
    unique_id, received = in_new_process(id_with_port_ff00)
    assert len(unique_id) == 128
    assert unique_id[10:16] == bytes([0xFF, 0x00, 127, 0, 0, 1])
    assert received == [(5, unique_id, 4)]


def end_one_group_too_many():
    library = load_library("nccl")
    library.check(library.api.ncclGroupEnd(), "ncclGroupEnd")


def test_errors_carry_the_librarys_words(wheel):
    expected = "NCCL failed in ncclGroupEnd with result 5: invalid usage.*not in a group call"
    with pytest.raises(CommsError, match=expected):
        in_new_process(end_one_group_too_many)
