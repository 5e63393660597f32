"""What the conformance suite does not vary of scans, pairs, custom operations and ``gatherv``."""

import functools
import gc
import weakref

import numpy as np
import pytest

from ccl_session import CollectiveMismatchError, ReduceOp
from tests.conftest import ALL_BACKENDS
from tests.helpers import assert_works, host

MATRICES = np.random.default_rng(0).integers(-3, 4, (3, 2, 2))


@pytest.fixture(params=ALL_BACKENDS)
def comms(request, session):
    return session(1, 3, request.param)


def test_scans_of_scalars_into_out_and_of_nothing(comms):
    def job(handle):
        world, x = handle.world, handle.xp.asarray(np.arange(4.0) + handle.rank)
        assert world.scan(x[::2], out=x[::2]) is not None
        untouched = handle.xp.zeros(1)
        return (
            [world.exscan(handle.rank + 2, op) for op in ("sum", "prod", "max")],
            host(x).tolist(),
            world.exscan(x[1:2], "min", out=untouched) is None,
            world.exscan(x[:0]).shape,
        )

    assert comms.run(job) == [
        ([0, 1, None], [0, 1, 2, 3], True, (0,)),
        ([2, 2, 2], [1, 2, 5, 4], False, (0,)),
        ([5, 6, 3], [3, 3, 9, 5], False, (0,)),
    ]


def test_logical_spellings(session):
    spellings = [
        ["land", ReduceOp.LAND, "logical_and", np.logical_and, all],
        ["lor", ReduceOp.LOR, "logical_or", np.logical_or, any],
        ["lxor", ReduceOp.LXOR, "logical_xor", np.logical_xor],
    ]

    def job(handle):
        x = np.array([[2, 4, 0, 0], [1, 0, 0, 0], [4, 8, 2, 0]])[handle.rank]
        return [{tuple(handle.world.allreduce(x, op)) for op in ops} for ops in spellings]

    assert session(1, 3).run(job)[0] == [{(1, 0, 0, 0)}, {(1, 1, 1, 0)}, {(1, 0, 1, 0)}]


def test_pairs_as_tuples_and_records_keep_a_large_index_exact(comms):
    record = np.dtype([("loss", "f4"), ("row", "i8")], align=True)

    def job(handle):
        world, loss, row = handle.world, [2.5, 1.5, 1.5][handle.rank], 2**60 - handle.rank
        x = handle.xp.asarray(np.array([9, loss]))
        records = np.array([(loss, row), (np.nan, row)], record)
        best = world.allreduce(records, "maxloc")
        return (
            world.allreduce((loss, row), "minloc"),
            world.iallreduce((x.min(), np.int32(handle.rank)), "MAXLOC").wait(),
            world.exscan((loss, row), ReduceOp.MINLOC),
            (best.dtype == record, best["row"].tolist()),
        )

    before = [None, (2.5, 2**60), (1.5, 2**60 - 1)]
    assert comms.run(job) == [
        ((1.5, 2**60 - 2), (2.5, 0), pair, (True, [2**60, 2**60 - 2])) for pair in before
    ]


def test_a_custom_function_gets_whole_operands_of_the_callers_kind(comms):
    def job(handle):
        def product(a, b):
            kinds.add(type(a))
            a[...] = (a[:, :, None] * b[None]).sum(1)
            b[...] = 0
            return a

        results, op = [], ReduceOp.custom(product)
        for x in (MATRICES[handle.rank].copy(), handle.xp.asarray(MATRICES[handle.rank])):
            kinds = {type(x)}
            results += [
                host(handle.world.allreduce(x, op)),
                host(handle.world.scan(x, op)),
                host(x),
            ]
            assert kinds == {type(x)}
        return results, handle.world.reduce(6 * handle.rank + 4, ReduceOp.custom(np.gcd, True), 1)

    products = [functools.reduce(np.matmul, MATRICES[: rank + 1]) for rank in range(3)]
    for rank, (results, divisor) in enumerate(comms.run(job)):
        np.testing.assert_array_equal(results, [products[2], products[rank], MATRICES[rank]] * 2)
        assert divisor == (2 if rank == 1 else None)


def test_a_custom_function_is_not_kept(session):
    def job(handle):
        def add(a, b):
            return a + b

        handle.world.allreduce(np.ones(2), ReduceOp.custom(add))
        function = weakref.ref(add)
        del add
        gc.collect()
        return function()

    assert session(1, 3).run(job) == [None] * 3


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (lambda a, b: a / b, TypeError, r"returned float64\[2\], but its operands are int64\[2\]"),
        (lambda a, b: a[:1], TypeError, r"returned int64\[1\]"),
        (lambda a, b: None, TypeError, "the result of custom.* must be an array"),
        (lambda a, b: a[5], IndexError, "index 5"),
    ],
)
@pytest.mark.cluster  # A real session aborts the waiting rank at once.
def test_a_bad_custom_function_fails_the_job(session, function, error, text):
    comms = session(2, 1)
    with pytest.raises(error, match=text):
        comms.run(lambda handle: handle.world.allreduce(np.ones(2, int), ReduceOp.custom(function)))
    assert_works(comms)


def test_misuse_is_refused_before_anything_is_sent(session):
    def job(handle):
        world, x = handle.world, np.ones(3)
        for error, text, misuse in [
            (ValueError, r"ReduceOp.custom\(fn\)", lambda: world.scan(x, lambda a, b: a)),
            (TypeError, "fn must be a function", lambda: ReduceOp.custom("sum")),
            (ValueError, "needs pairs", lambda: world.allreduce(x, "minloc")),
            (ValueError, "needs pairs", lambda: world.allreduce(1.0, "maxloc")),
            (TypeError, "two scalars", lambda: world.allreduce((x, x), "minloc")),
            (TypeError, "not tuple", lambda: world.allreduce((1, 2))),
            (ValueError, "single pair", lambda: world.reduce_scatterv(x[:2], [1, 1, 0], "minloc")),
            (ValueError, "out has shape", lambda: world.scan(x, out=x[:2])),
        ]:
            with pytest.raises(error, match=text):
                misuse()
        return world.allreduce(1)

    assert session(1, 3).run(job) == [3] * 3


def test_any_rank_may_give_gatherv_the_counts(comms):
    def job(handle):
        x, results = handle.xp.full(handle.rank, handle.rank), []
        for knowing in ([], [1], [0], [1, 2], [0, 1, 2]):
            result = handle.world.gatherv(x, [0, 1, 2] if handle.rank in knowing else None, 1)
            results.append(None if result is None else host(result).tolist())
        return results

    assert comms.run(job) == [[None] * 5, [[1, 2, 2]] * 5, [None] * 5]


def test_wrong_counts_at_the_root_of_gatherv_fail_the_job(comms):
    def job(handle):
        handle.world.gatherv(handle.xp.ones(handle.rank), None if handle.rank else [0, 2, 1])

    with pytest.raises(CollectiveMismatchError, match=r"\[0, 2, 1\], but the ranks have \[0, 1, 2"):
        comms.run(job)
    assert_works(comms)
