import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from ccl_session import Shards, ml
from tests.ml.support import dataset, host, lopsided


def test_matches_numpy(layout):
    X, _ = dataset("digits")
    a, b = X.T, X[:, 10:47]  # the inner dimension takes several panels
    product = ml.matmul(layout.spread(a), layout.spread(b), comms=layout.comms)
    assert_array_equal(host(product), a @ b, strict=True)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (1, 3)])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 7, 1), (31, 2, 17), (0, 3, 2)])
def test_any_grid_and_size(session, shape, sizes):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, sizes[:2]), rng.integers(-9, 9, sizes[1:])
    assert_array_equal(ml.matmul(a, b, comms=session(*shape)), a @ b, strict=True)


@pytest.mark.parametrize(
    "types", [("f4", "f4"), ("i2", "f8"), ("i8", "i4"), ("c16", "f4"), ("?", "?")], ids="-".join
)
def test_types_combine_as_in_numpy(grid, types):
    X, _ = dataset("digits")
    a, b = X[:70].astype(types[0]), X[:64, :5].astype(types[1])
    assert_array_equal(ml.matmul(a, b, comms=grid), a @ b, strict=True)


def test_a_vector_and_nan(grid):
    a, b = np.array([[1, np.nan], [2, 3], [4, 5]]), np.array([1.0, -1])
    assert_array_equal(ml.matmul(a, b, comms=grid), a @ b, strict=True)


@pytest.mark.cluster
def test_the_result_is_of_the_kind_of_a(comms):
    X = dataset("digits")[0][:64]
    chunked = ml.matmul(da.from_array(X, chunks=(10, 30)), lopsided(comms, X), comms=comms)
    assert chunked.chunks == ((10,) * 6 + (4,), (64,))
    shards = ml.matmul(comms.distribute(X), chunked)
    assert isinstance(shards, Shards)
    assert_allclose(host(shards), X @ X @ X)
    a, b = pd.DataFrame(X[:2], index=["p", "q"]), pd.DataFrame(X[:, 2:4], columns=["r", "s"])
    pd.testing.assert_frame_equal(ml.matmul(a, b, comms=comms), a @ b)


def test_blocks_give_blocks(grid):
    X = dataset("digits")[0][:64]
    blocks = grid.distribute(X, layout="blocks")
    cube = ml.matmul(ml.matmul(blocks, blocks), blocks)
    assert cube.layout == "blocks"
    assert_array_equal(host(cube), X @ X @ X)
    assert_array_equal(host(ml.matmul(blocks, grid.distribute(X[0]))), X @ X[0], strict=True)


@pytest.mark.cluster
def test_blocks_are_not_moved(comms):
    def exchanges():
        return comms.stats()[0]["calls"].get("world", {}).get("alltoallv", {}).get("calls", 0)

    blocks, before = comms.distribute(np.eye(8), layout="blocks"), exchanges()
    ml.matmul(blocks, blocks)
    assert exchanges() == before
    ml.matmul(blocks, comms.distribute(np.eye(8)))
    assert exchanges() == before + 1


@pytest.mark.cluster
def test_dask_frames_and_unknown_chunks(comms):
    X = dataset("digits")[0][:9, 2:7]
    a, b = pd.DataFrame(X, index=range(3, 12)), pd.DataFrame(X[:5, :3], columns=list("pqr"))
    lazy = dd.from_pandas(a, npartitions=3)
    product = ml.matmul(lazy, dd.from_pandas(b, npartitions=2), comms=comms)
    assert product.divisions == lazy.divisions
    pd.testing.assert_frame_equal(product.compute(), a @ b)
    vector = ml.matmul(lazy, dd.from_pandas(b.p, npartitions=2), comms=comms)
    pd.testing.assert_series_equal(vector.compute(), a @ b.p)
    unknown = ml.matmul(lazy.values, dd.from_pandas(b.p, npartitions=2).values, comms=comms)
    assert_array_equal(unknown.compute(), X @ X[:5, 0])


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (np.ones((2, 3)), np.ones((4, 2)), ValueError, "a has 3 columns, but b has 4 rows"),
        (np.ones(3), np.ones((3, 2)), ValueError, "a must be 2D.*has 1 dimension"),
        (np.ones((2, 1)), [["x"]], ValueError, "b must hold numbers"),
        (scipy.sparse.eye(2), np.eye(2), TypeError, "a is sparse"),
    ],
)
def test_bad_operands_are_refused(comms, a, b, error, message):
    with pytest.raises(error, match=message):
        ml.matmul(a, b, comms=comms)
