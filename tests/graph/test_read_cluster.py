"""``read_edges`` from the file to the graph, on worker processes."""

import gzip

import networkx as nx
import pytest

from ccl_session import Comms, SessionClosedError, graph
from ccl_session.graph._reading import files
from tests.graph.edge_files import save
from tests.helpers import until

pytestmark = pytest.mark.cluster


def distances(g, source):
    table = graph.sssp(g, source).compute()
    return dict(zip(table["vertex"], table["distance"], strict=True))


def test_files_that_only_the_workers_open(session, tmp_path, monkeypatch):
    def out_of_sight(path):
        raise AssertionError(f"the client looked at {path}")

    monkeypatch.setattr(files, "_locate", out_of_sight)
    save(tmp_path, "Roads\r\nFrom;To;km\r\nNA;007;0,5\r\nNA;007;1\r\n".encode("utf-16"), "a.csv")
    save(tmp_path, gzip.compress(b"km dst src\n2 7 007\n4 8 7\n"), "b.csv")
    with graph.read_edges(session(2, 2), tmp_path / "*.csv", weight="km", duplicates="sum") as g:
        assert (g.num_vertices, g.num_edges, g.directed) == (4, 3, True)
        assert distances(g, "NA") == {"NA": 0, "007": 1.5, "7": 3.5, "8": 7.5}


def test_the_client_is_told_how_a_file_was_read(session, tmp_path):
    path = save(tmp_path, "Calls\n\nFrom;To;<b>\nJosé;Bo;1\n#Al;Bo;2\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="(?s)line 4: .*encoding=.*line 5: .*comment=") as caught:
        g = graph.read_edges(session(2, 2), path, weight="<b>")
    assert [warning.filename for warning in caught] == [__file__]
    with g:
        assert repr(g).endswith(
            "grid; format: edge list; separator: ';'; header: line 3; "
            "columns: 'From', 'To', '<b>'; encoding: cp1252; lines skipped: 3>"
        )
        assert "&lt;b&gt;&#x27;; encoding: cp1252" in g._repr_html_()


def test_the_workers_keep_only_the_graph(client, session, tmp_path):
    tasks = client.cluster.scheduler.tasks
    with graph.read_edges(session(2, 2), save(tmp_path, "1,2\n2,3\n")):
        until(lambda: not any("read-edges" in str(key) for key in list(tasks)), seconds=20)


def test_a_general_matrix_that_is_symmetric_has_each_edge_once(session, tmp_path):
    path = save(tmp_path, b"%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 3\n2 1 3\n")
    with graph.read_edges(session(2, 2), path, directed=False, duplicates="sum") as g:
        assert g.edges().compute()["weight"].tolist() == [3]


def test_matrix_market_keeps_isolated_vertices(session, tmp_path):
    text = "%%MatrixMarket matrix coordinate real symmetric\n4 4 2\n2 1 0.5\n3 2 2\n"
    with graph.read_edges(session(2, 2), save(tmp_path, text)) as g:
        assert (g.num_vertices, g.num_edges, g.directed) == (4, 2, False)
        assert distances(g, 1) == {1: 0, 2: 0.5, 3: 2.5, 4: float("inf")}


def test_neo4j_s_edges_are_kept_apart_and_counted(session, tmp_path):
    path = save(tmp_path, ":START_ID(Person),role,:END_ID(Film)\n1,lead,1\n1,voice,1\n")
    with graph.read_edges(session(2, 2), path, duplicates="count") as g:
        assert distances(g, "Person:1") == {"Person:1": 0, "Film:1": 2}


def test_the_session_goes_on_after_a_bad_file(session, tmp_path):
    comms = session(2, 2)
    with pytest.raises(FileNotFoundError, match="no file matches"):
        graph.read_edges(comms, tmp_path / "absent")
    with pytest.raises(ValueError, match=r"edges\.txt, line 2: the target ID is empty"):
        graph.read_edges(comms, save(tmp_path, "1,2\n3,\n"))
    with graph.read_edges(comms, save(tmp_path, "src,dst\n")) as g:
        assert (g.num_vertices, g.num_edges) == (0, 0)


def test_wrong_arguments_are_named_before_any_file_is_read(client, session, tmp_path):
    absent = tmp_path / "absent"
    with pytest.raises(TypeError, match=r"comms must be a Comms, not distributed\.Client"):
        graph.read_edges(client, absent)
    with pytest.raises(SessionClosedError, match="has not started"):
        graph.read_edges(Comms(client), absent)
    with pytest.raises(ValueError, match="duplicates must be"):
        graph.read_edges(session(2, 2), absent, duplicates="mean")


def test_recovery_reads_the_file_again(client, tmp_path):
    path = tmp_path / "edges.txt"
    nx.write_edgelist(nx.path_graph(3), path)
    content = path.read_bytes()
    with Comms(client, backend="tcp", n_workers=2) as comms:
        g = graph.read_edges(comms, path)
        comms.recover()
        assert distances(g, 0) == {0: 0, 1: 1, 2: 2}
        path.write_bytes(content.replace(b"2", b"5"))
        comms.recover()
        with pytest.raises(ValueError, match=r"edges\.txt: the file has changed"):
            distances(g, 0)
        path.write_bytes(content)
        assert distances(graph.read_edges(comms, path), 0) == {0: 0, 1: 1, 2: 2}
