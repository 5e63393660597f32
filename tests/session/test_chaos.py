from tests.chaos import FAULTS, unleash


def test_a_short_run(bare, backend):
    assert set(unleash(bare, backend, rounds=1, seed=7)) == set(FAULTS)
