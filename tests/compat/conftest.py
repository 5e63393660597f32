import pytest

from ccl_session.compat import raft
from tests.ccl.borrower import build_borrower
from tests.ccl.conftest import build, rig, standin_client
from tests.compat import standins

__all__ = ["build", "rig", "standin_client"]


@pytest.fixture(scope="package")
def _borrower(build, tmp_path_factory):
    return build_borrower(build.path("nccl"), tmp_path_factory.mktemp("borrower"))


@pytest.fixture
def start_raft(rig, _borrower):
    """Starts sessions of ``compat.raft`` whose stand-in handles really communicate."""

    def start(**options):
        rig.sessions.append(comms := raft.Comms(client=rig.client, timeout=20, **options))
        return comms.init(rig.workers)

    rig.equip("nccl", "sm90")
    rig.client.run(standins.install, _borrower)
    with rig.client.as_current():
        yield start
    rig.client.run(standins.uninstall)
