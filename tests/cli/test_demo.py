import re

import networkx as nx
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances

from ccl_session.cli.demo import _neighbor_edges


def printed_scores(output):
    table = output.partition("vertex  ")[2].partition("\n\n")[0].splitlines()[1:]
    return {vertex.strip(): float(score) for vertex, score in (r.rsplit(" ", 1) for r in table)}


def assert_shows_the_top(output, graph, count):
    expected = nx.pagerank(graph, tol=1e-14, max_iter=1000)
    best = sorted(expected, key=expected.get, reverse=True)[:count]
    scores = printed_scores(output)
    assert list(scores) == list(map(str, best))
    assert list(scores.values()) == pytest.approx([expected[v] for v in best], rel=1e-5)


def test_without_a_file_it_ranks_and_clusters_the_digits(command):
    result = command("demo")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "4 ranks in a 2x2 grid, backend tcp" in result.stdout
    edges = _neighbor_edges(load_digits().data)
    assert_shows_the_top(result.stdout, nx.DiGraph(edges.to_numpy().tolist()), 5)
    ours, theirs = re.findall(r"(?:this session|scikit-learn) +([\d.]+) +\d+\n", result.stdout)
    assert float(ours) == pytest.approx(float(theirs))
    for step in ("init", "load graph", "PageRank", "k-means"):
        assert re.search(rf"{step} +[\d.]+ s", result.stdout)
    assert "Communicators built on each rank: 3," in result.stdout


def test_the_digits_are_linked_to_their_nearest():
    points = load_digits().data[:200]
    edges, distances = _neighbor_edges(points), pairwise_distances(points)
    linked = distances[edges.src, edges.dst].reshape(200, 10)
    distances.sort()
    assert linked == pytest.approx(distances[:, 1:11])


@pytest.mark.parametrize("workers", [1, 3, 6])
def test_a_file_gives_networkx_s_values(command, tmp_path, workers):
    graph = nx.DiGraph(list(nx.les_miserables_graph().edges))
    path = tmp_path / "characters.csv"
    nx.to_pandas_edgelist(graph).to_csv(path, index=False)
    result = command("demo", path, workers=workers)
    assert "77 vertices, 254 directed edges" in result.stdout
    assert_shows_the_top(result.stdout, graph, 5)


def test_a_guess_is_shown_with_advice_that_names_no_missing_flag(command, tmp_path):
    (path := tmp_path / "edges.csv").write_text("source,target\na,b\n#c,d\n")
    result = command("demo", path, workers=1)
    assert "2 vertices, 1 directed edges" in result.stdout
    assert result.stderr == (
        f"Warning: {path}, line 3: '#c,d' was skipped as a comment, but could be an edge\n"
        "In Python, ccl_session.graph.read_edges takes comment= for such a file.\n"
    )


def test_control_codes_in_a_name_are_shown_not_obeyed(command, tmp_path):
    path = tmp_path / "edges.csv"
    path.write_text("source,target\na,\u202eb\nc,\u202eb\n", encoding="utf-8")
    result = command("demo", path, workers=1)
    assert next(iter(printed_scores(result.stdout))) == r"'\u202eb'"


@pytest.mark.gpu
def test_on_four_gpu_ranks(command):
    result = command("demo", "--share-gpu", backend="auto")
    assert result.exit_code == 0
    assert len(re.findall(r" cupy ", result.stdout)) == 4
    edges = _neighbor_edges(load_digits().data)
    assert_shows_the_top(result.stdout, nx.DiGraph(edges.to_numpy().tolist()), 5)
