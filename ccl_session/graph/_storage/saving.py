"""The job that writes a graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from ccl_session import progress
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._proxy import GraphProxy
from ccl_session.graph._queries import EdgeRows, edge_rows
from ccl_session.graph._storage.columns import choose_form, dtype_name, to_column
from ccl_session.graph._storage.folders import MANIFEST, Folder, Location, part_path
from ccl_session.graph._storage.manifest import Manifest, Part
from ccl_session.graph._storage.ranks import on_each_rank, on_first_rank

# Loading shares out whole row groups.
ROWS_PER_GROUP = 2**18
_STAGES = 3


def save(proxy: GraphProxy, location: Location) -> str:
    """Write a new save, and return the URL of its folder."""
    return location.url_of(proxy.run_job("save-graph", _job, location, proxy.info.num_edges)[0])


def _job(graph: LocalGraph, location: Location, num_edges: int) -> str:
    world, partition, handle = graph.world, graph.partition, graph.grid.handle
    id_type = partition.id_type
    forms = world.allgather_object(on_each_rank(world, lambda: choose_form(id_type, partition.ids)))
    form = "json" if "json" in forms else forms[0]
    root = on_each_rank(world, location.open)
    name = on_first_rank(world, root.name_new_save)
    folder, rows = root / name, edge_rows(graph)
    progress(handle, 1, _STAGES)

    def write() -> tuple[Part, Part]:
        vertices = pa.table({"vertex": to_column(partition.ids, id_type, form)})
        edges = _edge_tables(rows, to_column(rows.ids, id_type, form))
        return (
            _write(folder, part_path("vertices", world.rank), [vertices]),
            _write(folder, part_path("edges", world.rank), edges),
        )

    def commit(parts: list[tuple[Part, Part]]) -> None:
        vertices, edges = map(list, zip(*parts, strict=True))
        folder.system.invalidate_cache()
        for part in vertices + edges:
            folder.check(part)
        facts = partition.directed, rows.weights is not None, partition.num_vertices, num_edges
        with folder.create(MANIFEST) as file:
            file.write(Manifest(*facts, form, dtype_name(id_type.dtype), vertices, edges).to_json())

    try:
        parts = world.allgather_object(on_each_rank(world, write))
        progress(handle, 2, _STAGES)
        on_first_rank(world, lambda: commit(parts))
    except Exception:
        if world.rank == 0:  # It has not yet touched the earlier saves.
            with suppress(Exception):
                folder.remove_save()
        raise
    if world.rank == 0:
        _remove_earlier_saves(root, name)
    progress(handle, _STAGES, _STAGES)
    return name


def _edge_tables(rows: EdgeRows, ids: pa.Array) -> Iterator[pa.Table]:
    for start in range(0, max(len(rows.sources), 1), ROWS_PER_GROUP):
        group = slice(start, start + ROWS_PER_GROUP)
        columns = {"src": ids.take(rows.sources[group]), "dst": ids.take(rows.targets[group])}
        yield pa.table(
            columns if rows.weights is None else columns | {"weight": rows.weights[group]}
        )


def _write(folder: Folder, path: str, tables: Iterable[pa.Table]) -> Part:
    first = next(tables := iter(tables))
    rows = groups = 0
    with folder.create(path) as file:
        with pq.ParquetWriter(file, first.schema, write_page_checksum=True) as writer:
            for table in chain([first], tables):
                if len(table):
                    writer.write_table(table, ROWS_PER_GROUP)
                    rows, groups = (
                        rows + len(table),
                        groups + math.ceil(len(table) / ROWS_PER_GROUP),
                    )
        size = file.tell()
    return Part(path, size, rows, groups)


def _remove_earlier_saves(root: Folder, name: str) -> None:
    """Do so if it is allowed. They do no harm, and the next save tries again."""
    with suppress(Exception):  # File systems have their own types of error.
        saves = root.saves()
        for earlier in saves[: saves.index(name)] if name in saves else ():
            (root / earlier).remove_save()
