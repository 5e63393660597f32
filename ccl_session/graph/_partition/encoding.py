"""The bytes that stand for a vertex ID that is not simply an integer or a string.

Equal IDs have equal bytes, so the ranks can hash, compare and send them as they do strings. The
bytes of integers, strings, UUIDs and tuples of those also sort as the values do. They are never
stored, so they may change between releases.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Hashable
from typing import Any
from uuid import UUID

import numpy as np

# The first byte of a value. _END closes a tuple or a set, and sorts before any further member.
_END, _NONE, _NEGATIVE, _NATURAL, _FLOAT, _STR, _BYTES, _UUID, _TUPLE, _SET = (
    bytes([tag]) for tag in range(10)
)
_MAX_INTEGER_BYTES = 255
_END_OF_TEXT = re.compile(rb"\x00(?!\xff)")


def encode_id(value: Any) -> bytes:
    """Return an ID's bytes, or raise ``TypeError``. As in a dict, 1, 1.0 and True are one ID."""
    if isinstance(value, int | np.integer | np.bool_):
        return _encode_integer(int(value))
    if isinstance(value, str):
        return _STR + _terminated(value.encode(errors="surrogatepass"))
    if isinstance(value, tuple):
        return _TUPLE + b"".join(map(encode_id, value)) + _END
    if isinstance(value, UUID):
        return _UUID + value.bytes
    if isinstance(value, frozenset):
        return _SET + b"".join(sorted(map(encode_id, value))) + _END
    if isinstance(value, bytes):
        return _BYTES + _terminated(value)
    if isinstance(value, float | np.floating) and math.isfinite(value):
        whole = int(value)
        return _encode_integer(whole) if whole == value else _FLOAT + struct.pack(">d", value)
    if value is None:
        return _NONE
    raise TypeError(f"{value!r} is not a finite number, a string, bytes, a UUID or a tuple")


def tuple_parts(members: list[Any]) -> list[Any]:
    """Return what to concatenate for the bytes of a tuple, given those of its members."""
    return [_TUPLE, *members, _END]


def keeps_its_type(value: Any) -> bool:
    """Whether an ID has bytes, and they decode to the same type, or for NumPy's to Python's."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(keeps_its_type, value))
    if kind is int:
        return bool(value.bit_length() <= 8 * _MAX_INTEGER_BYTES)
    return kind in (str, bytes, UUID, type(None)) or isinstance(value, np.integer | np.str_)


def decode_id(data: bytes) -> Hashable:
    return _decode(data, 0)[0]


def _encode_integer(value: int) -> bytes:
    size = (value.bit_length() + 7) // 8
    if size > _MAX_INTEGER_BYTES:
        raise TypeError(f"an integer of {value.bit_length():,} bits is too large")
    if value >= 0:
        return _NATURAL + size.to_bytes() + value.to_bytes(size)
    complement = value + (1 << 8 * size)
    return _NEGATIVE + (_MAX_INTEGER_BYTES - size).to_bytes() + complement.to_bytes(size)


def _terminated(text: bytes) -> bytes:
    return text.replace(b"\x00", b"\x00\xff") + b"\x00"


def _decode(data: bytes, start: int) -> tuple[Hashable, int]:
    """Return the value that begins at ``start``, and where it ends."""
    tag, at = data[start : start + 1], start + 1
    if tag == _NATURAL:
        end = at + 1 + data[at]
        return int.from_bytes(data[at + 1 : end]), end
    if tag in (_TUPLE, _SET):
        members = []
        while data[at] != _END[0]:
            member, at = _decode(data, at)
            members.append(member)
        return tuple(members) if tag == _TUPLE else frozenset(members), at + 1
    if tag in (_STR, _BYTES):
        end = next(_END_OF_TEXT.finditer(data, at)).start()
        text = data[at:end].replace(b"\x00\xff", b"\x00")
        return text.decode(errors="surrogatepass") if tag == _STR else text, end + 1
    if tag == _UUID:
        return UUID(bytes=data[at : at + 16]), at + 16
    if tag == _NEGATIVE:
        size = _MAX_INTEGER_BYTES - data[at]
        return int.from_bytes(data[at + 1 : at + 1 + size]) - (1 << 8 * size), at + 1 + size
    if tag == _FLOAT:
        return struct.unpack_from(">d", data, at)[0], at + 8
    return None, at
