"""pytest fixtures with a live session on CPUs, for testing distributed code without a GPU.

Put ``pytest_plugins = ["ccl_session.testing"]`` in the top ``conftest.py``.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import cloudpickle
import pytest
from distributed import Client, LocalCluster

from ccl_session import Comms

__all__ = ["ccl_client", "ccl_comms"]

_GRID = 2, 2
#: A test that hangs should fail soon.
_TIMEOUT_SECONDS = 30


@pytest.fixture(scope="session")
def ccl_client() -> Iterator[Client]:
    """Provide a Dask client of a local cluster, as a pytest fixture for the whole test run.

    Override this fixture to run the tests on another cluster.

    Yields
    ------
    distributed.Client
        A client of four single-threaded worker processes on the loopback interface.
    """
    cluster = LocalCluster(
        n_workers=_GRID[0] * _GRID[1],
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def ccl_comms(request: pytest.FixtureRequest, ccl_client: Client) -> Iterator[Comms]:
    """Provide a new live session, as a pytest fixture for one test.

    By default the session is a 2x2 grid on the tcp backend, with a timeout of 30 seconds. A local
    cluster grows to fit the grid.

    Parameters
    ----------
    request : pytest.FixtureRequest
        Supplied by pytest. An indirect parameter gives ``(prows, pcols)``, or a dict of arguments
        of ``Comms``.
    ccl_client : distributed.Client
        Supplied by the ``ccl_client`` fixture.

    Yields
    ------
    Comms
        The session, which is destroyed after the test.

    Raises
    ------
    TypeError
        If the indirect parameter is neither a pair of integers nor a dict.
    """
    settings = _settings(getattr(request, "param", _GRID))
    comms = Comms(ccl_client, **settings)
    cluster = ccl_client.cluster
    if isinstance(cluster, LocalCluster) and len(cluster.worker_spec) < settings["n_workers"]:
        cluster.scale(settings["n_workers"])
    with comms:
        yield comms


@pytest.fixture(autouse=True)
def _ccl_scope(request: pytest.FixtureRequest) -> Iterator[None]:
    """For a test that uses the cluster, make its client the current one."""
    with ExitStack() as stack:
        if "ccl_client" in request.fixturenames:
            stack.enter_context(request.getfixturevalue("ccl_client").as_current())
            stack.enter_context(_pickled_by_value(request.module))
        yield


@contextmanager
def _pickled_by_value(module: ModuleType | None) -> Iterator[None]:
    """Send a test module's functions by value.

    Workers may be unable to import the module, and would import it without pytest's rewriting of
    assertions.
    """
    with ExitStack() as stack:
        if (
            module is not None
            and sys.modules.get(module.__name__) is module
            and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _settings(parameter: object) -> dict[str, Any]:
    match parameter:
        case Mapping():
            given = dict(parameter)
        case (int() as prows, int() as pcols):
            given = {"prows": prows, "pcols": pcols}
        case _:
            raise TypeError(
                f"ccl_comms takes (prows, pcols) or a dict of settings, not {parameter!r}"
            )
    size = (given.get("prows") or _GRID[0]) * (given.get("pcols") or _GRID[1])
    if isinstance(given.get("mesh"), Mapping):
        size = math.prod(given["mesh"].values())
    return {"backend": "tcp", "timeout": _TIMEOUT_SECONDS, "n_workers": size} | given
