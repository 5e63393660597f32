import pytest

from tests.chaos import FAULTS, unleash
from tests.conftest import ALL_BACKENDS, MORE_HOST_BACKENDS


@pytest.mark.parametrize("backend", [*ALL_BACKENDS, *MORE_HOST_BACKENDS[1:]])
def test_a_short_run(bare, backend):
    assert set(unleash(bare, backend, rounds=1, seed=7)) == set(FAULTS)
