import os
import shutil
import sys

import dask
import pytest

from ccl_session import Comms
from tests.ccl.cluster import Rig, forget_environment, standin_cluster
from tests.ccl.standin import Build
from tests.conftest import WORKERS, backend_options
from tests.helpers import DEADLINE


def skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must run this test")
    pytest.skip(reason)


@pytest.fixture(scope="package", autouse=True)
def _linux_only():
    if sys.platform != "linux":
        pytest.skip("NCCL and RCCL exist only on Linux")


@pytest.fixture(scope="package")
def build(tmp_path_factory):
    if not shutil.which(os.environ.get("CC", "cc")):
        skip_outside_ci("there is no C compiler for the stand-in library")
    return Build(tmp_path_factory.mktemp("standin"))


@pytest.fixture(scope="package")
def standin_client(build):
    with standin_cluster(build) as client:
        yield client


@pytest.fixture
def rig(standin_client, build):
    """Three gfx942 GPUs with RCCL, at first. No test may misuse the library or leak from it."""
    rig = Rig(standin_client, build)
    standin_client.run(forget_environment)
    rig.equip()
    build.clear_log()
    yield rig
    for comms in rig.sessions:
        comms.destroy()
    assert build.events("misuse") == []
    assert build.unfreed() == set()


@pytest.fixture(scope="module")
def real_sessions():
    sessions = {}
    yield sessions
    for comms in sessions.values():
        comms.destroy()


@pytest.fixture(params=["blocking", "non-blocking"])
def mode(request):
    with dask.config.set({"ccl-session.blocking-collectives": request.param == "blocking"}):
        yield request.param


@pytest.fixture(params=["standin", pytest.param("real", marks=pytest.mark.gpu)])
def pair(request, mode, real_sessions):
    """Two NCCL ranks, of the stand-in or on a real GPU, in each mode."""
    if request.param == "standin":
        rig = request.getfixturevalue("rig")
        rig.equip("nccl", "sm90")
        return rig.start("nccl", size=2)
    if mode not in real_sessions:
        client = request.getfixturevalue("client")
        real_sessions[mode] = Comms(client, timeout=20, **backend_options("gpu")).init([0, 1])
    if real_sessions[mode].status == "broken":  # One lost worker should fail one test.
        request.getfixturevalue("client").wait_for_workers(WORKERS, DEADLINE)
        real_sessions[mode].recover([0, 1])
    return real_sessions[mode]
