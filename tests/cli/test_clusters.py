import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner
from distributed import Client

from ccl_session import Comms
from ccl_session.cli import main
from ccl_session.cli.gpus import Gpus, find_gpus
from ccl_session.cli.local_cluster import local_cluster

BRIEF = ["bench", "-e", "8", "-n", "1", "--json"]


def test_the_module_starts_its_own_cluster_and_prints_only_json():
    words = [sys.executable, "-m", "ccl_session", *BRIEF, "--workers", "1"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["grid"] == [1, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no process groups")
def test_ctrl_c_ends_a_local_cluster_without_a_traceback():
    endless = ["bench", "--workers", "1", "--backend", "tcp", "-n", str(10**9)]
    # A background shell's children would ignore the signal.
    script = "from signal import *; signal(SIGINT, default_int_handler); import ccl_session.cli"
    words = [sys.executable, "-c", f"{script}; ccl_session.cli.main()", *endless]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, text=True, start_new_session=True, **pipes) as process:
        try:
            process.stdout.readline()
            os.killpg(process.pid, signal.SIGINT)
            # The workers hold the pipes too, so this waits for them.
            assert process.communicate(timeout=60)[1].strip() == "Aborted!"
        finally:
            process.kill()


def test_a_scheduler_file_gives_all_its_workers(client, tmp_path):
    path = tmp_path / "scheduler.json"
    path.write_text(json.dumps({"address": client.scheduler.address}))
    result = CliRunner().invoke(main, [*BRIEF, "--backend", "tcp", "--scheduler-file", str(path)])
    assert json.loads(result.stdout)["grid"] == [3, 2]
    assert len(client.nthreads()) == 6


def listeners():
    sockets = psutil.Process().net_connections()
    return {entry.laddr for entry in sockets if entry.status == psutil.CONN_LISTEN}


def test_local_workers_have_a_gpu_each_and_listen_on_loopback():
    before = listeners()
    cluster = local_cluster(2, Gpus("TEST_VISIBLE_DEVICES", ("4", "7")), verbose=False)
    with cluster, Client(cluster) as client, Comms(client, backend="tcp") as comms:
        seen = comms.run(lambda handle: os.environ["TEST_VISIBLE_DEVICES"])
        addresses = (listeners() - before).union(*client.run(listeners).values())
    assert seen == ["4,7", "7,4"]
    assert {address.ip for address in addresses} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("is_hip", "count", "environment", "third_worker"),
    [
        (False, "4", {}, {"CUDA_VISIBLE_DEVICES": "2,3,0,1"}),
        (False, "2", {"CUDA_VISIBLE_DEVICES": "GPU-a, 5,9"}, {"CUDA_VISIBLE_DEVICES": "GPU-a,5"}),
        (True, "3", {"CUDA_VISIBLE_DEVICES": "1,3,5"}, {"HIP_VISIBLE_DEVICES": "5,1,3"}),
        (False, "no_driver()", {}, {}),
    ],
)
def test_gpus_are_dealt_out(monkeypatch, tmp_path, is_hip, count, environment, third_worker):
    (package := tmp_path / "cupy" / "cuda").mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "runtime.py").write_text(f"is_hip = {is_hip}\ngetDeviceCount = lambda: {count}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    for name, value in (environment | {"PYTHONPATH": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    assert find_gpus().environment(2) == third_worker
