"""Each form of the kernels for common neighbours gives what products of dense matrices give."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from ccl_session._common.arrays import to_host
from ccl_session.graph._kernels import plain
from ccl_session.graph._kernels.block import CsrBlock
from tests.graph.test_kernels import form  # noqa: F401

SIZE, FIRST = 60, 10


def as_block(matrix):
    csr = scipy.sparse.csr_array(matrix)
    return CsrBlock(csr.indptr.astype("int64"), csr.indices, csr.data.astype(float), SIZE)


@pytest.mark.parametrize("density", [0, 0.6])
def test_kernels(form, density):  # noqa: F811
    random = np.random.default_rng(0)
    present = random.random((SIZE, SIZE)) < density * np.linspace(0, 1.5, SIZE)[:, None]
    weights = np.tril(present, -1) * random.integers(1, 3, present.shape)
    for kernels, put in (plain, lambda value: value), (form.kernels, form.put):
        check_edge_support(kernels, put, weights, True)
        check_edge_support(kernels, put, np.sign(weights), False)
        for values in None, random.integers(1, 2**55, SIZE):
            check_sums(kernels, put, present.astype(int), values)


def check_edge_support(kernels, put, weights, is_weighted):
    gains = np.arange(1, 7, dtype="uint32").reshape(2, 3)
    own, theirs = np.zeros((2, SIZE, SIZE), int)
    v, u, w = np.nonzero(weights[:, :, None] * weights[:, None, :] * weights)
    v, u, w = (corner[u >= FIRST] for corner in (v, u, w))
    total = weights[v, u] + weights[v, w] + weights[u, w]
    for support, side in (own, (v, u)), (own, (v, w)), (theirs, (u, w)):
        np.add.at(support, side, gains[weights[side] - 1, total - weights[side] - 2])
    blocks = as_block(weights), as_block(weights[FIRST:])
    blocks = [put(block if is_weighted else replace(block, weights=None)) for block in blocks]
    found = kernels.edge_support(*blocks, FIRST, put(gains))
    assert_array_equal(to_host(found[0]), own[weights > 0])
    assert_array_equal(to_host(found[1]), theirs[FIRST:][weights[FIRST:] > 0])


def check_sums(kernels, put, matrix, values):
    scaled = matrix if values is None else matrix * values
    lists, others = put(as_block(matrix)), put(as_block(matrix[::-1]))
    rows, other_rows = np.random.default_rng(1).integers(0, SIZE, (2, 200), "int32")
    found = kernels.sum_common(lists, put(rows), others, put(other_rows), put(values))
    assert_array_equal(to_host(found), (scaled @ matrix[::-1].T)[rows, other_rows], strict=True)

    rows, columns, sums = map(to_host, kernels.two_hops(lists, others, put(values)))
    expected = scaled @ matrix[::-1]
    found = np.zeros_like(expected)
    found[rows, columns] = sums
    assert_array_equal(found, expected)
    assert len(sums) == np.count_nonzero(expected)
