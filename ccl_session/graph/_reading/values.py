"""From a block's columns to vertex IDs and weights."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccl_session.graph._reading.errors import ParseError, shown

#: Only this spelling comes back from an integer as it was given.
_INTEGER = "0|-?[1-9][0-9]*"
_EXPONENT = r"-?[0-9](?:[.,][0-9]+)?[eE][-+][0-9]{2}"
#: Not 1.000, which may be a thousand.
_WHOLE_FLOAT = rf"(?:{_INTEGER})[.,](?:00?|0000+)|{_EXPONENT}"
#: How a spreadsheet shows, and then saves, an integer of twelve or more digits.
ROUNDED = r"-?[0-9](?:[.,][0-9]{1,5})?E\+(?:1[1-9]|[2-9][0-9])"
_GAPS = "' \xa0\u202f"
#: Beside integers these suggest damage: fractions, grouped digits, and a row of totals.
_ODD = (
    rf"(?:{_INTEGER}|-0)[.,][0-9]+|{_EXPONENT}|-?[1-9][0-9]{{0,2}}(?:[.,{_GAPS}][0-9]{{3}}){{1,2}}"
    r"|(?i:(?:grand )?totals?|sum):?|\([0-9]+|rows\)?"
)
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:[-+]?(?:nan|inf|infinity))"
#: It holds every int64 and every uint64.
_WIDE = pa.decimal128(38)


class Block:
    """Some lines of a file, as a column for each role. Lines are counted within the block."""

    def __init__(self, table: pa.Table) -> None:
        self.columns = dict(zip(table.schema.names, table.columns, strict=True))
        self.length = len(table)
        #: The line of each row.
        self.lines: Any = range(len(table))
        #: The line and text of the first value of each kind that bears on how all blocks are read.
        self.evidence: dict[str, tuple[int, str]] = {}
        #: The number of comments, empty rows and repeated headers.
        self.dropped = 0

    def note(self, kind: str, values: pa.Array, mask: pa.Array) -> None:
        if any_of(mask):
            row = pc.index(mask, True).as_py()
            example = int(self.lines[row]), str(values[row])[:100]
            self.evidence[kind] = min(example, self.evidence.get(kind, example))

    def refuse(self, mask: pa.Array, values: pa.Array, cause: str, *advice: str) -> None:
        """Raise an error for the first marked row. ``{}`` in the cause stands for its value."""
        if any_of(mask):
            row = pc.index(mask, True).as_py()
            text = shown(values[row]) if is_text(values) else values[row]
            raise ParseError(cause.replace("{}", str(text), 1), int(self.lines[row]), *advice)

    def drop(self, mask: pa.Array) -> None:
        if any_of(mask):
            kept = np.flatnonzero(pc.invert(mask))
            self.columns = {role: column.take(kept) for role, column in self.columns.items()}
            self.lines = np.asarray(self.lines)[kept]
            self.dropped += len(mask) - len(kept)


def any_of(mask: pa.Array) -> bool:
    return bool(pc.any(mask).as_py())


def all_match(texts: pa.Array, pattern: str) -> bool:
    return not any_of(pc.invert(matching(texts, pattern)))


def is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string())


def matching(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, rf"\A(?:{pattern})\z")


def read_ids(block: Block, role: str, id_type: type | None) -> pa.Array:
    """Check one end's IDs and note their kinds. They become integers only if that loses nothing."""
    ids = block.columns[role]
    block.refuse(pc.is_null(ids, nan_is_null=True), ids, f"the {role} ID is null")
    if pa.types.is_floating(ids.type):
        limit = 2.0 ** (24 if ids.type == pa.float32() else 53)
        is_wrong = pc.or_(pc.not_equal(pc.floor(ids), ids), pc.greater_equal(pc.abs(ids), limit))
        block.refuse(is_wrong, ids, f"the {role} ID {{}} is a float that stands for no one integer")
        ids = ids.cast(pa.int64())
    if is_text(ids):
        block.refuse(pc.equal(ids, ""), ids, f"the {role} ID is empty")
        # One word makes text of all IDs, and most often the first is one.
        if id_type is str or not all_match(ids[:1], f"[-+]?[0-9]+|{_ODD}"):
            block.note("text", ids, ids.is_valid())
            return ids
        with suppress(pa.ArrowInvalid):
            numbers = ids.cast(pa.int64())
            # Arrow also reads 007, -0 and 0x1F, whose first characters all sort before "1".
            if all(all_match(_sorting_before_one(chunk), _INTEGER) for chunk in ids.chunks):
                ids = numbers
    numbers = to_integers(ids, id_type)
    if numbers.null_count:
        others = pc.if_else(numbers.is_null(), ids, None)
        is_odd = matching(others, _ODD)
        block.note("odd", ids, is_odd)
        block.note("text", ids, pc.invert(is_odd))
    block.note("integer", ids, numbers.is_valid())
    low, high = pc.min_max(numbers).values()
    if low.is_valid and low.as_py() < 0:
        block.note("negative", ids, pc.equal(numbers, low))
    if high.is_valid and high.as_py() >= 2**63:
        block.note("unsigned", ids, pc.equal(numbers, high))
    return ids


def _sorting_before_one(texts: pa.LargeStringArray) -> pa.Array:
    """Select by the first byte, which is several times faster than comparing the strings."""
    _, offsets, data = texts.buffers()
    starts = np.frombuffer(offsets, np.int64, len(texts), 8 * texts.offset)
    return texts.take(np.flatnonzero(np.frombuffer(data, np.uint8).take(starts) < ord("1")))


def to_integers(texts: pa.Array, id_type: type | None) -> pa.Array:
    """Convert integers of 64 bits and whole floats, and give null for other texts."""
    if not is_text(texts):
        return texts
    spelling = r"[-+]?0*[0-9]{1,20}" if id_type is int else "0|-?[1-9][0-9]{0,19}"
    integers = pc.if_else(matching(texts, spelling), texts, None).cast(_WIDE)
    low, high = (pa.scalar(limit, _WIDE) for limit in (-(2**63), 2**64))
    fits = pc.and_(pc.greater_equal(integers, low), pc.less(integers, high))
    is_float = pc.and_not(matching(texts, _WHOLE_FLOAT), matching(texts, ROUNDED))
    floats = pc.replace_substring(pc.if_else(is_float, texts, None), ",", ".").cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(floats), floats), pc.less(pc.abs(floats), 2.0**53))
    whole = pc.if_else(is_whole, floats, None).cast(pa.int64()).cast(_WIDE)
    return pc.coalesce(pc.if_else(fits, integers, None), whole)


def read_weights(block: Block, decimal: str | None) -> pa.Array:
    """Without ``decimal``, either mark is taken for one, and the evidence must bear that out."""
    given = weights = block.columns["weight"]
    block.refuse(given.is_null(), given, "the weight is null")
    if is_text(given):
        weights = _parse_numbers(block, given, decimal)
        for mark in "" if decimal else ".,":
            for some in given[:100], given:  # Most often the first few settle it.
                if mark not in block.evidence and any_of(has := pc.match_substring(some, mark)):
                    is_unsure = matching(some, rf"[-+]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}")
                    block.note(f"{mark} or thousands", given, is_unsure)
                    block.note(mark, given, pc.and_not(has, is_unsure))
    if any_of(pc.invert(pc.is_finite(weights))):
        block.refuse(pc.is_nan(weights), given.cast(pa.string()), "the weight {} is NaN")
        block.refuse(pc.is_inf(weights), given.cast(pa.string()), "the weight {} is infinite")
    return weights


def _parse_numbers(block: Block, given: pa.Array, decimal: str | None) -> pa.Array:
    texts = given
    if decimal != ",":
        with suppress(pa.ArrowInvalid):
            return given.cast(pa.float64())
    if decimal:
        ungrouped = pc.replace_substring_regex(texts, f"[^-+0-9{decimal}]", "")
        texts = pc.if_else(_is_grouped(texts, decimal), ungrouped, texts)
    if decimal == ",":
        texts = pc.replace_substring(texts, ".", "?")
    if decimal != ".":
        texts = pc.replace_substring(texts, ",", ".")
    with suppress(pa.ArrowInvalid):
        return texts.cast(pa.float64())
    # A typeset minus, and Fortran's exponent.
    texts = pc.replace_substring_regex(pc.replace_substring(texts, "\u2212", "-"), "[dD]", "e")
    block.refuse(pc.equal(given, ""), given, "the weight is empty")
    is_wrong = pc.invert(matching(texts, _NUMBER))
    cause = "the weight {} is not a number" + (f" (with {decimal=})" if decimal else "")
    for mark in "" if decimal else ".,":
        advice = f"decimal={mark!r} to allow its thousands separators"
        block.refuse(pc.and_(is_wrong, _is_grouped(given, mark)), given, cause, advice)
    block.refuse(is_wrong, given, cause)
    return texts.cast(pa.float64())


def _is_grouped(texts: pa.Array, decimal: str) -> pa.Array:
    separator = f"[{'.' if decimal == ',' else ','}{_GAPS}]"
    return matching(texts, rf"[-+]?[1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+([{decimal}][0-9]*)?")
