"""Members that cannot form a GPU session are refused by name, before the library starts."""

import os
import socket
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import dask
import psutil
import pytest

from ccl_session import BackendUnavailableError
from ccl_session.backends import probe
from tests.ccl.cluster import LOOPBACK, forget_environment, set_gpu, use_standin
from tests.ccl.jobs import RANK_SUMS, rank_sums
from tests.ccl.processes import in_new_process


def refusal(rig, backend, error=BackendUnavailableError, **options):
    with pytest.raises(error) as caught:
        rig.start(backend, **options)
    rig.assert_library_unstarted()
    return str(caught.value)


def has_line(message, *parts):
    return any(all(str(part) in line for part in parts) for line in message.splitlines())


def test_different_versions_are_listed_with_their_paths(rig):
    rig.equip("rccl-2.21", ranks=[1])
    message = refusal(rig, "rccl")
    libraries = [("2.27.7", "rccl"), ("2.21.5", "rccl-2.21"), ("2.27.7", "rccl")]
    for worker, (version, variant) in zip(rig.workers, libraries, strict=True):
        assert has_line(message, worker, version, rig.build.path(variant))


@pytest.mark.parametrize("backend", ["nccl", "rccl"])
def test_different_vendors_are_listed_with_their_versions_and_paths(rig, backend):
    rig.equip("nccl", "sm90", ranks=[2])
    message = refusal(rig, backend)
    assert "GPUs of one maker" in message
    libraries = [("2.27.7", "rccl"), ("2.27.7", "rccl"), ("2.28.9", "nccl")]
    for worker, (version, variant) in zip(rig.workers, libraries, strict=True):
        assert has_line(message, worker, version, rig.build.path(variant)), message


def test_the_other_vendors_backend_never_falls_back(rig):
    assert "use backend='rccl'" in refusal(rig, "nccl")


def test_a_library_of_the_other_vendor_than_the_gpu(rig):
    rig.equip("nccl", "gfx942", ranks=[1])
    message = refusal(rig, "rccl")
    assert has_line(message, rig.workers[1], rig.build.path("nccl"), "is NCCL, not RCCL")


def test_a_missing_library_names_the_worker_and_what_to_install(rig):
    rig.equip("rccl-absent", ranks=[1])
    message = refusal(rig, "rccl")
    assert has_line(message, rig.workers[1], rig.build.path("rccl-absent"), "ccl-session[rocm]")
    assert not has_line(message, rig.workers[0], "rccl-absent")
    rig.equip()
    assert rig.start("rccl").run(rank_sums) == RANK_SUMS


def test_a_worker_without_a_gpu(rig):
    rig.set_fault(2, "no-device")
    assert has_line(refusal(rig, "rccl"), rig.workers[2], "finds no GPU")


@pytest.mark.parametrize(("backend", "architecture"), [("rccl", "gfx942"), ("nccl", "sm90")])
def test_two_ranks_on_one_gpu_are_both_named(rig, backend, architecture):
    rig.equip(backend, architecture)
    rig.equip(backend, architecture, ranks=[0, 2], bus_id="0000:07:00.0")
    message = refusal(rig, backend)
    assert has_line(message, rig.workers[0], rig.workers[2], "0000:07:00.0", "share_gpu=True")
    assert rig.workers[1] not in message


def test_mig_slices_of_one_gpu_are_told_apart_and_need_share_gpu(rig):
    for rank in range(3):
        rig.equip("nccl", "sm90", ranks=[rank], bus_id="0000:07:00.0", slice=rank)
    message = refusal(rig, "nccl")
    assert has_line(message, *rig.workers[:2], "MIG slices", "NCCL 2.28.9", "share_gpu=True")
    assert rig.start("nccl", share_gpu=True).run(rank_sums) == RANK_SUMS


def test_an_old_cupy_is_refused(rig, request):
    request.addfinalizer(lambda: rig.on(1, lambda: mock.patch.stopall()))
    rig.on(1, lambda: mock.patch("cupy.__version__", "14.0.1").start())
    assert has_line(refusal(rig, "rccl"), rig.workers[1], "14.0.1", "14.1 or later")


def test_members_must_agree_on_blocking_communicators(rig):
    rig.on(1, lambda: os.environ.update(NCCL_COMM_BLOCKING="0"))
    assert has_line(refusal(rig, "rccl"), f"{rig.workers[1]} would not", "NCCL_COMM_BLOCKING")


def probe_with_ucx(build, backend, architecture):
    use_standin(str(build.device))
    set_gpu(architecture=architecture)
    forget_environment()
    probe(backend, replace(LOOPBACK, comms_p2p=True, library=str(build.path(backend))))


def test_rccl_refuses_the_ucx_of_nvidias_wheel(build):
    in_new_process(probe_with_ucx, build, "nccl", "sm90")
    with pytest.raises(BackendUnavailableError, match=r"supports AMD GPUs.*no libuct_rocm"):
        in_new_process(probe_with_ucx, build, "rccl", "gfx942")


def test_a_grid_that_does_not_fit_makes_no_id(rig):
    assert "does not fit 3 workers" in refusal(rig, "rccl", ValueError, prows=2)


def test_an_unknown_interface_lists_the_known_ones(rig):
    assert has_line(refusal(rig, "rccl", ValueError, interface="nowhere0"), "'nowhere0'", "'lo'")


def test_an_interface_filter_that_matches_nothing_never_reaches_the_library(rig):
    """The library would stay unusable in that process, even after the variable is corrected."""
    rig.on(1, lambda: os.environ.update(NCCL_SOCKET_IFNAME="nowhere0"))
    message = refusal(rig, "rccl")
    assert has_line(message, rig.workers[1], "NCCL_SOCKET_IFNAME", "nowhere0")


def test_a_forbidden_variable_names_its_worker(rig):
    rig.on(1, lambda: os.environ.update(NCCL_COMM_BLOCKING="1"))
    assert has_line(refusal(rig, "rccl"), rig.workers[1], "NCCL_COMM_BLOCKING")


def add_interface():
    alias = [SimpleNamespace(family=socket.AF_INET, address="127.0.0.2")]
    mock.patch("psutil.net_if_addrs", return_value=psutil.net_if_addrs() | {"ib9": alias}).start()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"share_gpu": True}, "share_gpu=True conflicts with share_gpu=False"),
        ({"interface": "ib9"}, "interface=ib9 conflicts with interface=lo"),
    ],
)
def test_what_the_library_reads_once_cannot_change(rig, request, options, expected):
    rig.client.run(add_interface)
    request.addfinalizer(lambda: rig.client.run(lambda: mock.patch.stopall()))
    first = rig.start("rccl")
    with pytest.raises(ValueError, match=expected):
        rig.start("rccl", **options)
    assert len(rig.events("id")) == 1
    assert first.run(rank_sums) == rig.start("rccl", interface="lo").run(rank_sums) == RANK_SUMS


@pytest.mark.parametrize("location", ["client", "scheduler"])
def test_a_refused_init_makes_no_id_at_any_root_location(rig, location):
    rig.equip(bus_id="0000:07:00.0")
    with dask.config.set({"ccl-session.library": str(rig.build.path("rccl"))}):
        assert "both use the GPU" in refusal(rig, "rccl", nccl_root_location=location)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"variant": "rccl-2.21"}, "2.21.5"),
        ({"variant": "rccl-absent"}, "rccl-absent"),
        ({"variant": "nccl", "architecture": "sm90"}, "one maker"),
        ({"bus_id": "0000:00:00.0"}, "share_gpu=True"),
        ({"fault": "no-device"}, "finds no GPU"),
    ],
    ids=["version", "missing", "vendor", "shared", "no-device"],
)
def test_auto_says_why_it_passes_over_gpus(rig, change, reason):
    rig.equip(ranks=[1], **change)
    with pytest.warns(RuntimeWarning, match="leaves GPUs unused") as caught:
        comms = rig.start("auto")
    assert any(has_line(str(warning.message), rig.workers[1], reason) for warning in caught)
    assert comms.backend == "tcp"
    assert comms.run(rank_sums) == RANK_SUMS
    rig.assert_library_unstarted()


def test_auto_warns_when_no_worker_has_the_library(rig):
    """Their CuPy counts GPUs, so these go unused."""
    rig.equip("rccl-absent")
    with pytest.warns(RuntimeWarning, match="rccl cannot run") as caught:
        assert rig.start("auto").backend == "tcp"
    assert len(caught) == 1
