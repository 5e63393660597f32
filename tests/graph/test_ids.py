"""UUIDs, tuples, several columns and any hashable objects are IDs, in arguments and in results."""

import datetime
import gc
import threading
from collections import namedtuple
from decimal import Decimal
from uuid import UUID

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ccl_session import graph
from ccl_session.graph import Graph
from ccl_session.graph._partition.encoding import decode_id, encode_id
from tests.graph.oracle import check_bfs, check_degrees, check_pagerank, column
from tests.graph.samples import frame
from tests.graph.test_queries import check_same

Point = namedtuple("Point", "x y")
UUIDS = [UUID(int=n) for n in (0, 255, 2**127, 2**128 - 1)]
VALUES = [1, "1", b"1", (1,), frozenset([1, "a"]), frozenset(), (), ((1, None), "a\0"), -(2**70)]


def objects():
    """Most equal their copies, and two only themselves."""
    day = datetime.date(2020, 2, 2)
    return [day, Point(1, 2), 2.0, 0.5, Decimal("0.1"), "a", object(), (1, object())]


def test_encodings_are_reversible_and_sort_as_their_values():
    integers = [-(2**70), -257, -256, -255, -1, 0, 1, 255, 256, 2**64]
    strings = ["", "\0", "\0\0", "\1", "a", "a\0", "ab", "é", "\ud800"]
    tuples = [(), *((a, b) for a in strings for b in integers), ("a",), ("a", 1, ())]
    for values in integers, strings, UUIDS, tuples:
        assert sorted(values, key=encode_id) == sorted(values)
    for value in [*integers, *tuples, *UUIDS, *VALUES, b"\0\xff", (0.1, -1e-300)]:
        found = decode_id(encode_id(value))
        assert (found, type(found)) == (value, type(value))
    assert len({encode_id((one,)) for one in (1, 1.0, True, np.int8(1), np.float32(1))}) == 1


@pytest.mark.parametrize(
    ("reference", "shape"),
    [
        (nx.grid_2d_graph(2, 2), (2, 3)),
        (nx.path_graph(VALUES, nx.DiGraph), (2, 2)),
        (nx.cycle_graph(UUIDS), (1, 1)),
        (nx.path_graph([-1, 2**63, 2**64]), (1, 2)),
        (nx.path_graph(objects()), (2, 2)),
        (nx.path_graph(["a", "b\udc80", "c"]), (1, 2)),
    ],
    ids=["tuples", "mixed", "UUIDs", "wide", "objects", "surrogates"],
)
def test_any_nodes_of_networkx(session, reference, shape):
    ours = Graph.from_networkx(session(*shape), reference)
    check_same(ours, reference)
    check_degrees(ours, reference)
    check_bfs(ours, reference)
    *_, before, last = reference
    check_pagerank(ours, reference, {before: 1, last: 3})
    assert {(v, type(v)) for v in ours.vertices().compute()} == {(v, type(v)) for v in reference}
    assert set(ours.neighbors(before).compute()["neighbor"]) == set(reference[before])
    check_same(ours.subgraph([before, last]), reference.subgraph([before, last]))
    assert set(map(frozenset, ours.edges().compute().to_numpy())) == set(
        map(frozenset, reference.edges)
    )
    with pytest.raises(ValueError, match=r"source vertex \(7, 'x'\) is not in the graph"):
        graph.bfs(ours, (7, "x"))
    with pytest.raises(ValueError, match="is not in the graph"):
        graph.bfs(ours, object())


@pytest.mark.cluster
def test_objects_come_back_from_other_processes_after_their_graph_is_gone(session):
    reference = nx.path_graph([*objects(), threading.Lock()])  # A lock cannot be pickled.
    ours = Graph.from_networkx(session(2, 2), reference)
    check_bfs(ours, reference)
    *others, first, _, last = reference
    assert graph.path_to(graph.bfs(ours, first), last) == list(reference)[-3:]
    pairs = pd.DataFrame({"first": [first], "second": [last]})
    assert graph.jaccard(ours, pairs).compute().to_numpy().tolist() == [[first, last, 0.5]]
    halves = [set(others), set(reference) - set(others)]
    expected = nx.community.modularity(reference, halves)
    assert graph.modularity(ours, halves) == pytest.approx(expected)
    part = ours.subgraph(ours.vertices())
    result = graph.degrees(part)[["vertex", "degree"]]
    del ours, part
    gc.collect()
    assert column(result, "degree") == dict(reference.degree)


@pytest.mark.parametrize("arrow", [False, True])
def test_columns_of_uuids(session, arrow):
    table = pd.DataFrame({"src": UUIDS[:2], "dst": UUIDS[1:3]})
    if arrow:
        if not hasattr(pa, "uuid"):
            pytest.skip("this version of Arrow has no UUID type")
        sources = pa.array([value.bytes for value in UUIDS[:2]], pa.uuid())
        table["src"] = pd.arrays.ArrowExtensionArray(sources)
    ours = Graph.from_edges(session(2, 2), table, vertices=UUIDS[3:])
    found = column(graph.bfs(ours, UUIDS[0]), "predecessor")
    assert found == dict(zip(UUIDS, [None, *UUIDS[:2], None], strict=True))


def test_several_columns_are_tuples(session):
    comms = session(2, 2)
    table = pd.DataFrame({"land": ["no", "se", "no"], "a": [1, 1, 2], "b": [2, 2, 10], "km": 1.5})
    table["land"] = table["land"].astype("category")
    options = {"source": ["land", "a"], "target": ["land", "b"], "weight": "km"}
    ours = Graph.from_edges(comms, table, vertices=[("dk", 1)], **options)
    edges = [((land, a), (land, b), km) for land, a, b, km in table.itertuples(index=False)]
    reference = nx.DiGraph()
    reference.add_weighted_edges_from(edges)
    check_same(Graph.from_edges(comms, frame(edges), weight="weight"), reference)
    reference.add_node(("dk", 1))
    check_same(ours, reference)
    assert list(ours.to_networkx()) == sorted(reference)
    assert column(graph.sssp(ours, ("no", 1)), "distance")["no", 10] == 3
    restart = pd.Series([1.0], pd.MultiIndex.from_tuples([("dk", 1)]))
    assert column(graph.pagerank(ours, personalization=restart), "pagerank")["dk", 1] > 0.99
    assert ours.subgraph(restart.index).num_vertices == 1
    check_same(ours.subgraph(ours.vertices()), reference)
    assert Graph.from_edges(comms, table[:0], **options).num_vertices == 0

    for changes, more, error, words in [
        ({"a": [1, None, 2]}, {}, ValueError, "null vertex ID in column 'a'"),
        ({"b": pd.Timestamp(0)}, {}, TypeError, "in column 'b', Timestamp"),
        ({"b": [1.5, 2, -(2.0**53)]}, {}, ValueError, r"column 'b' has floats of 2\*\*53 or more"),
        ({"b": np.float32(2**24)}, {}, ValueError, r"2\*\*24 or more, which may be rounded"),
        ({"km": [1, np.nan, 1]}, {}, ValueError, r"edge \(\('se', 1\), \('se', 2\)\) has weight"),
        ({}, {"target": "b"}, ValueError, "equally long lists"),
        ({}, {"target": ["land", "c"]}, ValueError, "no column 'c' for target"),
        ({}, {"vertices": [1]}, ValueError, "tuples of 2 values, not 1"),
    ]:
        with pytest.raises(error, match=words):
            Graph.from_edges(comms, table.assign(**changes), **options | more)
    for edge, words in [
        (((1, 2), "(1, 2)"), "tuples in column 'src' and strings in column 'dst'"),
        (((1, 2), (1, [2])), "cannot be used: unhashable type"),
    ]:
        with pytest.raises(TypeError, match=words):
            Graph.from_edges(comms, frame([edge]))


@pytest.mark.parametrize("nodes", [[-2.5, -1.5, 1, 1.5, 2], [(0, 0.5), (0, 1), (1, -0.5)]])
def test_floats_come_to_the_client_in_ascending_order(session, nodes):
    reference = nx.path_graph(nodes)
    ours = Graph.from_networkx(session(1, 2), reference)
    assert list(ours.to_networkx()) == nodes
    assert (ours.to_scipy().toarray() == nx.to_numpy_array(reference)).all()


@pytest.mark.parametrize("missing", [np.nan, pd.NA, pd.NaT], ids=str)
def test_a_node_that_results_would_show_as_missing_is_refused(session, missing):
    reference = nx.empty_graph([0, missing])
    with pytest.raises(ValueError, match="a node is NaN or NA"):
        Graph.from_networkx(session(1, 2), reference)
