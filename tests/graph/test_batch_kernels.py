"""The kernels of batched searches give what their array forms give with NumPy."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from ccl_session._common.arrays import to_host
from ccl_session.graph._kernels import plain
from ccl_session.graph._kernels.block import CsrBlock, Owned
from ccl_session.graph._kernels.cuda import batches
from tests.graph.test_kernels import assert_same, form, make_block  # noqa: F401

pytestmark = pytest.mark.parametrize(
    "form",
    [
        "cpu",
        pytest.param("cuda on cpu", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "plain on gpu")),
    ],
    indirect=True,
)


@pytest.fixture
def under_test(form):  # noqa: F811
    length = batches._EDGES_PER_WARP if form.is_large else 4
    with mock.patch.object(batches, "_EDGES_PER_WARP", length):
        yield form


def random_layout(random, cells, share):
    """Masks that are full, dense, sparse or only the highest bit."""
    cells = np.flatnonzero(random.random(cells) < share)
    dense, other = random.integers(1, 2**64, (2, len(cells)), "uint64")
    choices = dense | ~dense, dense, dense & other, np.full(len(cells), 2**63, "uint64")
    masks = np.choose(random.integers(0, 4, len(cells)), choices)
    return cells, masks, plain.bit_starts(masks)


@pytest.mark.parametrize("share", [0, 0.7])
def test_sums_over_bits(under_test, share):
    kernels, put, random = under_test.kernels, under_test.put, np.random.default_rng(0)
    cells, masks, starts = random_layout(random, 90, share)
    assert_same(np.diff(starts), np.bitwise_count(masks).astype("int64"))
    assert_same(kernels.bit_starts(put(masks)), starts)

    values = random.integers(0, 9, starts[-1]).astype(float)
    expected = np.ones(3 * 64), np.ones(30)
    found = tuple(map(put, expected))
    plain.count_by_source(cells, masks, expected[0])
    plain.add_runs(expected[1], cells // 3, starts, values)
    kernels.count_by_source(put(cells), put(masks), found[0])
    kernels.add_runs(found[1], put(cells // 3), put(starts), put(values))
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("kind", "words"), [("skewed", 1), ("stars", 3), ("chain", 2), ("no edges", 2), ("one loop", 1)]
)
def test_searches_and_products(under_test, kind, words):
    kernels, put, random = under_test.kernels, under_test.put, np.random.default_rng(1)
    block = make_block(kind, under_test.is_large)
    search, expected_search = kernels.BitSearch(put(block), words), plain.BitSearch(block, words)
    product = kernels.LevelProduct(put(block), words)
    expected_product = plain.LevelProduct(block, words)
    expected_flows = np.ones(len(block.indices))
    flows = put(expected_flows)
    for share, with_flows in (0.1, False), (0, True), (0.9, True), (0.4, False):
        rows = random_layout(random, block.height * words, share)
        columns = random_layout(random, block.width * words, 1 - share)
        repeated = [np.tile(array, 2) for array in rows[:2]]
        assert_same(search.expand(*map(put, repeated)), expected_search.expand(*repeated))
        assert_same(search.seen, expected_search.seen)

        values, factors = (random.integers(1, 9, ends[2][-1]) / 2 for ends in (columns, rows))
        layouts = tuple(map(put, rows)), tuple(map(put, columns))
        found = product.multiply(*layouts, put(values), *[put(factors), flows][: 2 * with_flows])
        more = [factors, expected_flows][: 2 * with_flows]
        assert_same(found, expected_product.multiply(rows, columns, values, *more))
        assert_same(flows, expected_flows)


@pytest.mark.parametrize("kind", ["skewed", "no edges"])
def test_sums_over_shortest_paths(under_test, kind):
    kernels, put = under_test.kernels, under_test.put
    block = make_block(kind, under_test.is_large)
    distances = np.arange(block.width) // 2 % 5 + np.where(np.arange(block.width) % 7, 0, np.inf)
    table = np.column_stack([distances[::-1], np.ones(block.width), distances])
    for weights in block.weights, np.zeros(len(block.indices)), None:
        arguments = replace(block, weights=weights), table, table
        assert_same(kernels.tight_edges(*map(put, arguments)), plain.tight_edges(*arguments))

    # The rank owns the first half of the vertices. Sums are far beyond the range of a float.
    indptr, places = plain.tight_edges(arguments[0], distances[:, None], distances[:, None])
    dag = CsrBlock(indptr, block.indices[places], None, block.width)
    owned = Owned(0, 0, block.width // 2)
    degrees, terms = plain.column_sums(dag)[: owned.slots], 5000.0 + np.arange(owned.slots) % 3
    degrees[0] += 3
    results = []
    for module, place in (kernels, put), (plain, lambda value: value):
        frontier = module.PathSums(place(dag), owned, place(degrees), place(terms))
        visits = frontier.advance(np.inf)
        frontier.offer(*map(place, [np.zeros(2, int), np.array([5e3, 1]), np.array([1.0, 2])]))
        others = np.arange(owned.slots, block.height)
        frontier.expand(place(others), place(5000.0 + others % 2))
        assert visits + frontier.advance(np.inf) == owned.slots
        slots, totals = frontier.take_visited()
        results.append([totals[slots.argsort()], frontier.sums, *frontier.take_updates()])
        assert not len(frontier.take_visited()[0]) + len(frontier.take_updates()[0])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(to_host(found), expected, rtol=1e-14)
