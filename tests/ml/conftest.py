import pytest

from tests.ml.support import Layout

GPU = pytest.param((2, 2, "gpu", True), id="4-gpu-lopsided", marks=pytest.mark.gpu)
LAYOUTS = [
    pytest.param((1, 1, "tcp", False), id="1"),
    pytest.param((3, 1, "tcp", False), id="3-even"),
    pytest.param((3, 1, "tcp", True), id="3-lopsided"),
    pytest.param((2, 2, "tcp", False), id="4-even"),
    # Takes every estimator through a real session.
    pytest.param((2, 2, "tcp", True), id="4-lopsided", marks=pytest.mark.cluster),
    GPU,
]


@pytest.fixture(params=LAYOUTS)
def layout(request, session):
    """Every number of ranks and every spread of rows."""
    *grid, is_lopsided = request.param
    return Layout(session(*grid), is_lopsided)


@pytest.fixture(params=["tcp", pytest.param("gpu", marks=pytest.mark.gpu)])
def grid(request, session):
    """A 2x2 session on each kind of device."""
    return session(2, 2, request.param)


@pytest.fixture
def comms(session):
    return session(2, 2)
