"""UCX's faults end the whole process, so these cases run in one of their own."""

import subprocess
import sys

import pytest

from tests.conftest import needs_ucx
from tests.helpers import DEADLINE

ANSWER_A_PEER_THAT_HAS_GONE = """
import time

from ccl_session.backends.host.ucx import _UcxxWorker
from ccl_session.backends.protocol import BackendOptions

options = BackendOptions("127.0.0.1", "lo", shared_memory=False)
survivor, peer = (_UcxxWorker(options, delays_submission=False) for _ in range(2))
address = peer.address()
peer.connect({0: survivor.address()})
for side in (peer, survivor):  # One asks, and the other accepts.
    time.sleep(0.05)
    side._settle()
del peer  # With the answer unread, so its socket is reset.
time.sleep(0.05)
survivor.connect({1: address})
survivor.close()
"""


@needs_ucx
@pytest.mark.slow
def test_connecting_to_a_peer_that_has_just_gone_crashes_no_worker():
    command = [sys.executable, "-c", ANSWER_A_PEER_THAT_HAS_GONE]
    process = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert process.returncode == 0, process.stderr
