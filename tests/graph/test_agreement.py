"""Every algorithm gives NetworkX's answer, on every shape of grid."""

from contextlib import ExitStack
from unittest import mock

import networkx as nx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ccl_session.graph import Graph, _kernels
from ccl_session.graph._algorithms.louvain import multilevel
from ccl_session.graph._kernels import cpu, cuda, plain
from tests.cuda_on_cpu import emulated
from tests.graph import oracle, samples
from tests.graph.samples import GRIDS


@pytest.fixture(
    scope="module",
    params=[
        # One grid takes every algorithm through a real session.
        pytest.param((make, grid), marks=[pytest.mark.cluster] if grid == (2, 2) else [])
        for grid in GRIDS
        for make in (samples.web, samples.social)
    ],
    ids=lambda param: "{}-{}x{}".format(param[0].__name__, *param[1]),
)
def both(request, session):
    make, grid = request.param
    reference = make()
    with Graph.from_networkx(session(*grid), reference) as ours:
        yield ours, reference


@pytest.mark.parametrize("check", oracle.ALL)
def test_on_every_grid(both, check):
    check(*both)


@pytest.mark.parametrize(
    ("grid", "directed", "resolution"), [((2, 2), False, 1), ((1, 3), True, 1), ((2, 3), True, 2)]
)
def test_louvain_across_ranks(session, grid, directed, resolution, monkeypatch):
    monkeypatch.setattr(multilevel, "_MAX_REPLICATED_EDGES", 2**12)
    reference = samples.towns(directed)
    oracle.check_louvain(Graph.from_networkx(session(*grid), reference), reference, resolution)


@pytest.mark.parametrize(
    "reference",
    [
        pytest.param(nx.empty_graph(["a", "b", "c"], nx.DiGraph), id="no edges"),
        pytest.param(nx.DiGraph([(-1, 2**53 + 1)]), id="fewer vertices than ranks"),
        pytest.param(nx.Graph([(2**64 - 1, 2**64 - 1, {"weight": 2})]), id="only a loop"),
    ],
)
def test_degenerate_graphs(session, reference):
    ours = Graph.from_networkx(session(2, 2), reference)
    for check in [*oracle.EXACT, oracle.check_louvain]:
        check(ours, reference)


@st.composite
def references(draw):
    kinds = st.integers(-(2**63), 2**63 - 1), st.integers(0, 30), st.text(max_size=3)
    vertices = draw(st.lists(draw(st.sampled_from(kinds)), min_size=3, max_size=16, unique=True))
    ends = st.sampled_from(vertices)
    reference = draw(st.sampled_from([nx.DiGraph, nx.Graph]))()
    reference.add_nodes_from(vertices)
    reference.add_edges_from(draw(st.lists(st.tuples(ends, ends), min_size=6, max_size=50)))
    weights = draw(st.none() | st.lists(st.sampled_from([0, 1e-3, 0.5, 1, 40]), min_size=1))
    return samples.with_weights(reference, weights) if weights else reference


@pytest.mark.slow
@settings(
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(references(), st.sampled_from(GRIDS))
def test_on_random_graphs(session, reference, grid):
    with Graph.from_networkx(session(*grid), reference) as ours:
        for check in [*oracle.EXACT, oracle.check_louvain]:
            check(ours, reference)


@pytest.fixture(
    params=["cpu", *(pytest.param(f, marks=pytest.mark.slow) for f in ("plain", "cuda on cpu"))]
)
def any_kernels(request):
    """Threaded ranks use each form of the kernels. Louvain stays distributed on small levels."""
    with ExitStack() as stack:
        if request.param == "cuda on cpu":
            stack.enter_context(emulated())
        form = {"cpu": cpu, "plain": plain, "cuda on cpu": cuda}[request.param]
        stack.enter_context(mock.patch.object(_kernels, "cpu", form))
        stack.enter_context(mock.patch.object(multilevel, "_MAX_REPLICATED_EDGES", 2**9))
        yield


@pytest.mark.parametrize("grid", [(1, 1), (2, 2)])
@pytest.mark.parametrize("make", [samples.web, samples.social, samples.roads, samples.comet])
def test_with_every_form_of_the_kernels(session, any_kernels, make, grid):
    reference = make()
    with Graph.from_networkx(session(*grid), reference) as ours:
        for check in oracle.check_bfs, oracle.check_sssp, oracle.check_components:
            check(ours, reference)
        for check in oracle.check_cores, oracle.check_triangles, oracle.check_louvain:
            check(ours, reference)


@pytest.mark.parametrize("directed", [False, True])
def test_louvain_in_batches_on_every_level(session, directed):
    reference = samples.towns(directed)
    with mock.patch.object(multilevel, "_MAX_REPLICATED_EDGES", 0):
        oracle.check_louvain(Graph.from_networkx(session(2, 2), reference), reference)
