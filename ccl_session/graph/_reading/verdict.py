"""The decisions that need the reports of all blocks of all files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading.flaws import Place, shown
from ccl_session.graph._reading.ids import why_no_integer
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.parts import Report
from ccl_session.graph._reading.source import Sign, Source


@dataclass(frozen=True)
class Example:
    place: Place
    text: str

    def __str__(self) -> str:
        return f"{shown(self.text)} ({self.place})"


Examples = dict[Sign, Example]


@dataclass(frozen=True)
class Findings:
    """A file's number of rows, and its first example of each sign."""

    source: Source
    rows: int
    examples: Examples

    @classmethod
    def of(cls, source: Source, reports: Iterable[Report]) -> Findings:
        """Raises the file's first flaw."""
        path, unit = source.file.path, "row" if source.sep is None else "line"
        start, rows = source.first_line, 0
        examples: Examples = {}
        for report in sorted(reports, key=lambda report: report.index):
            if flaw := report.flaw:
                line = None if flaw.line is None else start + flaw.line
                raise Place(path, line, unit).error(flaw.cause)
            for sign, (line, text) in report.signs.items():
                examples.setdefault(sign, Example(Place(path, start + line, unit), text))
            start += report.span
            rows += report.rows
        entries = source.declared.entries
        if entries is not None and entries != rows:
            raise Place(path, source.declared.size_line).error(
                f"the size line declares {entries:,} entries, but the file has {rows:,}"
            )
        return cls(source, rows, examples)


def _merged(files: Sequence[Findings]) -> Examples:
    return {sign: example for file in reversed(files) for sign, example in file.examples.items()}


def check_alike(sources: Sequence[Source]) -> None:
    """Refuses files that cannot be parts of one graph."""
    first = sources[0]
    headed = next((s for s in sources if s.columns.named and s.sep), None)
    for source in sources:
        place, other = Place(source.file.path), first.file.path
        if source.columns.has("weight") != first.columns.has("weight"):
            raise place.error(
                AdviceText(
                    f"only one of this file and {other} has weights",
                    Advice("; pass {}", "weight", False),
                )
            )
        if (source.declared.vertices is None) != (first.declared.vertices is None):
            raise place.error(f"only one of this file and {other} is in Matrix Market form")
        if headed and not source.columns.named:
            positions = dict(headed.columns.positions)
            if any(positions.get(role) != at for role, at in source.columns.positions):
                raise place.error(
                    AdviceText(
                        f"it has no header, and that of {headed.file.path} puts the columns in "
                        "another order",
                        Advice("; give {}", "source"),
                        Advice(" and {} by number", "target"),
                    )
                )


def id_type(files: Sequence[Findings], options: Options) -> pa.DataType:
    seen = _merged(files)
    if options.id_type is str:
        return pa.large_string()
    has_integers = Sign.INTEGER in seen or Sign.WHOLE_FLOAT in seen
    is_too_wide = Sign.NEGATIVE in seen and Sign.UNSIGNED in seen
    if options.id_type is int:
        for sign in Sign.TEXT, Sign.TOTAL, Sign.FRACTION:
            if example := seen.get(sign):
                raise example.place.error(f"the ID {shown(example.text)} is not a 64-bit integer")
        if is_too_wide:
            negative, unsigned = seen[Sign.NEGATIVE], seen[Sign.UNSIGNED]
            raise negative.place.error(
                f"no 64-bit integer type holds both the ID {shown(negative.text)} and {unsigned}"
            )
    if Sign.TEXT in seen or is_too_wide:
        return pa.large_string()
    if example := seen.get(Sign.TOTAL) or seen.get(Sign.FRACTION):
        if Sign.TOTAL in seen and has_integers:
            cause = f"{shown(example.text)} looks like a row of totals below integer IDs"
        elif has_integers or "E+" in example.text:
            cause = why_no_integer(example.text)
        else:
            return pa.large_string()
        advice = Advice(", or pass {}str to read all IDs as text", "id_type")
        raise example.place.error(AdviceText(f"{cause}; mend it", advice))
    return pa.uint64() if Sign.UNSIGNED in seen else pa.int64()


def check_comments(files: Sequence[Findings], options: Options) -> None:
    seen = _merged(files)
    comment, marked = seen.get(Sign.EDGE_LIKE_COMMENT), seen.get(Sign.MARKED_ID)
    if comment and options.comment is None and (marked or not any(file.rows for file in files)):
        like = f", like the ID {marked}" if marked else ""
        raise comment.place.error(
            AdviceText(
                f"{shown(comment.text)} could be a comment, or an edge whose ID begins with "
                f"{comment.text[0]!r}{like}",
                Advice("; pass {}", "comment", ""),
                Advice(" or {}", "comment", comment.text[0]),
            )
        )


def check_decimal_marks(files: Sequence[Findings]) -> None:
    anywhere = _merged(files)
    for file in files:
        seen = file.examples
        point = seen.get(Sign.POINT) or seen.get(Sign.POINT_OR_THOUSANDS)
        comma = seen.get(Sign.COMMA) or seen.get(Sign.COMMA_OR_THOUSANDS)
        if point and comma:
            raise comma.place.error(
                AdviceText(
                    f"the weight {shown(comma.text)} has a comma, but {point} has a point",
                    Advice(
                        "; if one of them separates thousands, name the other with {}", "decimal"
                    ),
                )
            )
        unsure = comma if Sign.COMMA not in anywhere else None
        # Semicolons are the separator of the countries that write 1.234 for 1234.
        if file.source.sep == ";" and Sign.POINT not in anywhere:
            unsure = unsure or point
        if unsure:
            raise unsure.place.error(
                AdviceText(
                    f"the weight {shown(unsure.text)} could have a decimal mark or a thousands "
                    "separator",
                    Advice("; say which with {}", "decimal", ","),
                    Advice(" or {}", "decimal", "."),
                )
            )


def is_directed(files: Sequence[Findings], options: Options) -> bool:
    if options.directed is not None:
        return bool(options.directed)
    claims: dict[bool, Place] = {}
    for file in files:
        if (declared := file.source.declared.directed) is not None:
            claims.setdefault(declared, Place(file.source.file.path))
        for directed, sign in (True, Sign.DIRECTED), (False, Sign.UNDIRECTED):
            if sign in file.examples:
                claims.setdefault(directed, file.examples[sign].place)
    if len(claims) > 1:
        raise claims[False].error(
            AdviceText(
                f"this says undirected, but {claims[True]} says directed",
                Advice("; choose with {}", "directed"),
            )
        )
    return next(iter(claims), True)
