"""The variables that the library reads once in a process."""

import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from ccl_session import BackendUnavailableError
from ccl_session.backends.ccl import environment
from ccl_session.backends.ccl.vendors import VENDORS
from ccl_session.backends.network import locate
from tests.ccl.cluster import LOOPBACK

SHARING = replace(LOOPBACK, share_gpu=True)
apply_environment = partial(environment.apply_environment, VENDORS["nccl"])
check_environment = partial(environment.check_environment, VENDORS["nccl"])


@pytest.fixture(autouse=True)
def variables(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "_SYSTEM_FOLDER", str(tmp_path))
    monkeypatch.setattr(environment, "_first_settings", None)
    monkeypatch.setattr(os, "environ", variables := {"HOME": str(tmp_path)})
    return variables


def test_dasks_interface_is_matched_exactly(variables):
    apply_environment(LOOPBACK)
    assert variables["NCCL_SOCKET_IFNAME"] == "=lo"
    assert "NCCL_HOSTID" not in variables


@pytest.mark.parametrize("own", ["l", "nowhere0,lo", "=lo", "^nowhere", "^=l"])
def test_the_users_filter_beats_the_default(variables, own):
    variables["NCCL_SOCKET_IFNAME"] = own
    apply_environment(LOOPBACK)
    assert variables["NCCL_SOCKET_IFNAME"] == own


def test_a_chosen_interface_beats_the_users_filter(variables):
    variables["NCCL_SOCKET_IFNAME"] = "nowhere0"
    apply_environment(replace(LOOPBACK, interface_is_chosen=True))
    assert variables["NCCL_SOCKET_IFNAME"] == "=lo"


def test_an_address_on_no_known_interface_leaves_the_choice_to_the_library(variables):
    apply_environment(replace(LOOPBACK, interface=None))
    assert "NCCL_SOCKET_IFNAME" not in variables


def test_share_gpu_makes_each_process_a_host(variables):
    apply_environment(SHARING)
    assert str(os.getpid()) in variables["NCCL_HOSTID"]
    assert variables["NCCL_NET"] == "Socket"


def test_checking_fixes_nothing(variables):
    check_environment(SHARING)
    assert not [name for name in variables if name.startswith("NCCL")]
    apply_environment(LOOPBACK)


def test_a_conflict_changes_nothing(variables):
    apply_environment(LOOPBACK)
    with pytest.raises(ValueError, match=r"share_gpu=True conflicts.*restart"):
        apply_environment(SHARING)
    assert "NCCL_HOSTID" not in variables
    apply_environment(LOOPBACK)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NCCL_COMM_ID", "127.0.0.1:9"),
        ("NCCL_COMM_BLOCKING", "1"),
        ("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1"),
    ],
)
def test_variables_that_defeat_abort_or_rendezvous_are_refused(variables, name, value):
    variables[name] = value
    with pytest.raises(BackendUnavailableError, match=f"{name} is set.*unset it"):
        check_environment(LOOPBACK)


@pytest.mark.parametrize(
    ("backend", "file"),
    [("nccl", "nccl.conf"), ("nccl", ".nccl.conf"), ("rccl", "rccl.conf"), ("rccl", ".rccl.conf")],
)
def test_a_filter_in_the_librarys_file_beats_the_default(variables, tmp_path, backend, file):
    (tmp_path / file).write_text("#NCCL_SOCKET_IFNAME=nowhere0\nNCCL_SOCKET_IFNAME=^nowhere\n")
    environment.apply_environment(VENDORS[backend], LOOPBACK)
    assert variables["NCCL_SOCKET_IFNAME"] == "^nowhere"


def test_the_other_vendors_file_does_not_count(variables, tmp_path):
    (tmp_path / "rccl.conf").write_text("NCCL_SOCKET_IFNAME=^nowhere\n")
    apply_environment(LOOPBACK)
    assert variables["NCCL_SOCKET_IFNAME"] == "=lo"


def test_settings_are_found_in_the_librarys_order(variables, tmp_path):
    def found():
        return environment.interface_filter(VENDORS["nccl"], LOOPBACK)

    for file in ("nccl.conf", ".nccl.conf"):
        (tmp_path / file).write_text(f"NCCL_SOCKET_IFNAME=^{file}\nNCCL_SOCKET_IFNAME=later")
        assert found() == f"^{file}"
    variables["NCCL_CONF_FILE"] = str(tmp_path / "named")
    assert found() == "^nccl.conf"
    (tmp_path / "named").write_text("NCCL_SOCKET_IFNAME=^named")
    assert found() == "^named"
    variables["NCCL_SOCKET_IFNAME"] = "^variable"
    assert found() == "^variable"


def test_share_gpu_leaves_a_network_named_in_a_file(variables, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_NET=IB\n")
    apply_environment(SHARING)
    assert "NCCL_NET" not in variables


@pytest.mark.parametrize("line", ["NCCL_COMM_BLOCKING=1", "NCCL_SOCKET_IFNAME=nowhere0"])
def test_a_refusal_names_the_file(tmp_path, line):
    (tmp_path / ".nccl.conf").write_text(line)
    with pytest.raises(BackendUnavailableError, match=f"{line[:10]}.* in {tmp_path}/.nccl.conf"):
        check_environment(LOOPBACK)


def test_an_interface_that_is_down_is_refused(variables, monkeypatch):
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"lo": SimpleNamespace(isup=False)})
    with pytest.raises(ValueError, match="interface='lo' is down"):
        locate("127.0.0.1", "lo")
    variables["NCCL_SOCKET_IFNAME"] = "=lo"
    with pytest.raises(BackendUnavailableError, match="none of the interfaces that are up"):
        check_environment(LOOPBACK)
