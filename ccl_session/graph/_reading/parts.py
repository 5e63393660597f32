"""The workers' tasks: describing a file, surveying a part of it, and reading that part."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ccl_session.graph._reading.arrays import first_true, is_text
from ccl_session.graph._reading.files import CHANGED, File
from ccl_session.graph._reading.flaws import Flaw, Place, shown
from ccl_session.graph._reading.ids import convert_ids, survey_ids
from ccl_session.graph._reading.layout import describe_text
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.parquet import ParquetSource, is_parquet
from ccl_session.graph._reading.source import Block, Rows, Sign, Source
from ccl_session.graph._reading.weights import note_marks, read_weights

_ENDS = "source", "target"


def describe(path: str, options: Options) -> Source | None:
    """``None`` for an empty file."""
    try:
        file = File.at(path)
        return ParquetSource.of(file, options) if is_parquet(file) else describe_text(file, options)
    except Flaw as flaw:
        raise Place(path, flaw.line).error(flaw.cause) from None


@dataclass(frozen=True)
class Report:
    """What the client learns of a block: no edges, but at most one example for each sign."""

    index: int
    span: int = 0
    digest: int = 0
    rows: int = 0
    signs: dict[Sign, tuple[int, str]] = field(default_factory=dict)
    flaw: Flaw | None = None


@dataclass(frozen=True)
class Part:
    source: Source
    share: range
    block_bytes: int
    options: Options

    def _blocks(self) -> Iterator[Block]:
        return self.source.blocks(self.share, self.block_bytes)

    def survey(self) -> list[Report]:
        """Checks every row, and stops at the first flaw."""
        reports = []
        index = sys.maxsize
        try:
            for block in self._blocks():
                index = block.index
                rows = block.rows()
                self._check(rows)
                reports.append(Report(index, block.span, block.digest, len(rows), rows.signs))
                index = sys.maxsize  # A flaw between blocks is the whole file's.
        except Flaw as flaw:
            reports.append(Report(index, flaw=type(flaw)(flaw.cause, flaw.line)))
        return reports

    def _check(self, rows: Rows) -> None:
        vertices = self.source.declared.vertices
        id_type = self.options.id_type if vertices is None else int
        for role in _ENDS:
            survey_ids(rows, role, is_typed=self.source.sep is None, id_type=id_type)
        if vertices is not None:
            _check_indices(rows, vertices)
        if "weight" in rows.columns:
            read_weights(rows, self.options.decimal)
            if is_text(rows.columns["weight"]) and not self.options.decimal:
                note_marks(rows)
        if (kinds := rows.columns.get("direction")) is not None:
            is_undirected = pc.equal(pc.ascii_lower(kinds), "undirected")
            rows.note(Sign.UNDIRECTED, kinds, first_true(is_undirected))
            rows.note(Sign.DIRECTED, kinds, first_true(pc.invert(is_undirected)))

    def read(self, digests: tuple[int, ...], schema: pa.Schema) -> pd.DataFrame:
        """The edges, provided that the blocks are still those that were surveyed."""
        tables = []
        expected = iter(digests)
        try:
            for block in self._blocks():
                if block.digest != next(expected, None):
                    raise Flaw(CHANGED)
                tables += self._edges(block.rows(), schema)
            if next(expected, None) is not None:
                raise Flaw(CHANGED)
        except Flaw:  # The survey found none.
            raise Place(self.source.file.path).error(CHANGED) from None
        return to_frame(pa.concat_tables(tables or [schema.empty_table()]))

    def _edges(self, rows: Rows, schema: pa.Schema) -> list[pa.Table]:
        source, target = (convert_ids(rows.columns[role], schema.types[0]) for role in _ENDS)
        weights = [read_weights(rows, self.options.decimal)] if "weight" in rows.columns else []
        tables = [pa.table([source, target, *weights], schema=schema)]
        if sign := self.source.declared.mirror:
            weights = [pc.multiply(column, float(sign)) for column in weights]
            reverse = pa.table([target, source, *weights], schema=schema)
            tables.append(reverse.filter(pc.not_equal(source, target)))
        return tables


def _check_indices(rows: Rows, vertices: range) -> None:
    wanted = f"an integer from 1 to the declared size, {len(vertices):,}"
    for sign in Sign.TEXT, Sign.TOTAL, Sign.FRACTION, Sign.UNSIGNED:
        if sign in rows.signs:
            line, text = rows.signs[sign]
            raise Flaw(f"the index {shown(text)} is not {wanted}", line)
    for role in _ENDS:
        ids = convert_ids(rows.columns[role], pa.int64())
        if (row := first_true(pc.or_(pc.less(ids, 1), pc.greater(ids, len(vertices))))) >= 0:
            raise Flaw(f"the index {ids[row].as_py()} is not {wanted}", rows.line(row))


def to_frame(table: pa.Table) -> pd.DataFrame:
    strings = {pa.large_string(): pd.StringDtype("pyarrow")}
    return table.to_pandas(types_mapper=strings.get, use_threads=False)
