"""The jobs that find a saved graph and build it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ccl_session import Comms, CommsError, Handle
from ccl_session._common.arrays import reusing_memory
from ccl_session.graph._partition.build import GraphInfo, build
from ccl_session.graph._partition.edge_list import EdgeListSpec
from ccl_session.graph._partition.ids import IdType
from ccl_session.graph._proxy import GraphProxy
from ccl_session.graph._storage.columns import from_column, id_type_of
from ccl_session.graph._storage.folders import Folder, Location
from ccl_session.graph._storage.manifest import Manifest, Part
from ccl_session.graph._storage.ranks import on_each_rank, on_first_rank


def load(comms: Comms, location: Location) -> GraphProxy:
    def find_graph() -> EdgeListSpec:
        spec: EdgeListSpec = comms.options(name="find-graph").run(_find, location)[0]
        return spec

    return GraphProxy(comms, comms.with_retries(find_graph), _Saved(location), True)


@dataclass(frozen=True)
class _Saved:
    """The latest save at a location. After a recovery, it may be a later one of this graph."""

    location: Location

    def build(self, comms: Comms, key: str, spec: EdgeListSpec, again: bool) -> GraphInfo:
        info: GraphInfo = comms.options(name="load-graph").run(_job, key, spec, self.location)[0]
        return info


def _spec_of(manifest: Manifest) -> EdgeListSpec:
    weight = "weight" if manifest.weighted else None
    return EdgeListSpec("src", "dst", weight, manifest.directed, None)


def _find(handle: Handle, location: Location) -> EdgeListSpec:
    return _spec_of(on_first_rank(handle.world, lambda: location.open().latest_save()[1]))


@reusing_memory()
def _job(handle: Handle, key: str, spec: EdgeListSpec, location: Location) -> GraphInfo:
    world = handle.world
    root = on_each_rank(world, location.open)
    name, manifest = on_first_rank(world, root.latest_save)
    folder = root / name if name else root
    if _spec_of(manifest) != spec:
        raise CommsError(f"another graph has since been saved to {root.url}; load it again")
    id_type = id_type_of(manifest.ids, manifest.dtype)

    def read(parts: list[Part], *columns: str) -> pd.DataFrame:
        groups = [(part, group) for part in parts for group in range(part.row_groups)]
        start, stop = (len(groups) * rank // world.size for rank in (world.rank, world.rank + 1))
        tables = [
            _read_groups(folder, part, [group for _, group in own], list(columns))
            for part, own in groupby(groups[start:stop], lambda pair: pair[0])
        ]
        return _as_frame(tables, columns, id_type, manifest.ids)

    edge_columns = ["src", "dst", "weight"] if manifest.weighted else ["src", "dst"]
    edges = on_each_rank(world, lambda: read(manifest.edges, *edge_columns))
    vertices = on_each_rank(world, lambda: read(manifest.vertices, "vertex")["vertex"])
    info = build(handle, key, spec, [edges], vertices, id_type, True)
    if (info.num_vertices, info.num_edges) != (manifest.num_vertices, manifest.num_edges):
        del handle.state[key]
        raise ValueError(
            f"{folder.url} is damaged: it has {info.num_vertices:,} vertices and "
            f"{info.num_edges:,} edges, not {manifest.num_vertices:,} and {manifest.num_edges:,}"
        )
    return info


def _read_groups(folder: Folder, part: Part, groups: list[int], columns: list[str]) -> pa.Table:
    folder.check(part)
    with folder.system.open(f"{folder.path}/{part.path}", "rb") as stream:
        try:
            file = pq.ParquetFile(stream, page_checksum_verification=True)
            return file.read_row_groups(groups, columns, use_threads=False).select(columns)
        except (pa.ArrowException, KeyError, OSError) as error:
            raise ValueError(
                f"{folder.url}/{part.path} is damaged or unreadable: {error}"
            ) from None


def _as_frame(
    tables: list[pa.Table], names: tuple[str, ...], id_type: IdType, form: str
) -> pd.DataFrame:
    if not tables:
        no_ids = id_type.convert(pd.Series([], dtype=object))
        return pd.DataFrame({name: [] if name == "weight" else no_ids for name in names})
    table = pa.concat_tables(tables)
    columns = {
        name: table[name].to_numpy()
        if name == "weight"
        else from_column(table[name], id_type, form).array
        for name in names
    }
    return pd.DataFrame(columns, copy=False)
