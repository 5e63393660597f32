"""Shapes, strides and counts that Hypothesis chooses, against NumPy."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.conftest import ALL_BACKENDS
from tests.helpers import host

SIZE = 3
LAYOUTS = ["plain", "strided", "reversed", "fortran", "read-only"]
layouts = st.sampled_from(LAYOUTS)
counts = st.lists(st.integers(0, 4), min_size=SIZE, max_size=SIZE)
cases = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["int8", "uint16", "int64", "float32", "complex128"]),
        "row_shape": st.lists(st.integers(0, 3), max_size=2).map(tuple),
        "table": st.lists(counts, min_size=SIZE, max_size=SIZE),
        "root": st.integers(0, SIZE - 1),
        "x": st.lists(layouts, min_size=SIZE, max_size=SIZE),
        "out": st.none() | st.sampled_from(LAYOUTS[:-1]),
    }
)


def laid_out(xp, values, layout):
    array = xp.array(values)
    if layout == "strided":
        return xp.stack([array, array + 1], axis=-1)[..., 0]
    if layout == "reversed":
        return array[::-1].copy()[::-1]
    if layout == "fortran":
        return xp.asfortranarray(array)
    if layout == "read-only" and xp is np:
        array.flags.writeable = False
    return array


def rows(case, rank, count):
    shape = count, *case["row_shape"]
    values = (np.arange(np.prod(shape)) * 7 + rank * 11) % 23
    return values.reshape(shape).astype(case["dtype"])


def split(values, parts):
    return np.split(values, np.cumsum(parts)[:-1])


def plan(case, rank):
    """For each call: the rows that this rank gives, its other arguments, and the right result."""
    table, root, ranks = case["table"], case["root"], range(SIZE)
    parts, each = table[0], table[1][0]
    whole = [rows(case, r, sum(parts)) for r in ranks]
    even = [rows(case, r, each * SIZE) for r in ranks]
    uneven = [rows(case, r, parts[r]) for r in ranks]
    mixed = [rows(case, r, sum(table[r])) for r in ranks]

    def at_root(result):
        return result if rank == root else None

    return {
        "allreduce": (whole, (), sum(whole)),
        "reduce": (whole, ("sum", root), at_root(sum(whole))),
        "reduce_scatter": (even, (), np.split(sum(even), SIZE)[rank]),
        "reduce_scatterv": (whole, (parts,), split(sum(whole), parts)[rank]),
        "broadcast": (whole, (root,), whole[root]),
        "scatter": (even, (root,), np.split(even[root], SIZE)[rank]),
        "scatterv": (whole, (parts, root), split(whole[root], parts)[rank]),
        "allgather": (whole, (), np.concatenate(whole)),
        "allgatherv": (uneven, (), np.concatenate(uneven)),
        "gather": (whole, (root,), at_root(np.concatenate(whole))),
        "gatherv": (uneven, (parts, root), at_root(np.concatenate(uneven))),
        "alltoall": (even, (), np.concatenate([np.split(x, SIZE)[rank] for x in even])),
        "alltoallv": (
            mixed,
            (table[rank],),
            np.concatenate([split(mixed[r], table[r])[rank] for r in ranks]),
        ),
    }


def make_all_calls(handle, case):
    for name, (inputs, args, expected) in plan(case, handle.rank).items():
        x, out = laid_out(handle.xp, inputs[handle.rank], case["x"][handle.rank]), None
        if case["out"] is not None and expected is not None:
            out = laid_out(handle.xp, np.zeros_like(expected), case["out"])
        result = getattr(handle.world, name)(x, *args, out=out)
        result = result[0] if name == "alltoallv" else result
        assert out is None or result is out, name
        np.testing.assert_array_equal(host(result), expected, err_msg=name, strict=True)
        np.testing.assert_array_equal(host(x), inputs[handle.rank], err_msg=name)
    return True


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_shapes_strides_and_counts(session, backend):
    comms = session(1, SIZE, backend)

    @seed(2718)
    @settings(
        max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(cases)
    def check(case):
        assert comms.run(make_all_calls, case) == [True] * SIZE

    check()
