"""A saved graph comes back whole on any grid, and a save that fails harms nothing."""

import dataclasses
import datetime
import json
import uuid
from pathlib import Path

import fsspec
import networkx as nx
import pandas as pd
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ccl_session.graph import Graph
from ccl_session.graph._storage import saving
from ccl_session.graph._storage.manifest import Manifest
from tests.graph.samples import build, social, web
from tests.graph.test_ids import UUIDS, VALUES, Point
from tests.graph.test_queries import check_same, rows

pytestmark = pytest.mark.slow

SAVES = Path(__file__).parent / "saves"
OLD, NEW = [(1, 2), (2, 3)], [(4, 5)]


class ObjectStore(MemoryFileSystem):
    """Needs a key and cannot rename. After ``changes_left`` changes it refuses all further ones."""

    protocol = "objects"
    cachable = False
    changes_left = float("inf")

    def __init__(self, key=None):
        if key != "secret":
            raise PermissionError("wrong key")
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("objects://"))

    def _change(self):
        ObjectStore.changes_left -= 1
        if ObjectStore.changes_left < 0:
            raise ConnectionError("the store is gone")

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        if "w" in mode:
            file.write(b"{")  # What is left if the writing is cut short.
            self._change()
            file.seek(0)
        return file

    def rm_file(self, path):
        self._change()
        super().rm_file(path)

    def mv(self, *args, **options):
        raise AssertionError("an object store has no rename")


@pytest.fixture
def store(monkeypatch):
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    for name, value in ("store", {}), ("pseudo_dirs", [""]), ("changes_left", float("inf")):
        monkeypatch.setattr(ObjectStore, name, value)
    return {"path": "objects://bucket/graph", "storage_options": {"key": "secret"}}


def files_in(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())


def with_isolated(reference, vertex):
    reference.add_node(vertex)
    return reference


@pytest.mark.parametrize(
    ("reference", "before", "after", "backend"),
    [
        (web(), (2, 2), (1, 2), "tcp"),
        (social(), (1, 1), (2, 3), "tcp"),
        (with_isolated(nx.path_graph(UUIDS[:2]), UUIDS[3]), (2, 2), (1, 1), "tcp"),
        (nx.path_graph([*VALUES, UUIDS[0], 0.5, "\ud800", Point(1, 2.5)]), (1, 2), (2, 2), "tcp"),
        (nx.DiGraph(), (1, 2), (2, 2), "tcp"),
        pytest.param(nx.grid_2d_graph(3, 3), (2, 2), (2, 1), "tcp", marks=pytest.mark.cluster),
        pytest.param(web(), (2, 2), (1, 2), "gpu", marks=pytest.mark.gpu),
    ],
    ids=["strings", "integers", "UUIDs", "mixed", "empty", "tuples", "gpu"],
)
def test_a_save_loads_on_another_grid(
    session, tmp_path, monkeypatch, reference, before, after, backend
):
    monkeypatch.setattr(saving, "ROWS_PER_GROUP", 50)
    ours = Graph.from_networkx(session(*before, backend), reference)
    folder = ours.save(tmp_path / "a [b]::c")
    loaded = Graph.load(session(*after, backend), tmp_path / "a [b]::c")
    check_same(loaded, reference)
    assert loaded.vertices().dtype == ours.vertices().dtype
    assert pq.read_table(Path(folder, "vertices")).num_rows == len(reference)


@pytest.mark.parametrize(
    "dtype", ["int8", "UInt64", "int32[pyarrow]", "string", "string[python]", "utf8[pyarrow]"]
)
def test_other_tools_read_the_edges_and_ids_keep_their_type(session, tmp_path, monkeypatch, dtype):
    comms = session(1, 2)
    table = pd.DataFrame({"src": [1, 2], "dst": [2, 3]}).astype(dtype).assign(km=[0.1, 2])
    monkeypatch.chdir(tmp_path)
    folder = Graph.from_edges(comms, table, weight="km").save("roads")
    found = pd.read_parquet(f"{folder}/edges").sort_values("src")
    assert list(found) == ["src", "dst", "weight"]
    assert found.to_numpy(object).tolist() == table.to_numpy(object).tolist()
    assert Graph.load(comms, folder).vertices().dtype == table["src"].dtype


def test_a_save_that_stops_at_any_point_leaves_a_whole_graph(session, store):
    comms = session(1, 2)
    old, new = build(comms, OLD), build(comms, NEW)
    outcomes = []
    # A save writes five files, and removes the five of the save before.
    for changes in range(11):
        ObjectStore.changes_left = float("inf")
        old.save(**store)
        assert len(ObjectStore.store) == 5
        ObjectStore.changes_left = changes
        try:
            new.save(**store)
            outcomes.append(len(NEW))
        except ConnectionError:
            outcomes.append(len(OLD))
        assert Graph.load(comms, **store).num_edges == outcomes[-1]
    assert outcomes == [len(OLD)] * 5 + [len(NEW)] * 6
    assert not any(b"secret" in file.getvalue() for file in ObjectStore.store.values())
    with pytest.raises(PermissionError, match="wrong key"):
        Graph.load(comms, store["path"])


def test_a_first_save_that_stops_is_no_graph(session, store):
    comms = session(1, 2)
    with pytest.raises(FileNotFoundError, match="no saved graph in objects://bucket/graph"):
        Graph.load(comms, **store)
    ObjectStore.changes_left = 4
    with pytest.raises(ConnectionError):
        build(comms, OLD).save(**store)
    with pytest.raises(FileNotFoundError, match="no save in objects://bucket/graph is whole"):
        Graph.load(comms, **store)


def test_only_the_files_of_earlier_saves_are_removed(session, tmp_path):
    first = Path(build(session(2, 2), OLD).save(tmp_path)).name
    others = ["graph.json", "edges/part-00000.parquet", f"{first}/edges/mine.parquet", "save-1/x"]
    for name in others:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    new = build(session(1, 1), NEW)
    second, third = (Path(new.save(tmp_path)).name for _ in range(2))
    ours = ["graph.json", "edges/part-00000.parquet", "vertices/part-00000.parquet"]
    assert files_in(tmp_path) == sorted(others + [f"{third}/{name}" for name in ours])
    assert not (tmp_path / second).exists()
    assert rows(Graph.load(session(1, 2), tmp_path).edges()) == NEW


def test_what_cannot_be_saved_is_named(session, tmp_path):
    comms = session(1, 2)
    ours = build(comms, OLD)
    folder, before = ours.save(tmp_path), files_in(tmp_path)
    for vertex, words in (
        (datetime.date(2020, 2, 2), "datetime.date"),
        ((1, object()), r"\(1, <obj"),
    ):
        with pytest.raises(TypeError, match=f"cannot be saved, because vertex {words}"):
            Graph.from_networkx(comms, nx.path_graph([1, vertex])).save(tmp_path)
    for path, error, words in [
        (f"{folder}/graph.json", NotADirectoryError, "is a file"),
        (folder, ValueError, "save to the folder above it"),
        (None, TypeError, "path must be a string or a path"),
        ("", ValueError, "must not be empty"),
    ]:
        with pytest.raises(error, match=words):
            ours.save(path)
    assert files_in(tmp_path) == before


def test_damage_and_newer_formats_are_refused(session, tmp_path):
    comms = session(1, 1)
    ours = build(comms, [(i, i + 1) for i in range(500)])
    folder = Path(ours.save(tmp_path))
    part, manifest = folder / "edges/part-00000.parquet", folder / "graph.json"
    data, fields = part.read_bytes(), json.loads(manifest.read_text())

    def refused(error, words):
        with pytest.raises(error, match=words):
            Graph.load(comms, tmp_path)

    part.write_bytes(data[:-9])
    refused(ValueError, "part-00000.parquet is damaged: it has .* bytes")
    part.write_bytes(data[:500] + bytes([data[500] ^ 1]) + data[501:])
    refused(ValueError, "part-00000.parquet is damaged")
    part.write_bytes(data.replace(b"src", b"srd"))  # Only the footer has the names.
    refused(ValueError, "part-00000.parquet is damaged")
    part.unlink()
    refused(FileNotFoundError, "part-00000.parquet is not there")
    whole = Manifest.from_json(json.dumps(fields).encode(), "")
    for change in {"weighted": True}, {"directed": False}, {"dtype": "int8"}:
        manifest.write_text(json.dumps(fields | change))
        refused(ValueError, "manifest of .* is damaged: it has been changed")
    manifest.write_bytes(dataclasses.replace(whole, edges=[]).to_json())
    refused(ValueError, "has 501 vertices and 0 edges, not 501 and 500")
    manifest.write_text(json.dumps({"format": 1}))
    refused(ValueError, "manifest of .* is damaged")
    ours.save(tmp_path)
    (manifest,) = tmp_path.glob("*/graph.json")
    manifest.write_text(json.dumps({"format": 2}))
    refused(ValueError, "saved in format 2.*up to 1; upgrade")
    with pytest.raises(ValueError, match="saved in format 2"):
        ours.save(tmp_path)
    assert manifest.exists()


def reference_graphs():
    """What the saves under ``saves/format-1`` hold. Never write those again."""
    weighted = nx.DiGraph()
    weighted.add_weighted_edges_from([(-1, 2**53 + 1, 0.1), (2**53 + 1, -1, 2.0), (3, 3, -4.0)])
    return {
        "integer": with_isolated(weighted, 7),
        "string": with_isolated(nx.cycle_graph(["", "007", "größe"]), "NA"),
        "uuid": with_isolated(
            nx.path_graph([uuid.UUID(int=1), uuid.UUID(int=2**127)]), uuid.UUID(int=0)
        ),
        "json": nx.path_graph(
            [1, "1", 0.5, b"\0", (2**70, (None, uuid.UUID(int=5))), frozenset("ab")]
        ),
    }


@pytest.mark.parametrize("form", reference_graphs())
def test_saves_of_format_1_open_whole(session, form):
    check_same(Graph.load(session(2, 2), SAVES / "format-1" / form), reference_graphs()[form])
