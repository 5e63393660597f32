"""A Dask that lacks a private interface is named at ``init``, in whichever process has it."""

from contextlib import contextmanager

import distributed
import pytest

from ccl_session import BackendUnavailableError, Comms
from ccl_session.session import dask_internals
from tests.helpers import assert_works

OLDEST, NEWEST = dask_internals.SUPPORTED_VERSIONS


def need(kind, name):
    dask_internals._NEEDED_ON_INSTANCE[kind] += (name,)


def forget_need(kind):
    dask_internals._NEEDED_ON_INSTANCE[kind] = dask_internals._NEEDED_ON_INSTANCE[kind][:-1]


@contextmanager
def lacking(run, kind):
    run(need, kind, "removed_later")
    try:
        yield
    finally:
        run(forget_need, kind)


@pytest.mark.parametrize("process", ["Client", "Scheduler", "Worker"])
def test_a_missing_interface_is_named_with_the_supported_versions(bare, process):
    # A new client, because the scheduler is checked when a client first connects.
    with distributed.Client(bare.scheduler.address, set_as_default=False) as client:
        run = client.run if process == "Worker" else lambda function, *args: function(*args)
        comms = Comms(client, backend="tcp")
        expected = rf"(?i){process}.* lacks {process}\.removed_later.* {OLDEST} to {NEWEST}"
        with lacking(run, getattr(distributed, process)):
            with pytest.raises(BackendUnavailableError, match=expected):
                comms.init()
        with comms:
            assert_works(comms)


def test_a_removed_name_or_parameter_is_found(client, monkeypatch):
    assert dask_internals.describe_missing_interfaces(client) is None
    with monkeypatch.context() as patch:
        patch.delattr(distributed.worker, "_worker_cvar")
        patch.setattr(distributed.Scheduler, "stimulus_cancel", lambda keys, client, force: None)
        problem = dask_internals.describe_missing_interfaces(client)
    assert "distributed.worker._worker_cvar, Scheduler.stimulus_cancel(reason=)" in problem
