"""Reading a graph from files, on the workers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Literal

from ccl_session import Comms
from ccl_session.graph import _inputs
from ccl_session.graph._graph import Duplicates, Graph
from ccl_session.graph._partition.edge_list import EdgeListSpec
from ccl_session.graph._proxy import GraphProxy
from ccl_session.graph._reading.frame import BLOCK_BYTES, edge_frame
from ccl_session.graph._reading.options import Options

__all__ = ["read_edges"]


def read_edges(
    comms: Comms,
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    directed: bool | None = None,
    source: str | int | None = None,
    target: str | int | None = None,
    weight: str | int | bool | None = None,
    duplicates: Duplicates = None,
    header: bool | None = None,
    sep: str | None = None,
    comment: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    id_type: type[int] | type[str] | None = None,
    skiprows: int | None = None,
    format: Literal["edgelist", "mtx", "parquet"] | None = None,
) -> Graph:
    """Build a graph from edge lists, CSV, Matrix Market or Parquet files.

    The format and any compression are detected from the content, never from the name. The workers
    read the files, so they must all be able to open them; the client need not. The graph's repr
    says how they were read.

    Parameters
    ----------
    comms : Comms
        A live session, whose ranks will hold the graph.
    path : str, path-like or sequence of these
        Files, folders, glob patterns or fsspec URLs.
    directed : bool, optional
        Whether edges have a direction. By default they do, unless the file says that they don't.
    source : str or int, optional
        The name of the column of sources in any letter case, or its number from 0. By default it
        is the column with a usual name such as "src", or else the first.
    target : str or int, optional
        The same for the targets. By default a column with a name such as "dst", or else the second.
    weight : str, int or bool, optional
        The name or number of the column of weights. True takes the column called "weight", or the
        only one left. By default only Matrix Market values are weights; False ignores them too.
    duplicates : {"sum", "count", "min", "max"}, optional
        How to combine the weights of a repeated edge. By default they must be equal. "count" makes
        the number of an edge's rows its weight.
    header : bool, optional
        Whether the table's first row is a header. By default this is detected.
    sep : str, optional
        The separator, one character; " " means any run of spaces and tabs. By default it is
        detected.
    comment : str, optional
        The characters that can begin a comment line, or "" for none. By default "#" and "%".
    decimal : {".", ","}, optional
        The weights' decimal mark. Giving it allows thousands separators. By default it is detected.
    encoding : str, optional
        A Python codec; a byte-order mark overrides it. By default UTF-8, UTF-16 and UTF-32 are
        detected. Other text is read as Windows-1252, with a warning.
    id_type : {int, str}, optional
        ``str`` keeps all IDs as text. ``int`` reads ``007`` as 7 and refuses words. By default the
        IDs are integers if all of them are written as integers.
    skiprows : int, optional
        The number of lines to skip at the top of each text file. By default titles are detected.
    format : {"edgelist", "mtx", "parquet"}, optional
        The files' format. "edgelist" covers CSV, and says that the rows are edges whatever else
        they look like. "mtx" also reads Matrix Market without its banner.

    Returns
    -------
    Graph
        The graph, partitioned over the session's ranks.

    Raises
    ------
    FileNotFoundError
        If ``path`` matches no file, or a worker cannot find one.
    TypeError
        If ``comms``, ``path`` or a column has the wrong type.
    ValueError
        If an argument is invalid, or a file is broken or ambiguous. The message then gives the
        file, the line and the cause.

    Warns
    -----
    UserWarning
        If a row was skipped, kept or decoded on a guess. The message gives the file, the line, the
        choice that was made and the argument that settles it.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from ccl_session import graph
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "roads.csv")
    ...     with path.open("w") as file:
    ...         for line in ["from,to,km", "Oslo,Bergen,463", "Oslo,Hamar,130"]:
    ...             print(line, file=file)
    ...     g = graph.read_edges(comms, path, weight="km", directed=False)
    >>> g.num_vertices, g.num_edges, g.weighted
    (3, 2, True)
    """
    _inputs.check_session(comms)
    _inputs.check_duplicates(duplicates)
    arguments = header, sep, comment, decimal, encoding, id_type, skiprows, format
    options = Options(directed, source, target, weight, *arguments)
    # Other workers are allowed so that a lost member cannot leave a task waiting for ever.
    submit = partial(comms.client.map, workers=comms.worker_addresses, allow_other_workers=True)
    submit = partial(submit, key="read-edges", pure=False)
    with comms.client.as_current():
        frame = edge_frame(path, options, submit, comms.client.gather, comms.size, BLOCK_BYTES)
    column, is_matrix = "weight" if "weight" in frame.meta else None, frame.vertices is not None
    spec = EdgeListSpec("src", "dst", column, frame.directed, duplicates, is_matrix)
    edges, vertices = _inputs.edge_columns(frame.loaded, spec), _inputs.vertex_list(frame.vertices)
    proxy = GraphProxy.from_frames(comms, spec, edges, vertices)
    proxy.set_files(frame.edges, frame.description)
    return Graph(proxy)
