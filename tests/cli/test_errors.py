import json
import socket
import warnings

import pytest
from click.testing import CliRunner

from ccl_session import Comms, CommsTimeoutError
from ccl_session._advice import Advice, AdviceText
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


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    ("advice", "shown"),
    [
        (Advice("; pass {}", "share_gpu", True), "; pass --share-gpu"),
        (Advice("; pass {}", "n_workers"), "; pass --workers N"),
        (Advice("; pass {}", "backend", "tcp"), "; pass --backend tcp"),
        (Advice("; raise {}", "init_timeout"), "; raise --init-timeout TIME"),
        (Advice("; list them in {}", "workers"), ""),
        ("; 'pass share_gpu=True' is a file's name", "; 'pass share_gpu=True' is a file's name"),
    ],
)
def test_advice_comes_from_data_in_errors_notes_and_warnings(command, monkeypatch, advice, shown):
    def init(self):
        warnings.warn(AdviceText("odd", advice), stacklevel=1)
        error = CommsTimeoutError(AdviceText("late", advice))
        error.add_note(AdviceText("note", advice))
        raise error

    monkeypatch.setattr(Comms, "init", init)
    assert command("check").stderr == f"Warning: odd{shown}\nError: late{shown}\nnote{shown}\n"


@pytest.mark.parametrize(
    ("content", "cause", "argument"),
    [
        (b"Graph 1\n1 2\n1 3\n1 4\n", "could be a header or an edge", "header= and skiprows"),
        (b"1 2\n3 4\n5 1.5\n", "; mend it", "id_type"),
        ("1 2\n2 \u0403\u0453\n".encode("cp1251"), "or is not text", "encoding"),
        (
            b"%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 1\n1 2 5\n",
            "is repeated with another",
            "duplicates",
        ),
    ],
)
def test_advice_on_a_file_names_no_missing_flag(command, tmp_path, content, cause, argument):
    (path := tmp_path / "edges").write_bytes(content)
    result = command("demo", path, workers=2)
    assert_refused(result, f"{cause}\n")
    assert result.stderr.endswith(f"graph.read_edges takes {argument}= for such a file.\n")
