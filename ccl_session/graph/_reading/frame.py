"""The client's side: from paths to a frame of edges, with the decisions that need all blocks."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import call, itemgetter
from typing import Any, NamedTuple

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa

from ccl_session._advice import AdviceText
from ccl_session._warnings import warn
from ccl_session.graph._reading.columns import id_spaces
from ccl_session.graph._reading.dialect import QuoteError
from ccl_session.graph._reading.errors import Guess, ParseError, message, shown
from ccl_session.graph._reading.files import find
from ccl_session.graph._reading.layout import Layout, describe
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.parts import PANDAS_TYPES, Part, Report

BLOCK_BYTES = 1 << 24
Map = Callable[..., Any]
_COMMENT_ADVICE = "comment='' if it is an edge", "comment='#%' if it is a comment"


class EdgeFrame(NamedTuple):
    """The edges in partitions, with the columns src, dst and perhaps weight."""

    #: Each gives a partition, from its task's result or else from the file.
    readers: Sequence[Callable[..., pd.DataFrame]]
    results: list[Any]
    meta: pd.DataFrame
    directed: bool
    vertices: range | None
    description: str

    @property
    def loaded(self) -> Any:
        """A Dask frame of the edges as the workers now hold them."""
        # Inside a task, a copy of a future would be kept by a scheduler in this process.
        results = [dask.delayed(result, traverse=False) for result in self.results]
        held = list(map(dask.delayed(call), self.readers, results))
        return dd.from_delayed(held, meta=self.meta, verify_meta=False)

    @property
    def edges(self) -> Any:
        """The same, read from the files whenever they are computed."""
        # Under the same keys, Dask would hand an earlier reading's failure to this one.
        label = f"read-edges-{uuid.uuid4().hex}"
        return dd.from_map(call, self.readers, meta=self.meta, label=label, enforce_metadata=False)


class Example(NamedTuple):
    place: str
    text: str

    def says(self, cause: str, *advice: str) -> AdviceText:
        return message(self.place, cause.replace("{}", self.text, 1), *advice)


class Summary:
    """The reports on one file, added up. Making it raises the file's first error."""

    def __init__(self, layout: Layout, reports: Sequence[Report]) -> None:
        path, unit = layout.path, "line" if layout.dialect else "row"
        self.layout, lines, self.rows = layout, layout.first_line, 0
        self.examples: dict[str, Example] = {}
        for report in sorted(reports, key=itemgetter(0)):
            if report.error:
                raise ValueError(report.error.message(path, lines, unit))
            for kind, (line, text) in report.evidence.items():
                example = Example(f"{path}, {unit} {lines + line + 1}", shown(text))
                self.examples.setdefault(kind, example)
            lines, self.rows = lines + report.lines, self.rows + report.rows
        if layout.matrix and layout.matrix.entries != self.rows:
            cause = f"the size line declares {layout.matrix.entries:,} entries, but the file has"
            raise ValueError(f"{path}, line {layout.first_line}: {cause} {self.rows:,}")
        if (counts := layout.counts.get(self.rows)) and not isinstance(counts, Guess):
            raise ValueError(counts.message(path))
        if layout.matrix:  # Its comments cannot be entries.
            self.examples.pop("row-like comment", None)
        self.guesses = [*layout.guesses, *filter(None, [counts])]
        above = layout.first_line - bool(layout.dialect and layout.header)
        self.skipped = above + sum(report.dropped for report in reports)

    def facts(self) -> dict[str, str]:
        layout, names, header = self.layout, self.layout.names, self.layout.header
        chosen = ", ".join(shown(names[at]) if names else str(at) for at in layout.columns.values())
        if not layout.dialect:
            return {"format": "Parquet", "columns": chosen}
        return {
            "format": "Matrix Market" if layout.matrix else "edge list",
            "separator": str(layout.dialect),
            "header": f"line {header.line + 1}" if header else "none",
            "columns": chosen,
            "encoding": layout.encoding or ("cp1252" if "cp1252" in self.examples else "utf-8"),
        }


def edge_frame(
    path: Any, options: Options, submit: Map, gather: Map, workers: int, block_bytes: int
) -> EdgeFrame:
    """Read the files in tasks. ``submit`` and ``gather`` are a client's ``map`` and ``gather``."""
    (paths,) = gather(submit(partial(find, _patterns(path)), [os.getcwd()]))
    layouts = gather(submit(partial(_try_describe, options=options), paths))
    if error := next((layout for layout in layouts if isinstance(layout, Exception)), None):
        raise error
    if not (layouts := list(filter(None, layouts))):  # Writers of many parts leave some empty.
        below = " below the skipped lines" if options.skiprows else ""
        raise ValueError(f"{paths[0]}: the file is empty{below}")
    _reconcile(layouts)

    def start(layout: Layout) -> tuple[list[Part], Any, Any]:
        parts = Part.all(layout, options, workers, block_bytes)
        results = submit(Part.read, parts)
        return parts, results, submit(itemgetter(0), results)

    files, tasks = [], list[Any]()
    for layout, (parts, results, pending) in zip(layouts, list(map(start, layouts)), strict=True):
        reports = gather(pending)
        if any(isinstance(report.error, QuoteError) for report in chain(*reports)):
            # Perhaps a block was cut within a quoted field.
            parts, results, pending = start(replace(layout, offset=None, multiline=True))
            reports = gather(pending)
        files.append(Summary(layout, list(chain(*reports))))
        tasks += zip(parts, ([r.checksum for r in some] for some in reports), results, strict=True)

    seen = {kind: example for file in reversed(files) for kind, example in file.examples.items()}
    _check_decimal_marks(files, seen)
    directed, id_type = _is_directed(files, seen, options), _id_type(seen, options)
    _report_guesses(files, seen, options)
    fields = [("src", id_type), ("dst", id_type), ("weight", pa.float64())]
    schema = pa.schema(fields[: 2 + ("weight" in layouts[0].columns)])
    sizes = [layout.matrix.vertices for layout in layouts if layout.matrix]
    frame = EdgeFrame(
        [partial(part.to_frame, checksums, schema) for part, checksums, _ in tasks],
        [result for _, _, result in tasks],
        schema.empty_table().to_pandas(types_mapper=PANDAS_TYPES.get),
        directed,
        range(1, max(sizes) + 1) if sizes else None,
        _description(files),
    )
    return _keep_id_spaces_apart(frame, [part.layout.id_spaces for part, _, _ in tasks])


def _keep_id_spaces_apart(frame: EdgeFrame, spaces: list[dict[str, str]]) -> EdgeFrame:
    """Prefix IDs with their Neo4j ID spaces, if vertices of two spaces would otherwise merge."""
    if len({space for by_role in spaces for space in by_role.values()}) < 2:
        return frame
    readers = [partial(_prefixed, *pair) for pair in zip(frame.readers, spaces, strict=True)]
    apart = frame._replace(readers=readers, meta=_prefixed(frame.meta.copy, {}))
    ids = [dd.concat([edges["src"], edges["dst"]]) for edges in (frame.loaded, apart.loaded)]
    distinct = [column.drop_duplicates(shuffle_method="tasks") for column in ids]
    merged, separate = dask.compute(*(column.count() for column in distinct))
    return frame if merged == separate else apart


def _prefixed(read: Map, spaces: dict[str, str], *result: Any) -> pd.DataFrame:
    edges = read(*result)
    for name, space in ("src", spaces.get("source")), ("dst", spaces.get("target")):
        edges[name] = (f"{space}:" if space else "") + edges[name].astype("string[pyarrow]")
    return edges


def _patterns(path: Any) -> list[str]:
    paths = list(path) if isinstance(path, list | tuple) else [path]
    if wrong := [type(item).__name__ for item in paths if not isinstance(item, str | os.PathLike)]:
        raise TypeError(f"path must be a path, a glob or a list of them, not {wrong[0]}")
    if not paths or not all(map(os.fsdecode, paths)):
        raise ValueError(f"path must name at least one file, and is {path!r}")
    return list(map(os.fsdecode, paths))


def _try_describe(path: str, options: Options) -> Layout | Exception | None:
    """Return any error, as a bad file is no failure of the worker's for it to log."""
    try:
        return describe(path, options)
    except ParseError as error:
        return ValueError(error.message(path))
    except (ValueError, OSError) as error:
        return error


def _reconcile(layouts: Sequence[Layout]) -> None:
    """Refuse files that cannot be parts of one graph, and set their Neo4j ID spaces."""
    first, headed = layouts[0], next((it for it in layouts if it.header and it.dialect), None)
    for layout in layouts:
        one = f"only one of this file and {first.path}"
        if ("weight" in layout.columns) != ("weight" in first.columns):
            raise ValueError(message(layout.path, f"{one} has weights", "weight=False"))
        if bool(layout.matrix) != bool(first.matrix):
            raise ValueError(f"{layout.path}: {one} is in Matrix Market form")
        if headed and not layout.header and not layout.columns.items() <= headed.columns.items():
            cause = f"it has no header, and {headed.path} has its columns in another order"
            raise ValueError(message(layout.path, cause, "source=", "and target= by number"))
        layout.id_spaces = id_spaces(layout.names or (headed or layout).names, layout.columns)


def _id_type(seen: dict[str, Example], options: Options) -> pa.DataType:
    text = seen.get("text") or (seen.get("unsigned") if "negative" in seen else None)
    odd = seen.get("odd")
    if options.id_type is int and (example := text or odd):
        raise ValueError(example.says("the ID {} is not a 64-bit integer like the others"))
    if options.id_type is str or text:
        return pa.large_string()
    if odd and ("integer" in seen or "E+" in odd.text):  # A spreadsheet rounds to 1.23457E+11.
        cause = "the ID {} looks like a damaged integer or a row of totals; mend it"
        raise ValueError(odd.says(cause, "id_type=str to read all IDs as text"))
    return pa.large_string() if odd else pa.uint64() if "unsigned" in seen else pa.int64()


def _check_decimal_marks(files: Sequence[Summary], seen: dict[str, Example]) -> None:
    for file in files:
        found = file.examples
        point, comma = (found.get(mark) or found.get(f"{mark} or thousands") for mark in ".,")
        possible = [mark for mark, other in (",.", ".,") if other not in found]
        advice = [f"decimal={mark!r} if that is the decimal mark" for mark in possible]
        if point and comma:
            cause = f"the weight {{}} has a comma, but {point.text} ({point.place}) has a point"
            raise ValueError(comma.says(cause, *advice))
        # Semicolons are the separator of the countries that write 1.234 for 1234.
        for mark, example in (",", comma), (".", str(file.layout.dialect) == "';'" and point):
            if example and mark not in seen:
                cause = "the weight {} could have a decimal mark or a thousands separator"
                raise ValueError(example.says(cause, *advice))


def _is_directed(files: Sequence[Summary], seen: dict[str, Example], options: Options) -> bool:
    claims = {file.layout.directed: file.layout.path for file in files}
    for directed, kind in (True, "directed"), (False, "undirected"):
        if kind in seen:
            claims[directed] = seen[kind].place
    if options.directed is None and True in claims and False in claims:
        cause = f"this says undirected, but {claims[True]} says directed"
        raise ValueError(message(claims[False], cause, "directed=True", "directed=False"))
    return False not in claims if options.directed is None else bool(options.directed)


def _report_guesses(files: Sequence[Summary], seen: dict[str, Example], options: Options) -> None:
    """Issue one warning, with a line for each kind of guess."""
    kinds: dict[Any, list[AdviceText]] = {}
    for file in files:
        for guess in file.guesses:
            kinds.setdefault(guess.args[2:], []).append(guess.message(file.layout.path))
    lines = [
        AdviceText(first, f" (and {len(others):,} more like it)" * bool(others))
        for first, *others in kinds.values()
    ]
    if example := seen.get("cp1252"):
        cause = "the text is not UTF-8, and was read as Windows-1252, which gives {}"
        advice = "encoding='cp1252' if that is right", "encoding= with the file's code page"
        lines.append(example.says(cause, *advice))
    if example := seen.get("header"):
        cause = "the row from {} was read as an edge, but repeats the header"
        lines.append(example.says(cause, "header=True if it is an edge, and delete it if not"))
    if (example := seen.get("row-like comment")) and options.comment is None:
        if "marked ID" in seen or not any(file.rows for file in files):
            raise ValueError(example.says("{} could be a comment or an edge", *_COMMENT_ADVICE))
        cause = "{} was skipped as a comment, but could be an edge"
        lines.append(example.says(cause, *_COMMENT_ADVICE))
    if lines:
        warn(AdviceText.lines(lines))


def _description(files: Sequence[Summary]) -> str:
    facts: dict[str, dict[str, None]] = {}
    for name, value in chain(*(file.facts().items() for file in files)):
        facts.setdefault(name, {})[value] = None
    skipped = f"lines skipped: {sum(file.skipped for file in files):,}"
    return "; ".join([*(f"{name}: {' or '.join(ways)}" for name, ways in facts.items()), skipped])
