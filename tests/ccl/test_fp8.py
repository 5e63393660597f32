"""The fp8 family that each architecture and version gets, and what then reaches the kernels."""

from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest

from ccl_session import ReduceOp
from ccl_session.backends.ccl.kernels import FIRST_FP8, OPS
from tests.ccl.jobs import raw_allreduce

OCP = ("float8_e4m3fn", "float8_e5m2")
FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
NATIVE_OPS = {"sum", "prod", "min", "max", "premul_sum"}
LOSE_INFINITY = {("float8_e5m2", "min"), ("float8_e5m2", "max")}

#: A row for each rank. Their partial results are exact in all four types. Seven columns leave
#: elements over, and split unevenly into parts that are not aligned.
TERMS = np.array(
    [[1, 2, -1, 0.5, 4, 3, -2], [2, -1, 3, 0.5, -2, 1, -4], [0.5, 4, 1, -2, 1, 2, 1]], np.float32
)
COUNTS = [1, 4, 2]
FACTORS = [2, 1, -1]
REFERENCES = {
    "sum": np.sum,
    "prod": np.prod,
    "min": np.min,
    "max": np.max,
    "avg": np.mean,
    "premul_sum": lambda terms, axis: np.float32(FACTORS[: len(terms)]) @ terms,
}


def encoded(values, name):
    return np.asarray(values).astype(getattr(ml_dtypes, name)).view(np.uint8)


def reduce_each_way(handle, name):
    results = {}
    x = handle.xp.asarray(encoded(TERMS[handle.rank], name))
    for key in REFERENCES:
        op = ReduceOp.premul_sum(FACTORS[handle.rank]) if key == "premul_sum" else key
        at_root = handle.world.reduce(x, op, root=1, dtype=name)
        results[key] = {
            "allreduce": handle.world.allreduce(x, op, dtype=name).tolist(),
            "reduce": None if at_root is None else at_root.tolist(),
            "scatter": handle.world.reduce_scatterv(x, COUNTS, op, dtype=name).tolist(),
            "alone": handle.row.allreduce(x, op, dtype=name).tolist(),
        }
    return results


def expected_of(rank, name):
    results = {}
    for op, reference in REFERENCES.items():
        total = encoded(reference(TERMS, axis=0), name).tolist()
        alone = TERMS[rank] * (FACTORS[rank] if op == "premul_sum" else 1)
        results[op] = {
            "allreduce": total,
            "reduce": total if rank == 1 else None,
            "scatter": total[sum(COUNTS[:rank]) :][: COUNTS[rank]],
            "alone": encoded(alone, name).tolist(),
        }
    return results


def case(label, variant, architectures, family=(), ops=NATIVE_OPS, **gpu):
    each = architectures.split() if " " in architectures else [architectures] * 3
    return pytest.param(variant, each, gpu, family, ops, id=label)


@pytest.mark.parametrize(
    ("variant", "architectures", "gpu", "family", "native_ops"),
    [
        case("gfx942", "rccl", "gfx942", FNUZ, {"prod", "min", "max"}),
        case("gfx950", "rccl", "gfx950", OCP),
        case("gfx90a-probed-fnuz", "rccl", "gfx90a", FNUZ, software_fnuz=True),
        case("gfx90a-probed-ocp", "rccl", "gfx90a", OCP),
        case("gfx90a-probed-neither", "rccl", "gfx90a", fault="garbled-fp8"),
        case("gfx1201", "rccl", "gfx1201", OCP),
        case("gfx1201-software-fp8", "rccl-2.21", "gfx1201", FNUZ, software_fnuz=True),
        case("unknown", "rccl", "gfx1100"),
        case("mixed-amd", "rccl", "gfx942 gfx950 gfx942"),
        case("rccl-before-fp8", "rccl-2.17", "gfx942"),
        case("sm90-and-sm100", "nccl", "sm90 sm100 sm90", OCP),
        case("sm80", "nccl", "sm80"),
        case("sm89-among-sm90", "nccl", "sm90 sm90 sm89"),
        case("nccl-before-fp8", "nccl-2.23", "sm90"),
    ],
)
def test_every_type_is_right_and_meets_only_its_own_kernels(
    rig, variant, architectures, gpu, family, native_ops
):
    for rank, architecture in enumerate(architectures):
        rig.equip(variant, architecture, ranks=[rank], **gpu)
    comms = rig.start(variant[:4])
    for name in OCP + FNUZ:
        before = len(rig.events("reduce"))
        results = comms.run(reduce_each_way, name)
        reductions = rig.events("reduce")[before:]
        assert results == [expected_of(rank, name) for rank in range(3)], name

        kernels = {(event.type, event.op) for event in reductions if event.type != "float32"}
        native = {(name, op) for op in native_ops} - LOSE_INFINITY if name in family else set()
        assert kernels == native
        factors = defaultdict(set)
        for event in reductions:
            if event.op == "premul_sum":
                factors[event.pid].add(float(event.factor))  # as the kernel decodes it
        assert [factors[pid] for pid in rig.pids] == [{factor} for factor in FACTORS]


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_nan_and_the_top_of_the_range_keep_their_types_meaning(rig, architecture):
    """These are the values that a kernel of the other family would get wrong."""

    def job(handle, name):
        top = float(ml_dtypes.finfo(getattr(ml_dtypes, name)).max)
        values = np.float32([top, -top, np.nan if handle.rank == 1 else -1])
        x = handle.xp.asarray(encoded(values, name))
        results = (handle.world.allreduce(x, op, dtype=name).get() for op in ("sum", "max", "avg"))
        return top, [result.view(name).astype(np.float32) for result in results]

    rig.equip("rccl", architecture)
    comms = rig.start("rccl")
    for name in OCP + FNUZ:
        for top, results in comms.run(job, name):
            np.testing.assert_array_equal(results, [[top, -top, x] for x in (np.nan, -1, np.nan)])


def test_all_256_codes_of_every_type_move_unchanged(rig):
    def job(handle):
        codes = np.arange(256, dtype=np.uint8)
        moved = (handle.world.allgather(codes.view(name)) for name in OCP + FNUZ)
        return [(array.dtype.name, array.tobytes()) for array in moved]

    expected = [(name, bytes(range(256)) * 3) for name in OCP + FNUZ]
    assert rig.start("rccl").run(job) == [expected] * 3


def test_one_rank_cannot_probe_and_widens(rig):
    def job(handle):
        x = np.float32([3, -0.5]).astype(ml_dtypes.float8_e4m3fnuz)
        return handle.world.allreduce(x, ReduceOp.premul_sum(2)).astype(np.float32).tolist()

    rig.equip("rccl", "gfx90a")
    assert rig.start("rccl", size=1).run(job) == [[6, -1]]
    assert {event.type for event in rig.events("reduce")} == {"uint8", "float32"}


def test_the_stand_in_has_rccls_faults(rig):
    """Without them, the tests above could not tell whether they are avoided."""

    def job(handle):
        def reduced(op, start, stop):
            x = handle.xp.asarray(encoded(np.ones(8), FNUZ[0]))[start:stop]
            return raw_allreduce(handle, x, FIRST_FP8, OPS[op]).view(FNUZ[0]).astype(float).tolist()

        return reduced("sum", 0, 5), reduced("sum", 1, 5), reduced("avg", 0, 4)

    leftover, unaligned, halved = rig.start("rccl", size=2).run(job)[0]
    assert leftover == [2, 2, 2, 2, 1]
    assert unaligned == [1] * 4
    assert halved == [0.5] * 4
