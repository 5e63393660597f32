"""Small steps on Arrow arrays."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def first_true(mask: pa.Array) -> int:
    """-1 if there is none."""
    return int(pc.index(mask, True).as_py())


def to_mask(mask: pa.Array) -> Any:
    return mask.to_numpy(zero_copy_only=False, writable=True)


def matching(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, rf"\A(?:{pattern})\z")


def is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def joined(texts: pa.Array, separator: str) -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(whole, pa.scalar(separator, texts.type))[0].as_buffer())
