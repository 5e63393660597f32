"""Strongly connected components are NetworkX's, and take few rounds on long paths."""

from contextlib import nullcontext
from unittest import mock

import networkx as nx
import numpy as np
import pytest

from ccl_session import graph
from ccl_session.graph import Graph, _kernels
from ccl_session.graph._algorithms import strong_components
from ccl_session.graph._algorithms.strong_components import elimination
from ccl_session.graph._kernels import cuda, plain
from ccl_session.graph._partition.frontiers import Frontier
from tests.cuda_on_cpu import emulated
from tests.graph import oracle, samples
from tests.progress import progress_reports


def check(comms, reference):
    expected = set(map(frozenset, nx.strongly_connected_components(reference.to_directed())))
    with Graph.from_networkx(comms, reference) as ours:
        assert oracle.groups(graph.strongly_connected_components(ours), "label") == expected


def shuffled(edges, seed=0):
    """A graph whose IDs say nothing of its edges."""
    reference = nx.DiGraph(edges)
    ids = np.random.default_rng(seed).permutation(len(reference)).tolist()
    return nx.relabel_nodes(reference, dict(zip(reference, ids, strict=True)))


def tangle(seed):
    """Short edges, mostly forwards: long paths, loops, and components of many sizes."""
    random = np.random.default_rng(seed)
    sources = random.integers(0, 150, random.integers(200, 500))
    targets = sources + random.integers(-random.integers(1, 4), 6, len(sources))
    return shuffled(list(zip(sources.tolist(), targets.tolist(), strict=True)), seed)


@pytest.mark.parametrize(
    "grid", [*samples.GRIDS, pytest.param((2, 2, "gpu"), marks=pytest.mark.gpu)]
)
def test_on_every_grid(session, grid):
    for reference in samples.web(), samples.comet(), tangle(0), shuffled(nx.cycle_graph(200).edges):
        check(session(*grid), reference)


def test_degenerate_and_undirected_graphs(session):
    lone = nx.DiGraph(), nx.empty_graph(3, nx.DiGraph), nx.DiGraph([(1, 1)]), nx.DiGraph([(1, 2)])
    for reference in *lone, samples.social():
        check(session(2, 2), reference)


@pytest.mark.parametrize(("max_rounds", "room"), [(1, 0), (1, 4), (3, 4), (1000, 4)])
def test_with_any_mix_of_searches_and_elimination(session, monkeypatch, max_rounds, room):
    monkeypatch.setattr(strong_components, "_FIRST_MAX_ROUNDS", max_rounds)
    monkeypatch.setattr(elimination, "_MAX_GROWTH", room)
    monkeypatch.setattr(elimination, "_MIN_ROOM", 0)
    for seed in range(2):
        check(session(2, 3), tangle(seed + max_rounds + room))


@pytest.mark.parametrize("kernels", [plain, pytest.param(cuda, marks=pytest.mark.slow)])
def test_with_the_other_kernels(session, monkeypatch, kernels):
    monkeypatch.setattr(_kernels, "cpu", kernels)
    with emulated() if kernels is cuda else nullcontext():
        check(session(2, 1), tangle(5))


SIZE = 3000
CHAIN = [(v, v + 1) for v in range(SIZE)]
LONG = {
    "chain": lambda: shuffled(CHAIN),
    "cycle": lambda: shuffled([*CHAIN, (SIZE, 0)]),
    "chain of cycles": lambda: shuffled(CHAIN + [(v + 2, v) for v in range(0, SIZE - 2, 3)]),
    "band": lambda: shuffled(CHAIN + [(v, v + 3) for v in range(SIZE)]),
    "history": lambda: nx.DiGraph(
        CHAIN + np.sort(np.random.default_rng(0).integers(0, SIZE, (4 * SIZE, 2))).tolist()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LONG)
def test_long_paths_take_few_rounds(session, name):
    comms, reference = session(2, 2), LONG[name]()
    with mock.patch.object(Frontier, "advance", autospec=True, side_effect=Frontier.advance) as spy:
        steps = progress_reports(comms, strong_components.__name__, lambda: check(comms, reference))
    assert 0 < spy.call_count / 4 < 100
    assert steps == [(step + 1, None) for step in range(len(steps))]
    assert 0 < len(steps) < 15
