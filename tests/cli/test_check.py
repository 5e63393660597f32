import importlib
import json
import os

import dask
import pytest

import ccl_session

FEW = ["--dtype", "float8_e4m3fn", "--dtype", "int32", "--op", "avg", "--op", "bxor"]


def test_json_lists_the_workers_and_every_communicator(command, client):
    result = command("check", "--json", *FEW)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["grid"]) == (0, True, [2, 2])
    assert [worker["rank"] for worker in report["workers"]] == [0, 1, 2, 3]
    assert " ".join(report) == "ok backend ranks grid workers tests"
    assert " ".join(report["tests"][0]) == "communicator messages compared refused failures"
    for worker in report["workers"]:
        assert " ".join(worker) == "rank worker version path device interface host packages"
        assert worker["worker"] in client.nthreads()
        assert worker["interface"].startswith("lo")
        assert worker["packages"]["dask"] == dask.__version__
    tests = {(test["communicator"], test["messages"]): test for test in report["tests"]}
    assert set(tests) == {(c, m) for c in ("world", "row", "col") for m in ("small", "large")}
    assert all(test["compared"] and not test["failures"] for test in tests.values())
    assert tests["world", "small"]["refused"], "bxor of floats must have been tried"


def test_by_default_it_tries_more_than_a_selection(command):
    def compared(*words):
        result = command("check", *words, workers=1)
        assert result.stdout.endswith("All results are right.\n")
        return int(result.stdout.partition("small messages")[2].split()[0].replace(",", ""))

    assert compared() > 10 * compared(*FEW)


@pytest.mark.usefixtures("faulty_allgather")
def test_a_wrong_value_fails_and_is_named(command):
    result = command("check", "--json", "--dtype", "int32", "--op", "sum", workers=2)
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)
    assert "allgather" in result.stderr
    assert "rank 1: 1 wrong" in result.stderr


def _claim_version(version):
    importlib.import_module("ccl_session.cli.check").__version__ = version or str(os.getpid())


def test_versions_that_differ_are_pointed_out(command, client):
    client.run(_claim_version, None)
    try:
        result = command("check", "--dtype", "int8", "--op", "sum", workers=2)
    finally:
        client.run(_claim_version, ccl_session.__version__)
    assert "Warning: the workers' versions of ccl-session differ: " in result.stderr
    assert result.stdout.count("\nOn ranks [") == 2
