"""What mypy infers for a job's calls, and for a session's."""

from pathlib import Path

import pytest

SAMPLE = """
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from ccl_session import ANY_SOURCE, ANY_TAG, Communicator, ReduceOp, Request, Status
from ccl_session import wait_all, wait_any

Floats = NDArray[np.float32]


def job(world: Communicator, x: Floats, n: int, at_root: Floats | None) -> None:
    assert_type(world.allreduce(x), Floats)
    assert_type(world.allreduce(x, "max", out=x), Floats)
    assert_type(world.allreduce(n, ReduceOp.custom(max)), int)
    assert_type(world.allreduce((0.5, n), ReduceOp.MINLOC), tuple[float, int])
    assert_type(world.reduce(x), Floats | None)
    assert_type(world.reduce_scatter(x), Floats)
    assert_type(world.scan(n), int)
    assert_type(world.exscan(n), int | None)
    assert_type(world.broadcast(at_root), Floats)
    assert_type(world.broadcast(None), Any)
    assert_type(world.allgather(x), Floats)
    assert_type(world.allgather(n), NDArray[Any])
    assert_type(world.gatherv(np.float32(1)), NDArray[Any] | None)
    assert_type(world.alltoallv(x, [1]), tuple[Floats, list[int]])
    assert_type(world.allgather_object("text"), list[str])
    assert_type(world.scatter_object(["text"]), str)

    source, dest = world.shift(1)
    assert_type(world.sendrecv(n, dest, x, source), Floats)
    assert_type(world.probe(ANY_SOURCE, ANY_TAG), Status)
    assert_type(world.iprobe(), Status | None)
    assert_type(world.dup("name").group([0]).split(0), Communicator)

    request = world.iallreduce(x)
    assert_type(request, Request[Floats])
    assert_type(request.wait(), Floats)
    assert_type(wait_all([request, world.irecv(x, source)]), list[Floats])
    assert_type(wait_any([world.iscan(n)]), tuple[int, int])
    mixed: list[Request] = [request, world.ibarrier()]

    # In strict mode, mypy reports an ignore that hides no error.
    text: str = world.allreduce(n)  # type: ignore[assignment]
    world.recv(x, ANY_SOURCE)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_results_have_their_inputs_types(tmp_path, monkeypatch):
    from mypy import api

    monkeypatch.chdir(Path(__file__).parents[2])  # for the project's settings and mypy's cache
    (sample := tmp_path / "sample.py").write_text(SAMPLE)
    files = [str(sample), "tests/session/typed_sample.py"]
    report, errors, status = api.run(files)
    assert status == 0, report + errors
