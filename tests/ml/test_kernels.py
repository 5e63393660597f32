"""The CUDA kernels and their array forms, beside sums that are written out in NumPy."""

from contextlib import ExitStack

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from ccl_session._common.arrays import to_host
from ccl_session.ml import _labels, _neighbors_search
from ccl_session.ml._cuda.nearest import close_pairs
from ccl_session.ml._gram import WeightedRows
from ccl_session.ml._kmeans.assign import assign, squared_distances
from ccl_session.ml._kmeans.sums import RunningSums, move_centres
from ccl_session.ml._logistic_loss import LocalLoss
from ccl_session.ml._rows import Rows
from tests import cuda_on_cpu, strict_cupy

#: Hopper multiplies float32 on its tensor cores, and Turing does not.
EMULATED = {"hopper": 900, "turing": 750}
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
HOPPER, TURING = (pytest.param(name, marks=pytest.mark.slow) for name in EMULATED)
everywhere = pytest.mark.parametrize("run", ["numpy", HOPPER, GPU], indirect=True)
on_cuda = pytest.mark.parametrize("run", [HOPPER, TURING, GPU], indirect=True)
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def on_rank(handle, work, *arguments):
    xp = handle.xp
    moved = (xp.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments)
    return [None if each is None else to_host(each) for each in work(xp, *moved)]


@pytest.fixture
def run(request, session):
    """Calls ``work(xp, *arguments)`` with the arrays on a device, and brings its arrays back."""
    with ExitStack() as stack:
        if request.param in EMULATED:
            stack.enter_context(strict_cupy.installed(is_hip=False))
            stack.enter_context(cuda_on_cpu.emulated(strict_cupy.ndarray, EMULATED[request.param]))
            comms = stack.enter_context(strict_cupy.device_session(1, 1))
        else:
            comms = session(1, 1, "gpu" if request.param == "gpu" else "tcp")
        yield lambda *arguments: comms.run(on_rank, *arguments)[0]


def passes(xp, X, origin, weights, vector):
    rows = Rows(X, xp, X.dtype).centred_at(origin)
    return (
        rows.block(slice(None)),
        rows.take(np.array([len(X) - 1, 0, 0])),
        rows.power_sums(None),
        rows.power_sums(weights),
        rows.matmul(vector[:, None])[:, 0],
        rows.transposed_matmul(weights[:, None])[:, 0],
        xp.concatenate(
            [block.copy() for block in WeightedRows(rows, rows, weights).dense_blocks(1)]
        ),
    )


@everywhere
@both_types
@pytest.mark.parametrize("shape", [(1, 1), (5000, 1), (700, 3), (333, 64), (90, 65), (21, 600)])
def test_passes_over_rows_are_exact_for_integers(run, dtype, shape):
    rng = np.random.default_rng(0)
    X = (rng.integers(0, 9, shape) + 10**7).astype(dtype)
    origin, vector = rng.integers(0, 9, (2, shape[1])) + np.array([[1e7 + 0.5], [0]])
    roots = rng.integers(0, 4, len(X)).astype(float)
    centred, weights = X - origin, roots**2
    expected = (
        centred,
        centred[[-1, 0, 0]],
        [centred.sum(axis=0), (centred**2).sum(axis=0)],
        [weights @ centred, weights @ centred**2],
        centred @ vector,
        weights @ centred,
        np.tile(centred, 2) * roots[:, None],
    )
    for pair in zip(run(passes, X, origin, weights, vector), expected, strict=True):
        assert_array_equal(*pair)


def grams(xp, X, y, weights):
    rows, targets = (Rows(x, xp, x.dtype).centred_at(np.full(x.shape[1], 1e7)) for x in (X, y))
    yield WeightedRows(rows).gram()
    yield WeightedRows(rows, targets).gram()
    yield WeightedRows(rows, targets, weights).gram()


@pytest.mark.parametrize("run", ["numpy", HOPPER, TURING, GPU], indirect=True)
@both_types
@pytest.mark.parametrize("shape", [(1, 1), (1003, 9), (270, 65), (19, 128), (5, 129)])
def test_gram_matrices_are_exact_for_integers(run, dtype, shape):
    rng = np.random.default_rng(0)
    whole, weights = (
        rng.integers(-4, 9, (shape[0], shape[1] + 1)),
        rng.integers(0, 3, shape[0]) ** 2,
    )
    X, y = (whole[:, :-1] + 1e7).astype(dtype), whole[:, -1:] + 1e7
    expected = (whole.T @ whole)[:-1, :-1], whole.T @ whole, whole.T * weights @ whole
    for pair in zip(run(grams, X, y, weights.astype(float)), expected, strict=True):
        assert_array_equal(*pair)


def steps(xp, X, starts, weights, order):
    """Returns the labels, the distances and the totals for each set of centres in turn."""
    origin = np.full(X.shape[1], 2, X.dtype)
    rows = Rows(xp.array(X, order=order), xp, X.dtype).centred_at(origin)
    running = RunningSums(rows, weights, starts.shape[1])
    for centres in starts - 2.0:
        labels = assign(rows, centres)
        yield from (labels, squared_distances(rows, centres, labels), running.update(labels).copy())


@pytest.mark.parametrize("run", ["numpy", HOPPER, TURING, GPU], indirect=True)
@both_types
@pytest.mark.parametrize("shape", [(1, 1, 1), (129, 3, 70), (1100, 64, 64), (300, 83, 131)])
def test_a_kmeans_step_is_exact_at_the_edges_of_its_tiles(run, dtype, shape):
    """Small integers make ties, and no rounding. On a GPU, Fortran order takes the plain path."""
    (length, width, count), rng = shape, np.random.default_rng(0)
    X = rng.integers(0, 5, (length, width)).astype(dtype)
    starts = np.repeat(rng.integers(0, 5, (1, count, width)), 3, axis=0)
    starts[1:, ::7] = rng.integers(0, 5, width)
    for order, weights in ("C", None), ("C", rng.integers(0, 3, length) / 2), ("F", None):
        found, previous = iter(run(steps, X, starts, weights, order)), -1
        for centres in starts:
            table = cdist(centres, X, "sqeuclidean")
            labels = table.argmin(axis=0)
            members = (labels == np.arange(count)[:, None]) * (1 if weights is None else weights)
            sums = members @ np.column_stack([X - 2, np.ones(length)])
            for expected in labels, table.min(axis=0), np.append(sums, (labels != previous).sum()):
                assert_array_equal(next(found), expected)
            previous = labels


def assigned(xp, X, centres):
    return [assign(Rows(X, xp, X.dtype).centred_at(np.zeros(X.shape[1], X.dtype)), centres)]


@on_cuda
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_float32_tells_centres_apart_to_its_last_digits(run, scale):
    """Neither the 11 bits nor the range of a tensor core's operands would be enough."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((256, 40), np.float32)
    centres = rng.standard_normal(40) + 1e-4 * rng.standard_normal((16, 40))
    centres[0] *= 1e5
    X, centres = X * np.float32(scale), centres * scale
    table = cdist(X, centres, "sqeuclidean") / scale**2
    [labels] = run(assigned, X, centres)
    assert (table[np.arange(len(X)), labels] - table.min(axis=1)).max() < 2e-5


def moved(xp, totals, centres):
    rows = Rows(xp.zeros((0, centres.shape[1])), xp, np.dtype(float))
    means, shift, changed = move_centres(rows, totals, centres)
    return means, None if shift is None else np.array(shift), np.array(changed)


@everywhere
def test_centres_move_to_their_means_unless_one_is_empty(run):
    rng = np.random.default_rng(0)
    sums, centres = rng.random((70, 301)) + 1, rng.random((70, 300))
    means, shift, changed = run(moved, np.append(sums, 3), centres)
    assert_array_equal(means, sums[:, :-1] / sums[:, -1:])
    assert (shift, changed) == (pytest.approx(((means - centres) ** 2).sum()), True)
    sums[-1] = 0
    assert run(moved, np.append(sums, 0), centres)[1:] == [None, False]


def derivatives(xp, X, codes, weights, point):
    loss = LocalLoss(Rows(X, xp, X.dtype).centred_at(np.zeros(X.shape[1])), codes, weights)
    point = to_host(point)
    return loss.value_and_gradient(point), loss.curvature(point, True), loss.curvature(point, False)


@everywhere
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_logistic_loss_and_its_derivatives(run, classes, scale):
    rng, lines = np.random.default_rng(0), 1 if classes == 2 else classes
    X, weights = rng.standard_normal((600, 7), np.float32), rng.random(600)
    codes, point = rng.integers(0, classes, 600), scale * rng.standard_normal((lines, 8))
    extended = np.column_stack([X, np.ones(600)])
    logs = scipy.special.log_softmax(np.pad(point @ extended.T, [(classes - lines, 0), (0, 0)]), 0)
    truth, chances = codes == np.arange(classes)[:, None], np.exp(logs)
    gradient = ((chances - truth) * weights)[-lines:] @ extended
    hessian = extended.T * (chances * (1 - chances)).mean(axis=0) * weights @ extended
    expected = np.append(-(logs * truth * weights).sum(), gradient), hessian, hessian.diagonal()
    for pair in zip(run(derivatives, X, codes, weights, point), expected, strict=True):
        assert_allclose(*pair, rtol=1e-9, atol=1e-11)


def encoded(xp, labels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_labels, "_MOST_HOST_LABELS", 0)
        try:
            return _labels.factorized(labels)
        except ValueError as error:
            return [np.array(str(error))]


@everywhere
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32"])
def test_many_labels_are_encoded_where_they_are(run, dtype):
    labels = np.random.default_rng(0).choice([7, 0, 3], (500, 1)).astype(dtype)
    codes, distinct = run(encoded, labels)
    assert_array_equal(distinct[codes], labels[:, 0], strict=True)
    assert_array_equal(np.sort(distinct), np.unique(labels))
    if dtype == "float32":
        for bad, cause in (np.nan, "NaN"), (np.inf, "infinity"), (0.5, "continuous"):
            labels[[3, 400]] = bad
            assert cause in str(run(encoded, labels)[0])


def pairs_within(xp, X, queries, limits, capacity):
    return [close_pairs([X[:130], X[130:]], X.dtype, queries, limits, capacity)]


@on_cuda
@both_types
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e-30, 0), (1e30, 0)])
def test_no_close_pair_is_missed(run, dtype, scale, offset):
    """Each limit is exactly a row's distance, and a row and a query are far from the others."""
    rng = np.random.default_rng(0)
    X, queries = (scale * rng.standard_normal((count, 5)) + offset for count in (300, 70))
    X[7], queries[3] = 1e5 * X[7], 1e5 * queries[3]
    X = X.astype(dtype)
    table = cdist(queries, X, "sqeuclidean")
    limits, is_found = np.sort(table)[:, 9], np.zeros(table.shape, bool)
    [pairs] = run(pairs_within, X, queries, limits, table.size)
    is_found[tuple(pairs)] = True
    assert is_found[table <= limits[:, None]].all()
    assert is_found.sum() == pairs.shape[1]
    if scale == 1:
        assert np.median(is_found.sum(axis=1)) == 10
    assert run(pairs_within, X, queries, limits, 699) == [None]


def search(xp, X, queries, metric, room):
    query = _neighbors_search.QueryParams(4, metric, exclude_self=False)
    searcher = _neighbors_search._Searcher(Rows(X, xp, X.dtype), 2 * np.arange(len(X)), query, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_neighbors_search, "MIN_PAIRS", room)
        return searcher.search(queries)


@pytest.mark.parametrize("run", [HOPPER, GPU], indirect=True)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("values", "room"), [(50, 1), (2, 1), (2, 10**6)])
def test_a_filtered_search_finds_the_first_of_the_nearest_rows(run, metric, values, room):
    """With two values in a column, there are more ties than there is room for by default."""
    rng = np.random.default_rng(0)
    X = rng.integers(1, values + 1, (3000, 3)).astype(np.float32)
    queries = 1 + values * rng.random((20, 3))
    table = (
        cdist(queries, X, "sqeuclidean") if metric == "euclidean" else 2 * cdist(queries, X, metric)
    )
    distances, numbers = run(search, X, queries, metric, room)
    assert_allclose(distances, np.sort(table)[:, :4], atol=1e-14)
    assert_allclose(np.take_along_axis(table, numbers.astype(int) // 2, 1), distances, atol=1e-14)
    if metric == "euclidean":
        assert_array_equal(numbers, 2 * table.argsort(kind="stable")[:, :4])
