"""Weights, with a decimal point or a decimal comma."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading.arrays import first_true, is_text, matching
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.source import Rows, Sign

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_GAPS = r"' \x{a0}\x{202f}"
_MARKS = {".": (Sign.POINT, Sign.POINT_OR_THOUSANDS), ",": (Sign.COMMA, Sign.COMMA_OR_THOUSANDS)}


def read_weights(rows: Rows, decimal: str | None) -> pa.Array:
    """Without ``decimal``, either mark is taken for one, and ``note_marks`` must bear that out."""
    given = weights = rows.columns["weight"]
    if (row := first_true(given.is_null())) >= 0:
        raise Flaw("the weight is null", rows.line(row))
    if is_text(given):
        weights = _parse(rows, decimal)
    if (row := first_true(pc.invert(pc.is_finite(weights)))) >= 0:
        kind = "NaN" if pc.is_nan(weights)[row].as_py() else "infinite"
        raise Flaw(f"the weight {shown(given[row].as_py())} is {kind}", rows.line(row))
    return weights


def _parse(rows: Rows, decimal: str | None) -> pa.Array:
    given = texts = rows.columns["weight"]
    if decimal != ",":
        try:
            return given.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    if decimal:
        ungrouped = pc.replace_substring_regex(texts, _separators(decimal), "")
        texts = pc.if_else(matching(texts, _grouped(decimal)), ungrouped, texts)
    if decimal == ",":
        texts = pc.replace_substring(texts, ".", "?")
    if decimal != ".":
        texts = pc.replace_substring(texts, ",", ".")
    try:
        return texts.cast(pa.float64())
    except pa.ArrowInvalid:
        # A typeset minus, and Fortran's exponent.
        texts = pc.replace_substring_regex(pc.replace_substring(texts, "\u2212", "-"), "[dD]", "e")
    if (row := first_true(pc.invert(matching(texts, _NUMBER)))) < 0:
        return texts.cast(pa.float64())
    text = given[row].as_py()
    cause = f"the weight {shown(text)} is not a number" if text else "the weight is empty"
    if decimal:
        cause += f" (with {decimal=})"
    else:
        for mark in _MARKS:
            if matching(given[row : row + 1], _grouped(mark))[0].as_py():
                advice = Advice("; to allow its thousands separators, pass {}", "decimal", mark)
                cause = AdviceText(cause, advice)
                break
    raise Flaw(cause, rows.line(row))


def _separators(decimal: str) -> str:
    return f"[{'.' if decimal == ',' else ','}{_GAPS}]"


def _grouped(decimal: str) -> str:
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:{_separators(decimal)}[0-9]{{3}})+(?:[{decimal}][0-9]*)?"


def note_marks(rows: Rows) -> None:
    """Notes which decimal marks occur, and whether ``1,234`` might be over a thousand."""
    texts = rows.columns["weight"]
    for mark, (sure, unsure) in _MARKS.items():
        for some in texts[:100], texts:
            has_mark = pc.match_substring(some, mark)
            if not has_mark.true_count:
                continue
            is_unsure = matching(some, rf"[-+]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}")
            rows.note(unsure, texts, first_true(is_unsure))
            rows.note(sure, texts, first_true(pc.and_not(has_mark, is_unsure)))
            if sure in rows.signs:
                break
