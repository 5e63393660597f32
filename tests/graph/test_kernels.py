"""Each kernel gives what its array form gives with NumPy, on random and awkward blocks."""

import functools
import inspect
import math
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from ccl_session._common.arrays import to_host
from ccl_session.graph._kernels import cpu, cuda, get_kernels, plain
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._kernels.block import Communities, CsrBlock, Direction, Owned
from ccl_session.graph._kernels.cpu import threads
from tests.cuda_on_cpu import emulated

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "plain on gpu")]


@pytest.fixture(
    params=["cpu", "cpu threads", pytest.param("cuda on cpu", marks=pytest.mark.slow), *ON_GPU]
)
def form(request):
    """The kernels under test, and ``put``, which copies an array or a block to where they run."""
    xp, kernels = np, cpu
    with ExitStack() as stack:
        if request.param == "cpu threads":
            for module in vars(cpu).values():
                if inspect.ismodule(module) and hasattr(module, "thread_count"):
                    stack.enter_context(mock.patch.object(module, "thread_count", return_value=3))
        elif request.param == "cuda on cpu":
            stack.enter_context(emulated())
            kernels = cuda
        elif "gpu" in request.param:
            xp = pytest.importorskip("cupy")
            kernels = get_kernels(xp) if request.param == "gpu" else plain

        def put(value):
            if isinstance(value, CsrBlock):
                arrays = value.indptr, value.indices, value.weights
                return CsrBlock(*map(put, arrays), value.width)
            return xp.array(value) if isinstance(value, np.ndarray) else value

        yield SimpleNamespace(kernels=kernels, put=put, is_large=request.param == "gpu")


@functools.cache
def make_block(kind, is_large):
    """A symmetric block. The large ones reach the limits that the CUDA kernels have on a GPU."""
    random, size = np.random.default_rng(0), 12_000 if is_large else 120
    if kind == "skewed":
        ends = (random.random((2, 6 * size)) ** 3 * size).astype(int)
    elif kind == "stars":
        ends = [np.arange(size) // (size // 2), np.arange(size)], [[2] * size, np.arange(size)]
        ends = np.hstack(ends)
    elif kind == "chain":
        path = random.permutation(size)
        ends = path[:-1], path[1:]
    else:
        size, ends = {"no edges": (3, ([], [])), "one loop": (1, ([0], [0]))}[kind]
    ends = tuple(np.array(end, int) for end in ends)
    matrix = scipy.sparse.csr_array((np.ones(len(ends[0])), ends), shape=(size, size))
    matrix = (matrix + matrix.T).sorted_indices()
    weights = random.integers(0, 4, matrix.nnz).astype(float)
    return CsrBlock(matrix.indptr.astype("int64"), matrix.indices.astype("int32"), weights, size)


@pytest.fixture(params=["skewed", "stars", "chain", "no edges", "one loop"])
def block(request, form):
    return make_block(request.param, form.is_large)


def both_weightings(block):
    return block, replace(block, weights=None)


def assert_same(found, expected):
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert_array_equal(to_host(found), expected, strict=True)
    else:
        assert found == expected


def check(form, name, *arguments, canonical=lambda result: result):
    found = getattr(form.kernels, name)(*map(form.put, arguments))
    copies = [value.copy() if isinstance(value, np.ndarray) else value for value in arguments]
    assert_same(canonical(found), canonical(getattr(plain, name)(*copies)))


def in_order(result):
    keys, weights = (None if array is None else to_host(array) for array in result)
    if weights is None:
        return np.sort(keys)
    order = np.lexsort([weights, keys])
    return keys[order], weights[order]


@pytest.mark.parametrize("count", [0, 1, 500])
def test_edge_lists(form, count):
    random = np.random.default_rng(1)
    ends, tables = random.integers(0, 20, (2, count)), random.integers(0, 2**60, (2, 20))
    for weights in None, random.random(count):
        check(form, "hash_edges", *(ends - 5).view("uint64"), weights)
    keys, counts = form.put(np.zeros(count, "int64")), form.put(np.ones(20))
    form.kernels.pair_keys(*map(form.put, [*ends, *tables]), keys)
    assert_same(keys, tables[0][ends[0]] + tables[1][ends[1]])
    form.kernels.tally(form.put(ends[0]), counts)
    assert_same(counts, np.bincount(ends[0], minlength=20) + 1.0)


@pytest.mark.parametrize("combine", [None, "keep", "sum", "min", "max"])
def test_merge_keys(form, combine):
    random = np.random.default_rng(2)
    for count, bound in (0, 1), (9, 1), (500, 2**12), (500, 2**62):
        keys = random.choice(random.integers(0, bound, 100), count)
        weights = keys % 7 - 3.0 if combine is None else random.integers(-3, 3, count) / 2
        check(form, "merge_keys", keys, None, combine)
        check(form, "merge_keys", keys, weights, combine, canonical=in_order)
    keys, weights = form.put(np.array([4, 1, 4])), form.put(np.array([1.0, 2.0, 3.0]))
    assert_same(form.kernels.merge_keys(keys, weights, None)[0], np.array([1, 4, 4]))


def test_block_keys_and_compress(form, block):
    random = np.random.default_rng(3)
    names = random.integers(0, 3, block.width) << 32 | random.integers(0, 30, block.width)
    for edges in both_weightings(block):
        for direction in Direction:
            for loops in True, False:
                arguments = edges, names, names, 2**30, direction, loops
                check(form, "block_keys", *arguments, canonical=in_order)
    keys = block.majors().astype("int64") * block.width + block.indices + 2**40
    made = form.kernels.compress(form.put(keys), None, block.height, block.width, 2**40)
    assert_same((made.indptr, made.indices), (block.indptr, block.indices))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products(form, block, dtype):
    x = np.random.default_rng(4).integers(0, 9, block.width).astype(dtype)
    for edges in both_weightings(block):
        found = form.kernels.product(form.put(edges), dtype)(form.put(x))
        assert_same(found, plain.product(edges, dtype)(x))
        check(form, "column_sums", edges)
    check(form, "reciprocals", x.astype("float64"), dtype)


@pytest.mark.parametrize("lanes", [1, 19])
def test_min_plus(form, block, lanes):
    random = np.random.default_rng(6)
    block = replace(block, weights=random.random(len(block.indices)))
    x = random.choice([0, 0.5, np.inf], (block.height, lanes))
    x[::3] = np.inf
    if form.kernels is plain:
        pytest.skip("the array form is for the host")
    check(form, "min_plus", block, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pagerank_update(form, dtype):
    def run(kernels, put):
        vectors = np.random.default_rng(5).random((5, 5000)).astype(dtype)
        vectors[2, ::3] = 0
        received, *state = map(put, vectors)
        totals = kernels.pagerank_update(0.8, *state)(received, put(np.array([9, 0.25])))
        return np.concatenate([to_host(array) for array in (totals, *state)])

    assert_allclose(run(form.kernels, form.put), run(plain, np.array), rtol=1e-5)


def test_pull(form, block):
    wanted, in_frontier = np.random.default_rng(6).random((2, block.width)) < [[0.7], [0.1]]
    check(form, "pull", block, wanted, in_frontier)


def owned_part(block):
    """A rank that owns only some vertices, whose rows are not where their columns are."""
    slots = block.width - block.width // 4
    shifted = replace(block, indptr=np.concatenate([[0, 0], block.indptr]))
    return shifted, Owned(block.width - slots + 2, block.width - slots, slots)


def test_relaxation(form, block):
    def run(kernels, put, edges):
        edges, owned = owned_part(edges)
        search = kernels.Relaxation(put(edges), owned, put(np.arange(edges.height, dtype="int32")))
        seen = [search.nearest()]
        offers = np.array([0, 0]), np.array([2.0, 1.0]), np.full(2, NO_VERTEX, "int32")
        search.offer(*map(put, offers))
        for limit in 0.5, 3, math.inf:
            seen += [search.nearest(), search.advance(limit) > 0]
            slots, distances = map(to_host, search.take_visited())
            seen += [in_order((slots, distances)), *map(to_host, search.take_updates()[:2])]
            if limit == 3:
                foreign = np.arange(2, owned.first_major, 5)
                search.expand(put(foreign), put(foreign % 3 + 1.5))
        distance, parent = to_host(search.distance), to_host(search.parent)
        return (*seen, search.nearest(), distance, parent == NO_VERTEX), parent - 2

    for edges in both_weightings(block):
        found, parent = run(form.kernels, form.put, edges)
        assert_same(found, run(plain, lambda value: value, edges)[0])
        # Parents may differ among ties, but each is on a shortest path, and they form no cycle.
        distance, is_root = found[-2:]
        own = np.flatnonzero(~is_root & (parent >= block.width // 4))
        keys = block.majors().astype("int64") * block.width + block.indices
        used = np.searchsorted(keys, parent[own].astype("int64") * block.width + own)
        assert_array_equal(block.indices[used], own)
        steps = 1 if edges.weights is None else edges.weights[used]
        assert_array_equal(distance[parent[own]] + steps, distance[own])
        above = np.arange(block.width)
        above[own] = parent[own]
        for _ in range(block.width.bit_length()):
            above = above[above]
        assert not np.isin(above, own).any()


def test_peeling(form, block):
    def run(kernels, put):
        edges, owned = owned_part(block)
        degrees = block.row_lengths()[owned.first_minor :] + 2
        peeling = kernels.Peeling(put(edges), owned, put(degrees))
        seen, foreign = [], np.arange(2, owned.first_major)
        for step in range(block.width + 1):
            if (limit := peeling.nearest()) == NO_VERTEX:
                return (*seen, to_host(peeling.core))
            seen += [limit, peeling.advance(limit)]
            if step == 1:
                peeling.expand(put(foreign))
                peeling.offer(
                    put(np.arange(owned.slots).repeat(2)), put(-np.ones(2 * owned.slots, "int32"))
                )
                seen.append(peeling.advance(limit))
            seen += [
                np.sort(to_host(*peeling.take_visited())),
                *map(to_host, peeling.take_updates()),
            ]
        pytest.fail("peeling does not end")

    assert_same(run(form.kernels, form.put), run(plain, lambda value: value))


def test_find_roots(form, block):
    random = np.random.default_rng(7)
    numbers = random.permutation(2 * block.width).astype("int32")
    row_nodes = np.arange(block.height) + block.width * (random.random(block.height) < 0.3)
    check(form, "find_roots", block, row_nodes.astype("int32"), numbers)


def rows_of(block, start, stop):
    indptr = block.indptr[start : stop + 1]
    return CsrBlock(indptr - indptr[0], block.indices[indptr[0] : indptr[-1]], None, block.width)


def test_intersect(form, block):
    stop = min(block.height, 150)
    arguments = rows_of(block, stop // 100, stop), stop // 100, rows_of(block, 1, stop), 1
    expected, found = np.ones(block.width, "int64"), form.put(np.ones(block.width, "int64"))
    plain.intersect(*arguments, expected)
    form.kernels.intersect(*map(form.put, arguments), found)
    assert_same(found, expected)


def test_moves(form, block):
    def run(kernels, put, edges):
        random, size = np.random.default_rng(8), block.width
        labels = random.integers(0, size // 3 + 1, size).astype("int32")
        strengths, totals = random.integers(0, 5, (size, 2)).astype(float), np.zeros((size, 2))
        np.add.at(totals, labels, strengths)
        arrays = labels, strengths, totals, np.zeros(size, "uint8")
        state = Communities(*map(put, arrays), first=size // 100, penalty=1 / 70, scale=1000.0)
        edges = replace(edges, indptr=edges.indptr[state.first :])
        search, seen = kernels.best_moves(put(edges), state), []
        for rows in np.arange(0, edges.height, 2), np.arange(0), np.arange(edges.height):
            moves, gain = search(put(rows.astype("int32")))
            kernels.apply_moves(state, moves)
            seen += [gain, in_order(moves.T), to_host(state.disturbed).copy()]
        return (*seen, to_host(state.labels), to_host(state.totals))

    for edges in both_weightings(block):
        assert_same(run(form.kernels, form.put, edges), run(plain, lambda value: value, edges))


def test_kernels_use_as_many_threads_as_the_job_may():
    if not threadpool_info():
        pytest.skip("this BLAS has no setting for its threads")
    for allowed in 1, 2:
        with threadpool_limits(allowed):
            assert threads.thread_count(2**30) == allowed
            assert threads.thread_count(100) == 1


def test_all_forms_have_the_same_kernels():
    assert set(cuda.__all__) == set(cpu.__all__) - {"move_in_turn"} <= set(vars(plain))
