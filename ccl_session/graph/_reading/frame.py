"""From paths to a lazy frame of edges.

The files are read twice. A survey checks them and finds the one type of all IDs. The frame's
tasks then read them again whenever Dask needs them, and compare each block with its checksum.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa

from ccl_session.graph._reading import verdict
from ccl_session.graph._reading.files import find
from ccl_session.graph._reading.flaws import OpenQuote, Place
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.parts import Part, Report, describe, to_frame
from ccl_session.graph._reading.source import Source
from ccl_session.graph._reading.text import TextSource

BLOCK_BYTES = 1 << 24

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
_Surveyed = list[tuple[Part, list[Report]]]


@dataclass(frozen=True)
class EdgeFrame:
    """``edges`` has the columns src, dst and perhaps weight."""

    edges: dd.DataFrame
    directed: bool
    vertices: range | None


def edge_frame(
    path: Any, options: Options, on_workers: Map, workers: int, block_bytes: int = BLOCK_BYTES
) -> EdgeFrame:
    """``on_workers`` is a ``map``, and the only way in which this function touches the files."""

    def run(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        results = list(on_workers(partial(_attempt, function), items))
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def survey(sources: Sequence[Source]) -> list[_Surveyed]:
        parts = [
            [Part(s, share, block_bytes, options) for share in s.parts(workers, block_bytes)]
            for s in sources
        ]
        reports = iter(run(Part.survey, [part for of_file in parts for part in of_file]))
        return [[(part, next(reports)) for part in of_file] for of_file in parts]

    (paths,) = run(partial(find, _patterns(path)), [os.getcwd()])
    # Writers of many parts leave some empty.
    sources = [source for source in run(partial(describe, options=options), paths) if source]
    if not sources:
        raise Place(paths[0]).error("the file is empty")
    verdict.check_alike(sources)

    surveyed, files = survey(sources), []
    for index, source in enumerate(sources):
        if isinstance(source, TextSource) and _was_cut_within_quotes(surveyed[index]):
            (surveyed[index],) = survey([replace(source, multiline=True)])
        reports = (report for _, of_part in surveyed[index] for report in of_part)
        files.append(verdict.Findings.of(source, reports))
    verdict.check_comments(files, options)
    id_type = verdict.id_type(files, options)
    verdict.check_decimal_marks(files)

    fields = [("src", id_type), ("dst", id_type)]
    schema = pa.schema(fields + [("weight", pa.float64())] * sources[0].columns.has("weight"))
    readings = [
        _Reading(part, tuple(report.digest for report in reports))
        for of_file in surveyed
        for part, reports in of_file
    ]
    edges = dd.from_map(
        partial(_read, schema=schema),
        readings,
        meta=to_frame(schema.empty_table()),
        # Under the same keys, Dask would hand an earlier reading's failure to this one.
        label=f"read-edges-{uuid.uuid4().hex}",
        enforce_metadata=False,
    )
    declared = [s.declared.vertices for s in sources if s.declared.vertices is not None]
    return EdgeFrame(
        edges, verdict.is_directed(files, options), max(declared, key=len, default=None)
    )


@dataclass(frozen=True)
class _Reading:
    part: Part
    digests: tuple[int, ...]


def _read(reading: _Reading, schema: pa.Schema) -> pd.DataFrame:
    return reading.part.read(reading.digests, schema)


def _attempt(function: Callable[[Any], Any], item: Any) -> Any:
    """A bad file is no failure of the worker's, for it to log. Its error is raised in order."""
    try:
        return function(item)
    except (ValueError, OSError) as error:
        return error


def _was_cut_within_quotes(surveyed: _Surveyed) -> bool:
    flawed = [report for _, reports in surveyed for report in reports if report.flaw]
    return bool(flawed) and isinstance(min(flawed, key=lambda r: r.index).flaw, OpenQuote)


def _patterns(path: Any) -> list[str]:
    paths = list(path) if isinstance(path, list | tuple) else [path]
    for item in paths:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(
                f"path must be a path, a glob or a list of them, not {type(item).__name__}"
            )
    patterns = [os.fsdecode(item) for item in paths]
    if not patterns or not all(patterns):
        raise ValueError(f"path must name at least one file, and is {path!r}")
    return patterns
