"""Vertex IDs: what a block's look like, and their conversion once all blocks have told."""

from __future__ import annotations

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccl_session.graph._reading.arrays import first_true, is_text, matching, to_mask
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.source import Rows, Sign

_INT64, _UINT64 = np.iinfo(np.int64), np.iinfo(np.uint64)
# Only this spelling comes back from an integer as it was given.
_INTEGER = "0|-?[1-9][0-9]*"
_PADDED_INTEGER = r"\A(?:\+|(-))?0*([1-9][0-9]*)\z"
_EXPONENT = r"-?[0-9](?:[.,][0-9]+)?[eE][-+][0-9]{2}"
# 1.000 may be a thousand.
_WHOLE_FLOAT = rf"(?:{_INTEGER})[.,](?:00?|0000+)|{_EXPONENT}"
_FRACTION = (
    rf"(?:{_INTEGER}|-0)[.,][0-9]+|{_EXPONENT}"
    r"|-?[1-9][0-9]{0,2}(?:[.,' \x{a0}\x{202f}][0-9]{3}){1,2}"
)
# How a spreadsheet shows, and then saves, an integer of twelve or more digits.
_ROUNDED = r"-?[0-9](?:[.,][0-9]{1,5})?E\+(?:1[1-9]|[2-9][0-9])"
_TOTAL = r"(?i:(?:grand )?totals?|sum):?|\([0-9]+|rows\)?"


def survey_ids(rows: Rows, role: str, *, is_typed: bool, id_type: type | None) -> None:
    """Notes the signs of one end's IDs. Strings of an ``is_typed`` file are meant as strings."""
    ids = rows.columns[role]
    is_missing = pc.is_null(ids, nan_is_null=True)
    if is_text(ids):
        is_missing = pc.or_kleene(is_missing, pc.equal(ids, ""))
    if (row := first_true(is_missing)) >= 0:
        kind = "empty" if ids[row].as_py() == "" else "null"
        raise Flaw(f"the {role} ID is {kind}", rows.line(row))
    if not len(ids):
        return
    if pa.types.is_floating(ids.type):
        _check_floats(rows, role)
    if not is_text(ids):
        _note_range(rows, ids, ids)
    elif id_type is str or (is_typed and id_type is None):
        rows.note(Sign.TEXT, ids, 0)
    else:
        _survey_spellings(rows, _unpadded(ids) if id_type is int else ids)


def _check_floats(rows: Rows, role: str) -> None:
    ids = rows.columns[role]
    exact = 2.0 ** (24 if ids.type == pa.float32() else 53)
    is_wrong = pc.or_(pc.not_equal(pc.floor(ids), ids), pc.greater_equal(pc.abs(ids), exact))
    if (row := first_true(is_wrong)) >= 0:
        raise Flaw(
            f"the {role} ID {ids[row].as_py()} is a float that stands for no one integer",
            rows.line(row),
        )


def _note_range(rows: Rows, ids: pa.Array, numbers: pa.Array) -> None:
    """``numbers`` has the values of ``ids``, and nulls for those that are no integers."""
    extremes = pc.min_max(numbers)
    low, high = extremes["min"], extremes["max"]
    rows.note(Sign.INTEGER, ids, first_true(numbers.is_valid()))
    if low.as_py() < 0:
        rows.note(Sign.NEGATIVE, ids, pc.index(numbers, low).as_py())
    if high.as_py() > _INT64.max:
        rows.note(Sign.UNSIGNED, ids, pc.index(numbers, high).as_py())


def _survey_spellings(rows: Rows, ids: pa.Array) -> None:
    is_integer = matching(ids, _INTEGER)
    others = np.flatnonzero(~to_mask(is_integer))
    # One word makes text of all IDs, and most often the first few show one.
    for some in others[:8], others:
        words = some[~to_mask(matching(ids.take(some), f"{_FRACTION}|{_TOTAL}"))]
        if len(words):
            rows.note(Sign.TEXT, ids, int(words[0]))
            return
    if len(others):
        rows.note(Sign.TOTAL, ids, first_true(matching(ids, _TOTAL)))
        is_whole = _are_whole_floats(ids)
        rows.note(Sign.WHOLE_FLOAT, ids, first_true(is_whole))
        rows.note(Sign.FRACTION, ids, first_true(pc.and_not(matching(ids, _FRACTION), is_whole)))
        rows.note(Sign.NEGATIVE, ids, first_true(pc.starts_with(ids, "-")))
    if is_integer.true_count:
        integers = pc.if_else(is_integer, ids, None) if len(others) else ids
        for kind in pa.int64(), pa.uint64():
            try:
                return _note_range(rows, ids, integers.cast(kind))
            except pa.ArrowInvalid:
                continue
        _note_widest(rows, integers)


def _note_widest(rows: Rows, integers: pa.Array) -> None:
    """For integers that no one 64-bit type holds."""
    rows.note(Sign.NEGATIVE, integers, first_true(pc.starts_with(integers, "-")))
    for row in np.flatnonzero(to_mask(pc.greater(pc.binary_length(integers), 18).fill_null(False))):
        value = Decimal(integers[row].as_py())
        if not _INT64.min <= value <= _UINT64.max:
            return rows.note(Sign.TEXT, integers, int(row))
        if value > _INT64.max:
            rows.note(Sign.UNSIGNED, integers, int(row))


def _are_whole_floats(ids: pa.Array) -> pa.Array:
    values = _floats(ids, pc.and_not(matching(ids, _WHOLE_FLOAT), matching(ids, _ROUNDED)))
    is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
    return is_whole.fill_null(False)


def _floats(ids: pa.Array, where: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.if_else(where, ids, None), ",", ".").cast(pa.float64())


def _unpadded(ids: pa.Array) -> pa.Array:
    ids = pc.replace_substring_regex(ids, r"\A[-+]?0+\z", "0")
    return pc.replace_substring_regex(ids, _PADDED_INTEGER, r"\1\2")


def convert_ids(ids: pa.Array, kind: pa.DataType) -> pa.Array:
    """``kind`` is known to suit every ID."""
    if pa.types.is_floating(ids.type):
        ids = ids.cast(pa.int64())
    try:
        return ids.cast(kind)
    except pa.ArrowInvalid:
        ids = _unpadded(ids)
        is_integer = matching(ids, _INTEGER)
        integers = pc.if_else(is_integer, ids, None).cast(kind)
        return pc.coalesce(integers, _floats(ids, pc.invert(is_integer)).cast(kind))


def why_no_integer(text: str) -> str:
    if matching(pa.array([text]), _ROUNDED)[0].as_py():
        return f"the ID {shown(text)} looks like an integer whose last digits a spreadsheet dropped"
    return f"the ID {shown(text)} is a number, but not plainly an integer like the others"
