"""What differs on a GPU backend, with CPU tensors on the stand-in for NCCL."""

import sys
from unittest import mock

import pytest
import torch

from ccl_session import BackendUnavailableError
from ccl_session.torch import device_mesh, process_group
from tests.ccl.cluster import Rig, standin_cluster
from tests.ccl.standin import SITE, Build
from tests.pytorch import cases
from tests.pytorch.support import on_ranks
from tests.pytorch.test_training import save_while_training

#: The stand-in's folder also has a stand-in for PyTorch. This is text, because a function's module
#: would import that one first.
USE_REAL_TORCH = f"import sys, cupy; sys.path.remove({str(SITE)!r}); import torch"


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    build = Build(tmp_path_factory.mktemp("standin"))
    with standin_cluster(build) as client:
        client.run(exec, USE_REAL_TORCH, {})
        rig = Rig(client, build)
        rig.equip("nccl", "sm90")
        with rig.start("nccl", timeout=60) as comms:
            yield comms
    assert build.events("misuse") == []


@pytest.mark.parametrize("how", ["blocking", "wait", "future"])
def test_every_collective(standin, how):
    assert on_ranks(standin, cases.run_all, how, device="cpu") == [len(cases.CASES)] * 3


@pytest.mark.parametrize("body", [cases.functional_collectives, cases.objects, cases.messages])
def test_other_calls(standin, body):
    on_ranks(standin, body, device="cpu")


def test_async_save_keeps_out_of_the_order_of_the_gpu(standin, tmp_path):
    on_ranks(standin, save_while_training, tmp_path, device="cpu")
    assert (tmp_path / ".metadata").exists()


def test_a_cuda_mesh_needs_a_build_for_the_gpu(standin):
    def body(handle, device):
        with mock.patch("torch.cuda.is_available", return_value=False):
            device_mesh(handle)

    with pytest.raises(BackendUnavailableError, match="finds no GPU"):
        on_ranks(standin, body)


@pytest.mark.parametrize(
    ("module", "message"),
    [("None", "cannot import it"), ("old", r"2\.11 or later .* has 2\.9\.1")],
)
def test_a_worker_without_a_fit_pytorch_says_so(standin, module, message):
    def job(handle):
        old = mock.Mock(__version__=type(torch.__version__)("2.9.1"))
        with mock.patch.dict(sys.modules, torch=old if module == "old" else None):
            process_group(handle).__enter__()

    with pytest.raises(BackendUnavailableError, match=message):
        standin.run(job)
