"""A pytest plugin that sorts the tests into two tiers, and keeps the fast one off Dask clusters."""

from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import dask
import pytest
from distributed import Client, Scheduler

FAST_FOLDERS = {
    Path(__file__).with_name(name) for name in ("collectives", "graph", "host", "ml", "threads")
}
_ON_THREADS = pytest.StashKey[bool]()


def on_threads(config):
    """Whether the running test's ranks are threads, which its mocks reach."""
    return config.stash[_ON_THREADS]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        needs_cluster = marks & {"cluster", "gpu"} or "client" in getattr(item, "fixturenames", ())
        may_be_fast = "fast" in marks or item.path.parent in FAST_FOLDERS
        item.stash[_ON_THREADS] = may_be_fast and not needs_cluster
        if item.stash[_ON_THREADS] and "slow" not in marks:
            item.add_marker("fast")


def _refuse(*args, **kwargs):
    pytest.fail("this test may not use a Dask cluster; mark it with 'cluster'")


# A hook, as a fixture would not be around those of wider scope.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    item.config.stash[_ON_THREADS] = item.stash[_ON_THREADS]
    with ExitStack() as stack:
        if on_threads(item.config):
            for kind in (Client, Scheduler):
                stack.enter_context(mock.patch.object(kind, "__init__", _refuse))
            # Or the default would be the client that an earlier test has started.
            stack.enter_context(dask.config.set(scheduler="sync"))
        return (yield)
