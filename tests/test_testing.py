import subprocess
import sys

A_LIBRARY_S_TESTS = """
import pytest

from ccl_session import CollectiveMismatchError, Comms


def row_sum(handle):
    handle.state["used"] = True
    return handle.row.allreduce(handle.rank)


def test_a_session_of_one_s_own(ccl_client):
    with Comms(backend="tcp") as comms:
        assert (comms.client, comms.run(row_sum)) == (ccl_client, [1, 1, 5, 5])


def test_default(ccl_comms):
    assert (ccl_comms.backend, ccl_comms.run(row_sum)) == ("tcp", [1, 1, 5, 5])
    with pytest.raises(CollectiveMismatchError):
        ccl_comms.run(lambda handle: handle.rank or handle.world.barrier())


@pytest.mark.parametrize(
    ("ccl_comms", "sums"), [((1, 3), [3, 3, 3]), ({"n_workers": 2}, [0, 1])], indirect=["ccl_comms"]
)
def test_each_test_starts_afresh(ccl_comms, sums):
    assert not any(ccl_comms.run(lambda handle: handle.state))
    assert ccl_comms.run(row_sum) == sums


def is_first(handle):
    assert handle.rank + 40 == 40


@pytest.mark.parametrize("ccl_comms", [(2, 1)], indirect=True)
def test_that_fails(ccl_comms):
    ccl_comms.run(is_first)


@pytest.mark.parametrize("ccl_comms", ["2x2"], indirect=True)
def test_that_errs(ccl_comms):
    pass


def raises_nothing():
    with pytest.raises(KeyError):
        pass


@pytest.mark.parametrize("method", ["run", "submit"])
@pytest.mark.parametrize(
    "end", [lambda: pytest.skip("no GPU here"), lambda: pytest.xfail("known"), raises_nothing]
)
@pytest.mark.parametrize("ccl_comms", [{"mesh": {"a": 2}}], indirect=True)
def test_outcomes(ccl_comms, method, end):
    results = getattr(ccl_comms, method)(lambda handle: end() if handle.rank else None)
    ccl_comms.client.gather(results)


def test_other_tests_get_no_default_client():
    from distributed import default_client

    with pytest.raises(ValueError):
        default_client()
"""


def test_the_fixtures_in_a_library_s_own_run(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["ccl_session.testing"]')
    (tmp_path / "test_library.py").write_text(A_LIBRARY_S_TESTS)
    # In this mode, workers cannot import the test module.
    words = [sys.executable, "-m", "pytest", "--import-mode=importlib", "-ra", str(tmp_path)]
    output = subprocess.run(words, capture_output=True, text=True, timeout=170).stdout
    assert "3 failed, 5 passed, 2 skipped, 2 xfailed, 1 error" in output
    assert "no GPU here" in output
    assert "DID NOT RAISE" in output
    assert "assert (1 + 40) == 40" in output
    assert "Raised on rank 1" in output
    assert "takes (prows, pcols) or a dict of settings, not '2x2'" in output
