import json
import socket

import pytest
from click.testing import CliRunner

from ccl_session.cli import main
from tests.conftest import gpu_backend, local_cluster


def assert_refused(result, cause, status=1):
    assert result.exit_code == status
    assert result.stderr.count("Error: ") == 1
    assert cause in result.stderr
    assert "Traceback" not in result.output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["demo", "--workers", "0"], "--workers"),
        (["demo", "--backend", "mpi"], "'tcp'"),
        (["check", "--timeout", "soon"], "'soon' is not a time"),
        (["check", "--init-timeout", "inf"], "'inf' is not a time"),
        (["check", "--scheduler", "127.0.0.1:1", "--scheduler-file", "f"], "not both"),
        (["bench", "-b", "1.5X"], "is not a size"),
        (["bench", "-b", "2M", "-e", "1MiB"], "2097152 is more than --max-bytes 1048576"),
    ],
)
def test_wrong_usage(words, cause):
    assert_refused(CliRunner().invoke(main, words), cause, status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["demo", "--prows", 3], "4x1, 2x2, 1x4"),
        (["demo", "no-such-file.csv"], "no-such-file.csv"),
        (["check", "--interface", "nowhere0"], "nowhere0"),
        (["bench", "alltoall", "-e", 8], "has 16 bytes"),
    ],
)
def test_a_fault_is_one_message(command, words, cause):
    assert_refused(command(*words), cause)


def test_too_few_workers(command):
    assert_refused(command("check", "--init-timeout", "200ms", workers=7), "after init_timeout=0.2")


def test_advice_names_the_flag():
    with local_cluster(0) as cluster:
        result = CliRunner().invoke(main, ["check", "--scheduler", cluster.scheduler_address])
    assert_refused(result, "start some, or pass --workers N to wait")


def test_a_missing_library_is_named_in_json_too(command):
    absent = "nccl" if gpu_backend() == "rccl" else "rccl"
    result = command("check", "--json", backend=absent)
    assert_refused(result, f"backend '{absent}' cannot run")
    assert json.loads(result.stdout) == {"ok": False, "error": result.stderr[7:-1]}


def test_verbose_adds_the_traceback(command):
    assert "Traceback" in command("demo", "--prows", 3, "--verbose").stderr


def test_a_scheduler_that_is_not_there(tmp_path):
    def check(*words):
        return CliRunner().invoke(main, ["check", "--init-timeout", "0.2", *words])

    assert_refused(check("--scheduler-file", str(tmp_path / "absent.json")), "did not appear")
    (junk := tmp_path / "junk.json").write_text("junk")
    assert_refused(check("--scheduler-file", str(junk)), "not a scheduler file")
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unserved.getsockname()[1]}"
        assert_refused(check("--scheduler", address), f"cannot join the cluster at {address}")
