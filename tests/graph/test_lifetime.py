"""A graph stays on the workers for as long as it is wanted, and no longer."""

import gc
import os
import pickle
import signal

import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client

from ccl_session import Comms, CommsError, graph
from ccl_session.graph import Graph
from tests.conftest import local_cluster
from tests.graph.oracle import column
from tests.graph.samples import build, frame, lazy, state_keys
from tests.helpers import pids, until

PATH = [(1, 2), (2, 3)]
DEGREES = {1: 1, 2: 2, 3: 1}


@pytest.fixture
def comms(client):
    comms = Comms(client, backend="tcp").init(sorted(client.nthreads())[:2])
    yield comms
    comms.destroy()


def stored(comms):
    return [len(keys) for keys in comms.run(state_keys)]


def test_closing_or_dropping_frees_the_workers(comms):
    dropped = build(comms, PATH)
    with build(comms, PATH) as closed:
        graph.louvain(closed)
        assert stored(comms) == [2, 2]
    assert stored(comms) == [1, 1]
    del dropped
    gc.collect()
    assert stored(comms) == [0, 0]
    closed.close()
    with pytest.raises(ValueError, match="closed"):
        graph.pagerank(closed)


def test_a_failed_build_leaves_nothing(comms):
    with pytest.raises(ValueError, match="duplicates"):
        build(comms, [(1, 2, 1), (1, 2, 2)])
    assert stored(comms) == [0, 0]


def test_results_outlive_the_graph_and_the_session(comms):
    with build(comms, PATH) as ours:
        result = graph.degrees(ours)
    comms.destroy()
    assert column(result, "degree") == DEGREES


def test_a_copy_in_a_dask_task_works_and_owns_nothing(client, comms):
    ours = build(comms, PATH)
    pickle.loads(pickle.dumps(ours)).close()
    in_task = client.submit(lambda copy: column(graph.degrees(copy), "degree"), ours)
    assert in_task.result(60) == DEGREES
    assert stored(comms) == [1, 1]


def test_recover_rebuilds_what_can_be(client, comms):
    from_dask = Graph.from_edges(comms, lazy(frame(PATH), 2), vertices=[9])
    from_pandas = build(comms, PATH)
    comms.recover(sorted(client.nthreads())[1:4])
    assert repr(from_dask).endswith("to be rebuilt on its next use>")
    assert repr(from_pandas).endswith("lost>")
    assert "rank 0" not in from_pandas._repr_html_()
    assert column(graph.bfs(from_dask, 2), "distance") == {1: None, 2: 0, 3: 1, 9: None}
    assert len(from_dask.edges_per_rank) == 3
    with pytest.raises(CommsError, match=r"lost in .* recover\(\); build it again"):
        graph.degrees(from_pandas)


def test_derived_and_loaded_graphs_are_rebuilt_too(client, comms, tmp_path):
    parent = Graph.from_edges(comms, lazy(frame([*PATH, (3, 4), (2, 1)]), 2), vertices=[9])
    with parent.subgraph(lazy(pd.Series([1, 2, 3, 9]), 2)) as part:
        undirected = part.to_undirected()
    backwards, from_pandas = parent.reverse(), build(comms, PATH).reverse()
    undirected.save(tmp_path)
    loaded, replaced = Graph.load(comms, tmp_path), Graph.load(comms, tmp_path)
    loaded.save(tmp_path)
    assert stored(comms) == [6, 6]

    comms.recover(sorted(client.nthreads())[1:4])
    assert sorted(backwards.neighbors(3)["neighbor"].compute()) == [2]
    parent.close()
    for rebuilt in undirected, loaded:
        assert column(graph.degrees(rebuilt), "degree") == DEGREES | {9: 0}
    with pytest.raises(CommsError, match="lost"):
        from_pandas.edges()
    backwards.save(tmp_path)
    with pytest.raises(CommsError, match="another graph has since been saved"):
        replaced.edges()
    assert stored(comms) == [3, 3, 3]


def test_a_source_that_now_gives_another_graph_is_refused(comms, tmp_path):
    path = tmp_path / "edges.csv"
    frame(PATH).to_csv(path)
    ours = Graph.from_edges(comms, dd.read_csv(path))
    frame([(1, 2), (3, 4)]).to_csv(path)
    comms.recover()
    with pytest.raises(CommsError, match="had 3 vertices and 2 edges, but its source now gives 4"):
        graph.degrees(ours)
    assert stored(comms) == [0, 0]


@pytest.mark.parametrize("name", [int, "v{}".format], ids=["integers", "strings"])
@pytest.mark.parametrize(
    ("edges", "isolated"),
    [
        ([(1, 2, 1), (3, 4, 2.5)], 5),
        ([(1, 2, 2), (3, 4, 1)], 5),
        ([(1, 2, -1), (3, 4, -2)], 5),
        ([(2, 1, 1), (3, 4, 2)], 5),
        ([(1, 4, 1), (3, 2, 2)], 5),
        ([(1, 2, 1), (3, 9, 2)], 5),
        ([(1, 2, 1), (3, 4, 2)], 6),
    ],
)
def test_so_is_one_with_the_same_counts(comms, tmp_path, name, edges, isolated):
    def write(edges, isolated):
        rows = [(name(source), name(target), float(weight)) for source, target, weight in edges]
        frame(rows, ["src", "dst", "w"]).to_csv(tmp_path / "edges.csv")
        frame([[name(isolated)]], ["id"]).to_csv(tmp_path / "ids.csv")

    write([(1, 2, 1), (3, 4, 2)], 5)
    # With room for the files to grow.
    table, ids = (dd.read_csv(tmp_path / f, blocksize=None) for f in ("edges.csv", "ids.csv"))
    ours = Graph.from_edges(comms, table, weight="w", vertices=ids["id"])
    before = column(graph.degrees(ours), "degree")
    write(edges, isolated)
    comms.recover(comms.worker_addresses[:1])
    with pytest.raises(CommsError, match="source now gives other edges, weights or vertices"):
        graph.degrees(ours)
    assert stored(comms) == [0]
    write([(3, 4, 2), (1, 2, 1)], 5)
    assert column(graph.degrees(ours), "degree") == before


@pytest.mark.cluster
def test_a_selection_that_was_lost_with_a_worker_is_named():
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        with Comms(client, backend="tcp") as comms, client.as_current():
            ours = Graph.from_edges(comms, lazy(frame(PATH)))
            scores = graph.degrees(ours)
            ends = ours.subgraph(scores[scores["degree"] == 1]["vertex"])
            os.kill(pids(comms)[1], signal.SIGKILL)
            until(lambda: comms.status == "broken")
            comms.recover(comms.worker_addresses[:1])
            with pytest.raises(CommsError, match="compute that again"):
                ends.edges()
            assert column(graph.degrees(ours), "degree") == DEGREES


def test_views_need_no_workers_and_escape_names(comms):
    table = frame([(1, 2, 0.5)], ["src", "dst", "<b>"])
    ours = Graph.from_edges(comms, table, weight="<b>", directed=False, vertices=range(1500))
    assert repr(ours) == (
        "<Graph: 1,500 vertices, 1 edge, undirected, weighted by '<b>', int64 IDs, on a 2x1 grid>"
    )
    assert "1,500 vertices" in ours._repr_html_()
    assert ours._repr_html_().count(" stored edges</span>") == 2
    assert "&lt;b&gt;" in ours._repr_html_()
    assert "<b>" not in ours._repr_html_()
    comms.destroy()
    assert repr(ours).endswith("int64 IDs, its session is closed>")
    assert "stored edges" not in ours._repr_html_()
    ours.close()
    assert repr(ours).endswith("IDs, closed>")
