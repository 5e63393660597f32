"""The variables that the library reads once in a process."""

import os
from dataclasses import replace

import pytest

from ccl_session import BackendUnavailableError
from ccl_session.backends.ccl import environment
from ccl_session.backends.ccl.environment import apply_environment, check_environment
from tests.ccl.cluster import LOOPBACK

SHARING = replace(LOOPBACK, share_gpu=True)


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setattr(environment, "_fixed", None)
    monkeypatch.setattr(os, "environ", variables := {})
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
