import numpy as np
import pytest

from ccl_session.graph import rmat_edges


def edges(*args, **options):
    return rmat_edges(*args, **options).compute(scheduler="sync")


def test_the_seed_decides_the_edges():
    first = edges(10, 4, seed=1)
    assert first.shape == (4096, 2)
    assert first.equals(edges(10, 4, seed=1))
    assert not first.equals(edges(10, 4, seed=2))
    assert not np.array_equal(first[:1024], first[1024:2048])


def test_quadrants_have_their_chances():
    shares = edges(1, 20_000, a=0.5, b=0.3, c=0.15).value_counts(normalize=True).to_dict()
    assert shares == pytest.approx({(0, 0): 0.5, (0, 1): 0.3, (1, 0): 0.15, (1, 1): 0.05}, abs=0.01)


@pytest.mark.parametrize("scale", [0, 5, 8])
def test_scrambling_loses_no_vertex(scale):
    assert set(edges(scale, 32, a=0.25, b=0.25, c=0.25)["src"]) == set(range(2**scale))


def test_chances_above_one_are_refused():
    with pytest.raises(ValueError, match=r"a \+ b \+ c must be at most 1"):
        rmat_edges(4, a=0.9)
