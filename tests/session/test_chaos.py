import pytest

from tests.chaos import FAULTS, unleash
from tests.chaos_retries import unleash_on_pipeline
from tests.conftest import ALL_BACKENDS, MORE_HOST_BACKENDS


@pytest.mark.parametrize("backend", [*ALL_BACKENDS, *MORE_HOST_BACKENDS[1:]])
def test_a_short_run(bare, backend):
    assert set(unleash(bare, backend, rounds=1, seed=7)) == set(FAULTS)


def test_a_pipeline_with_retries(bare):
    kills, passes = unleash_on_pipeline(bare, "tcp", kills=4, seed=7)
    assert (kills.total(), passes.total() > 0) == (4, True)
