import numpy as np
import pytest
from click.testing import CliRunner

from ccl_session import Communicator
from ccl_session.cli import main


@pytest.fixture
def command(client):
    """Runs a command in this process, on the shared cluster."""

    def run(*words, workers=4, backend="tcp"):
        target = ["--scheduler", client.scheduler.address, "--backend", backend]
        arguments = [*map(str, words), *target, "--workers", str(workers)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


def _spoil(name):
    sound = getattr(Communicator, name)

    def faulty(self, *args, **kwargs):
        result = sound(self, *args, **kwargs)
        if self.rank == 1 and isinstance(result, np.ndarray) and result.size:
            result.flat[-1] += 1
        return result

    faulty.sound = sound
    setattr(Communicator, name, faulty)


def _mend(name):
    setattr(Communicator, name, getattr(Communicator, name).sound)


@pytest.fixture
def faulty_allgather(client):
    """Rank 1 gets one wrong element from each allgather."""
    client.run(_spoil, "allgather")
    yield
    client.run(_mend, "allgather")
