import os
import shutil
import sys

import pytest

from tests.ccl.cluster import Rig, forget_environment, standin_cluster
from tests.ccl.standin import Build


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
