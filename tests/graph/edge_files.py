"""Reads files as ``read_edges`` does, up to the frame and without a cluster."""

import warnings

from ccl_session.graph._reading.frame import BLOCK_BYTES, edge_frame
from ccl_session.graph._reading.options import Options


def save(folder, content, name="edges.txt"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _run_here(function, items):
    return list(map(function, items))


def load(path, block_bytes=BLOCK_BYTES, **options):
    return edge_frame(path, Options(**options), _run_here, list, 3, block_bytes)


def rows_of(frame):
    """The edges, sorted. Both readings must agree, and have the declared types."""
    rows = []
    for reader, result in zip(frame.readers, frame.results, strict=True):
        edges = reader()
        assert edges.equals(reader(result))
        assert edges.dtypes.equals(frame.meta.dtypes)
        rows += zip(*(edges[name].tolist() for name in edges), strict=True)
    return sorted(rows)


def read(folder, content, **options):
    return rows_of(load(save(folder, content), **options))


def read_with_warnings(folder, content, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        edges = read(folder, content, **options)
    return edges, [str(warning.message) for warning in caught]
