"""A power iteration that resumes from a checkpoint, on another grid, takes the same steps."""

import networkx as nx
import pandas as pd
import pytest

from ccl_session import graph
from tests.threads import ThreadComms

ALGORITHMS = {
    "pagerank": lambda g, vertex: graph.pagerank(g, personalization={vertex: 1}, tol=0, max_iter=9),
    "hits": lambda g, _: graph.hits(g, tol=0, max_iter=9),
    "katz": lambda g, _: graph.katz_centrality(g, tol=0, max_iter=9),
    "eigenvector": lambda g, _: graph.eigenvector_centrality(g, tol=0, max_iter=9),
}


@pytest.mark.slow
@pytest.mark.usefixtures("saving_at_every_step")
@pytest.mark.parametrize("label", [int, "vertex {}".format], ids=["integers", "text"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_resuming(name, label):
    theirs = nx.relabel_nodes(nx.gnp_random_graph(40, 0.1, seed=1, directed=True), label)

    def run(comms):
        with comms:
            result = ALGORITHMS[name](graph.Graph.from_networkx(comms, theirs), label(3))
            return result.compute().set_index("vertex").sort_index()

    saving = ThreadComms(2, 2)
    saving.can_retry = True
    expected = run(saving)
    assert len(saving.replicas.checkpoints) == 8
    for number, shape in [(0, (1, 1)), (4, (3, 1)), (7, (2, 3))]:
        resumed = saving.resumed(number, *shape)
        resumed.can_retry = True
        pd.testing.assert_frame_equal(run(resumed), expected, rtol=1e-12)
        assert len(resumed.replicas.checkpoints) == 7 - number
