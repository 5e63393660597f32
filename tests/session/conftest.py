import functools

import pytest
from distributed import Client

from ccl_session import Comms
from tests.conftest import ALL_BACKENDS, backend_options, local_cluster
from tests.helpers import DEADLINE, Flag, assert_nothing_left


@pytest.fixture(scope="package")
def _spare_client():
    with local_cluster(4) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def bare(_spare_client):
    """Four workers without sessions, which a test may kill. It must leave nothing behind."""
    _spare_client.wait_for_workers(4, DEADLINE)
    yield _spare_client
    assert_nothing_left(_spare_client)


@pytest.fixture(params=ALL_BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def start(bare):
    """``start(backend, workers, **settings)`` gives a session that ends with the test."""
    sessions = []

    def start(backend="tcp", workers=None, **settings):
        settings = {"timeout": DEADLINE} | backend_options(backend) | settings
        sessions.append(Comms(bare, **settings))
        return sessions[-1].init(workers)

    yield start
    for comms in sessions:
        comms.destroy()


@pytest.fixture(params=["run", "submit"])
def method(request):
    return request.param


@pytest.fixture
def flag(tmp_path):
    return functools.partial(Flag, tmp_path)
