"""The one conformance suite, on every backend."""

from importlib.util import find_spec

import numpy as np
import pytest

from ccl_session import selftest
from ccl_session.backends.host.algorithms import CHUNK_BYTES, SMALL_BYTES
from ccl_session.collectives.communicator import Communicator
from ccl_session.selftest.buffer_kinds import BufferKind
from tests.conftest import HOST_BACKENDS, MORE_HOST_BACKENDS
from tests.topologies import hosts_of

gpu = pytest.mark.gpu
HOST_GRIDS = [
    (1, 1),
    (2, 1),
    (1, 3),
    pytest.param((2, 2), marks=pytest.mark.cluster),
    pytest.param((5, 1), marks=pytest.mark.cluster),
]
SOME_TYPES = ["bool", "int16", "int64", "float32", "bfloat16", "complex64", "float8_e4m3fn"]
#: The others send what these do, so they need not run on every transport.
DISTINCT_ON_THE_WIRE = [
    op for op in selftest.OPERATIONS if op not in ("land", "lor", "lxor", "maxloc")
]


def assert_conforms(comms, **options):
    outcomes = selftest.run(comms, **options)
    assert [failure for outcome in outcomes for failure in outcome.failures] == []
    assert all(outcome.verified > 0 for outcome in outcomes)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("grid", HOST_GRIDS, ids=str)
def test_host_backends(session, backend, grid):
    operations = selftest.OPERATIONS if backend == "tcp" else DISTINCT_ON_THE_WIRE
    comms = session(*grid, backend)
    assert_conforms(comms, operations=operations, communicators=["world"])
    # On one row or column, these have the world's ranks or a single rank, like the first grid's.
    repeats = {"dtypes": ["float32"]} if 1 in grid else {}
    assert_conforms(comms, operations=operations, communicators=["row", "col"], **repeats)


@pytest.mark.parametrize("backend", MORE_HOST_BACKENDS)
def test_shared_memory_beside_the_network(session, backend):
    comms = session(3, 2, backend)
    assert comms.run(hosts_of) == [[0, 1, 0, 1, 0, 5] if "mixed" in backend else [0] * 6] * 6
    assert_conforms(comms, operations=DISTINCT_ON_THE_WIRE, all_roots=False)


@pytest.mark.parametrize(
    "backend", [*HOST_BACKENDS, *MORE_HOST_BACKENDS, pytest.param("gpu", marks=gpu)]
)
def test_non_blocking_forms(session, backend):
    comms = session(*(3, 2) if "mixed" in backend else (2, 2), backend)
    assert_conforms(comms, communicators=["world"], nonblocking=True, all_roots=False)
    options = {"dtypes": ["float64"], "operations": ["sum", "avg"], "all_roots": False}
    assert_conforms(comms, nonblocking=True, width=SMALL_BYTES // 8 + 3, **options)


@pytest.mark.cluster
@pytest.mark.parametrize("backend", [*HOST_BACKENDS, *MORE_HOST_BACKENDS[1:]])
@pytest.mark.parametrize(("size", "row_bytes"), [(3, CHUNK_BYTES), (5, SMALL_BYTES // 2)])
def test_the_algorithms_for_large_messages(session, backend, size, row_bytes):
    comms = session(*{3: (1, 3), 5: (5, 1)}[size], backend)
    options = {"communicators": ["world"], "operations": ["sum"], "all_roots": size == 3}
    assert_conforms(comms, dtypes=["float64"], width=row_bytes // 8 + 3, **options)


@gpu
@pytest.mark.parametrize("grid", [(2, 1), (2, 2)], ids=str)
def test_gpu(session, grid):
    assert_conforms(session(*grid, "gpu"))


class HostArrays(BufferKind):
    def wrap(self, handle, values):
        return values.copy()

    def keywords(self, handle, dtype):
        return {}


class Tensors(HostArrays):
    def __init__(self, device):
        self.device = device

    def wrap(self, handle, values):
        import torch

        data = torch.from_numpy(values.copy().view(np.uint8)).to(self.device)
        dtype = getattr(torch, values.dtype.name)
        return (
            data.view(dtype)
            if values.size
            else torch.empty(values.shape, dtype=dtype).to(data.device)
        )

    def unwrap(self, buffer, dtype):
        import torch

        assert (buffer.device.type, str(buffer.dtype)) == (self.device, f"torch.{dtype.name}")
        if not buffer.numel():
            return np.empty(tuple(buffer.shape), dtype)
        return buffer.contiguous().view(torch.uint8).cpu().numpy().view(dtype)


@pytest.mark.parametrize(
    ("backend", "grid", "buffer_kind"),
    [
        pytest.param("gpu", (2, 1), HostArrays(), marks=gpu),
        pytest.param("gpu", (2, 1), Tensors("cuda"), marks=gpu),
        pytest.param("gpu", (2, 2), Tensors("cuda"), marks=gpu),
        pytest.param("gpu", (2, 1), Tensors("cpu"), marks=gpu),
        pytest.param("tcp", (2, 1), Tensors("cuda"), marks=gpu),
        ("tcp", (2, 1), Tensors("cpu")),
    ],
    ids=lambda value: str(
        getattr(value, "device", type(value).__name__ if isinstance(value, BufferKind) else value)
    ),
)
def test_other_kinds_of_buffer(client, session, backend, grid, buffer_kind):
    if isinstance(buffer_kind, Tensors) and find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    options = {"communicators": ["world"], "dtypes": SOME_TYPES, "all_roots": False}
    assert_conforms(
        session(*grid, backend), buffer_kind=buffer_kind, operations=["sum", "avg"], **options
    )


@pytest.mark.parametrize(
    ("backend", "buffer_kind", "nonblocking"),
    [
        pytest.param("gpu", BufferKind(), False, marks=gpu, id="cupy"),
        pytest.param("gpu", Tensors("cuda"), True, marks=gpu, id="cuda tensors"),
        pytest.param("tcp", Tensors("cpu"), True, marks=pytest.mark.cluster, id="cpu tensors"),
    ],
)
def test_operations_that_ranks_compute_themselves(session, backend, buffer_kind, nonblocking):
    if isinstance(buffer_kind, Tensors) and find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    assert_conforms(
        session(1, 3, backend),
        communicators=["world"],
        dtypes=["bool", "int16", "float32", "bfloat16", "float8_e4m3fn"],
        operations=["sum", "max", "lxor", "minloc", "custom"],
        buffer_kind=buffer_kind,
        all_roots=False,
        nonblocking=nonblocking,
    )


class Saboteur(BufferKind):
    """Makes every allreduce on the world a sum."""

    def wrap(self, handle, values):
        def wrong(x, op, **keywords):
            return Communicator.allreduce(handle.world, x, "sum", **keywords)

        handle.world.allreduce = wrong
        return super().wrap(handle, values)


def test_the_suite_notices_a_wrong_operation(session):
    comms = session(2, 1)
    options = {"communicators": ["world"], "operations": ["max"], "buffer_kind": Saboteur()}
    try:
        (outcome,) = selftest.run(comms, **options | {"dtypes": ["int8", "float8_e5m2"]})
    finally:
        comms.run(lambda handle: delattr(handle.world, "allreduce"))
    cases = {failure.split(" among")[0] for failure in outcome.failures}
    assert cases == {
        f"{call} max of {dtype}"
        for call in ("allreduce", "allreduce in place")
        for dtype in ("int8", "float8_e5m2")
    }
