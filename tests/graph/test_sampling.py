"""Random walks and neighbour sampling, by their distributions. Seeds are fixed."""

from collections import Counter
from itertools import combinations, product

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.stats import chisquare

from ccl_session import graph
from ccl_session.graph import Graph, _kernels
from ccl_session.graph._algorithms.sampling import node2vec, walks
from ccl_session.graph._algorithms.sampling.lists import OutLists
from ccl_session.graph._kernels.plain import pieces
from tests.graph import samples
from tests.graph.test_communities import any_objects
from tests.graph.test_gpu import nothing_on_the_host
from tests.graph.test_kernels import check, form  # noqa: F401
from tests.progress import progress_reports

WALKS = graph.uniform_random_walks, graph.biased_random_walks, graph.node2vec_random_walks


def village(directed=True):
    """It has a hub, triangles, loops, zero weights, and dead ends of both kinds if directed."""
    reference = nx.DiGraph() if directed else nx.Graph()
    reference.add_weighted_edges_from((1, other, 1 + other % 3) for other in [0, *range(2, 12)])
    reference.add_weighted_edges_from(
        [(0, 0, 1), (0, 1, 4), (0, 2, 0), (0, 3, 2.5), (1, 1, 2), (2, 0, 1), (3, 4, 0), (4, 1, 1)]
    )
    return reference


def assert_distributed(counts, chances):
    assert set(counts) <= set(chances)
    observed = np.array([counts[outcome] for outcome in chances])
    expected = np.array(list(chances.values())) * observed.sum()
    assert not observed[expected < 1e-6].any()
    assert chisquare(observed[expected >= 1e-6], expected[expected >= 1e-6]).pvalue > 1e-3


def path_chances(reference, path, depth, weigh):
    """The chance of every walk that goes on from ``path``. ``weigh(path, vertex)`` is the rule."""
    weights = {vertex: weigh(path, vertex) for vertex in reference[path[-1]]}
    if not depth or not any(weights.values()):
        return {path: 1}
    return {
        whole: chance * weight / sum(weights.values())
        for vertex, weight in weights.items()
        if weight
        for whole, chance in path_chances(reference, (*path, vertex), depth - 1, weigh).items()
    }


def node2vec_rule(reference, p=1, q=1):
    def weigh(path, vertex):
        weight = reference[path[-1]][vertex].get("weight", 1)
        if len(path) == 1:
            return weight
        return weight / (p if vertex == path[-2] else 1 if vertex in reference[path[-2]] else q)

    return weigh


def by_group(table, name, column):
    groups = {}
    for group, value in zip(table[name].tolist(), table[column].tolist(), strict=True):
        groups.setdefault(group, []).append(value)
    return [tuple(values) for values in groups.values()]


def check_walks(ours, reference, function, weigh, depth=2, **options):
    table = function(ours, [0] * 8000, depth, **options).compute()
    counts = Counter(by_group(table, "walk", "vertex"))
    assert_distributed(counts, path_chances(reference, (0,), depth, weigh))


@pytest.fixture(scope="module", params=[True, False], ids=["directed", "undirected"])
def both(request, session):
    reference = village(request.param)
    with Graph.from_networkx(session(2, 1), reference) as ours:
        yield ours, reference


def test_the_distributions_of_walks(both):
    check_walks(*both, graph.uniform_random_walks, lambda path, vertex: 1, depth=3)
    check_walks(*both, graph.biased_random_walks, node2vec_rule(both[1]), depth=3)
    for p, q in (0.2, 2), (3, 0.4), (0.5, 1), (1e100, 1e50), (1e-100, 1e100):
        check_walks(*both, graph.node2vec_random_walks, node2vec_rule(both[1], p, q), p=p, q=q)


def test_node2vec_without_weights_in_pieces(session, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 3000)
    monkeypatch.setattr(_kernels, "cpu", _kernels.plain)
    reference = nx.Graph(village(False).edges)
    rule = node2vec_rule(reference, 0.5, 3)
    with Graph.from_networkx(session(1, 2), reference) as ours:
        check_walks(ours, reference, graph.node2vec_random_walks, rule, depth=3, p=0.5, q=3)


def test_the_smallest_and_largest_weights(session):
    edges = [(0, 1, 1), (0, 2, 3), (1, 0, 2), (1, 2, 1), (1, 3, 3), (2, 0, 1)]
    reference = nx.DiGraph()
    reference.add_weighted_edges_from(edges)
    scales = {0: 5e-324, 1: 2e307, 2: 1}
    with samples.build(session(2, 1), [(a, b, w * scales[a]) for a, b, w in edges]) as ours:
        rule = node2vec_rule(reference, 0.25, 2)
        check_walks(ours, reference, graph.node2vec_random_walks, rule, p=0.25, q=2)


def test_node2vec_reads_few_edges_of_a_hub(session, monkeypatch):
    read, biases = [], node2vec.Node2vec._biases

    def counted(self, edges, previous):
        read.append(len(edges))
        return biases(self, edges, previous)

    monkeypatch.setattr(node2vec.Node2vec, "_biases", counted)
    with Graph.from_networkx(session(2, 1), nx.star_graph(5000)) as ours:
        table = graph.node2vec_random_walks(ours, [1] * 2000, 2, p=1 / 4999).compute()
    returned = Counter(table.query("step == 2")["vertex"] == 1)
    assert_distributed(returned, {True: 0.5, False: 0.5})
    assert 0 < sum(read) < 3 * 2000


def test_the_distributions_of_neighbours(session):
    edges = [(0, other, other - 1) for other in range(1, 8)] + [(1, 8, 1), (1, 9, 1)]
    with samples.build(session(2, 1), edges) as ours:

        def draw(fanout, **options):
            table = graph.uniform_neighbor_sample(ours, [0] * 3000, fanout, **options).compute()
            return by_group(table, "batch", "dst")

        assert_distributed(
            Counter(draw([2])), dict.fromkeys(product(range(1, 8), repeat=2), 1 / 49)
        )
        for count in 1, 3, 4, 6:
            subsets = list(combinations(range(1, 8), count))
            found = Counter(tuple(sorted(x)) for x in draw([count], with_replacement=False))
            assert_distributed(found, dict.fromkeys(subsets, 1 / len(subsets)))
        # Each time that vertex 1 is reached, it draws by itself.
        twice = Counter(x[2:] for x in draw([2, 1]) if x[:2] == (1, 1))
        assert_distributed(twice, dict.fromkeys(product([8, 9], repeat=2), 1 / 4))


def check_neighbours(table, reference, starts, fanout, with_replacement):
    def count(vertex, wanted):
        degree = len(reference[vertex])
        if wanted < 0 or not degree:
            return degree
        return wanted if with_replacement else min(wanted, degree)

    frontier = list(enumerate(starts))
    for hop, wanted in enumerate(fanout):
        rows = table[table["hop"] == hop]
        sources = [(batch, v) for batch, v in frontier for _ in range(count(v, wanted))]
        assert list(zip(rows["batch"], rows["src"], strict=True)) == sources
        frontier = list(zip(rows["batch"], rows["dst"], strict=True))


def all_samples(comms, reference, starts, as_given=list):
    """Check what must hold of every sample, and return them."""

    def check_edges(table, sources, targets):
        edges = [reference[a][b] for a, b in zip(sources, targets, strict=True)]
        assert ("weight" in table) == ours.weighted
        if ours.weighted:
            assert table["weight"].tolist() == [edge["weight"] for edge in edges]

    tables = []
    with Graph.from_networkx(comms, reference) as ours:
        dtype = graph.degrees(ours)["vertex"].dtype
        for function, options in zip(WALKS, [{}, {}, {"p": 0.5, "q": 4}], strict=True):
            table = function(ours, as_given(starts), 4, seed=3, **options).compute()
            moved = table["step"] > 0
            assert table["vertex"][~moved].tolist() == starts
            assert table["step"].equals(table.groupby("walk").cumcount())
            sources = table["vertex"].iloc[np.flatnonzero(moved) - 1]
            check_edges(table[moved], sources, table["vertex"][moved])
            assert table["vertex"].dtype == dtype
            tables.append(table)
        for fanout, again in ([3, -1, 0, 1], True), ([4, 2], False), ([2**31 - 1], False):
            table = graph.uniform_neighbor_sample(
                ours, as_given(starts), fanout, with_replacement=again
            ).compute()
            check_edges(table, table["src"], table["dst"])
            check_neighbours(table, reference, starts, fanout, again)
            assert table["src"].dtype == table["dst"].dtype == dtype
            tables.append(table)
    assert all(table.index.tolist() == list(range(len(table))) for table in tables)
    return tables


def as_dask(starts):
    return samples.lazy(pd.Series(starts))


@pytest.mark.parametrize(
    ("make", "grid", "as_given"),
    [
        (samples.web, (2, 2), iter),
        (samples.social, (1, 2), as_dask),
        pytest.param(samples.roads, (2, 3), as_dask, marks=pytest.mark.slow),
        pytest.param(any_objects, (2, 2), list, marks=pytest.mark.cluster),
        pytest.param(lambda: nx.empty_graph(["a", "b"]), (2, 1), list, id="no edges"),
        pytest.param(lambda: nx.Graph([(2**64 - 1,) * 2]), (2, 2), list, marks=pytest.mark.slow),
        pytest.param(nx.Graph, (2, 1), list, id="no vertices"),
    ],
)
def test_a_seed_gives_the_same_on_every_grid(session, make, grid, as_given):
    reference = make()
    starts = list(reference)[::-1][:90] + list(reference)[:8] * 2
    expected = all_samples(session(1, 1), reference, starts)
    for pair in zip(
        all_samples(session(*grid), reference, starts, as_given), expected, strict=True
    ):
        assert_frame_equal(*pair, check_index_type=False)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [samples.web, samples.social, lambda: nx.empty_graph(2)])
def test_gpus_give_the_same_as_cpus(session, make):
    reference = make()
    expected = all_samples(session(1, 1), reference, list(reference))
    with nothing_on_the_host(session(2, 2, "gpu")) as comms:
        for pair in zip(all_samples(comms, reference, list(reference)), expected, strict=True):
            assert_frame_equal(*pair, check_index_type=False)


def test_seeds_depths_and_progress(session):
    with Graph.from_networkx(session(2, 1), nx.balanced_tree(3, 3, nx.DiGraph)) as ours:
        for function, size in [*product(WALKS, [10**12]), (graph.uniform_neighbor_sample, [1, 1])]:
            first, other = (function(ours, range(9), size, seed=s).compute() for s in (1, 2**70))
            assert len(first) == len(other)
            assert not first.equals(other)
        assert graph.biased_random_walks(ours, [5], 0).compute().to_numpy().tolist() == [[0, 0, 5]]
        reports = progress_reports(
            ours.comms, walks.__name__, lambda: graph.uniform_random_walks(ours, [0], 2)
        )
        assert reports == [(1, 2), (2, 2)]


def test_the_lists_are_made_again_only_if_a_rank_lacks_them(session, monkeypatch):
    builds, build = [], OutLists._build
    monkeypatch.setattr(OutLists, "_build", lambda local: builds.append(1) or build(local))
    with Graph.from_networkx(session(2, 1), village()) as ours:
        first, _ = (graph.biased_random_walks(ours, [0, 1], 3).compute() for _ in range(2))
        assert len(builds) == 2
        ours._proxy.run_job(
            "forget", lambda local: local.world.rank or setattr(local.partition, "out_lists", None)
        )
        assert_frame_equal(graph.biased_random_walks(ours, [0, 1], 3).compute(), first)
        assert len(builds) == 4


def test_bad_arguments_are_named(session):
    ours = samples.build(session(2, 1), [(1, 2, 1), (2, 3, -1)])
    uniform, biased, second_order = WALKS
    sample = graph.uniform_neighbor_sample
    for function, arguments, options, error, message in [
        (uniform, ([1, 4], 1), {}, ValueError, "start vertex 4 is not in the graph"),
        (uniform, (["1"], 1), {}, ValueError, "start vertex '1' is not in the graph, whose IDs"),
        (uniform, ([1, None], 1), {}, ValueError, "start vertex .* is not in the graph"),
        (uniform, ([1, True], 1), {}, ValueError, "start vertex True is not in the graph"),
        (uniform, (as_dask([1, 4]), 1), {}, ValueError, "start vertex 4 is not in the graph"),
        (uniform, ([1], -1), {}, ValueError, "max_depth must be at least 0"),
        (uniform, ([1], 1), {"seed": -1}, ValueError, "seed must be at least 0"),
        (biased, ([1], 1), {}, ValueError, "biased_random_walks takes no negative weight"),
        (second_order, ([1], 1), {"q": 0}, ValueError, "q must be between"),
        (sample, ([1], 2), {}, TypeError, "fanout must be a list"),
        (sample, ([1], []), {}, ValueError, "at least one hop"),
        (sample, ([1], [1, -2]), {}, ValueError, r"fanout\[1\] must be between -1 and"),
        (sample, ([1], [1]), {"with_replacement": 1}, TypeError, "must be True or False"),
    ]:
        with pytest.raises(error, match=message):
            function(ours, *arguments, **options)
    assert uniform(ours, 2, 1).compute()["weight"].iloc[1] == -1


def test_the_kernel(form):  # noqa: F811
    random = np.random.default_rng(0)
    for dtype, scale, count in ("int32", 1, 300), ("int64", 2**40, 300), ("int32", 1, 0):
        values = np.sort(random.integers(0, 30, count // 6) * scale).astype(dtype)
        starts, stops = np.sort(random.integers(0, len(values) + 1, (2, count)), axis=0)
        check(form, "search_ranges", values, starts, stops, random.integers(-1, 32, count) * scale)
