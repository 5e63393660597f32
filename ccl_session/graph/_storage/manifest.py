"""The JSON file that describes a save. It is written last, so a save without it is not whole."""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict, dataclass
from typing import Any

#: Raise this when a release writes what the one before would misread.
FORMAT = 1


class NewerFormatError(ValueError):
    """A later release wrote the save."""


@dataclass(frozen=True)
class Part:
    """One Parquet file."""

    path: str  # Relative to the manifest.
    size: int
    rows: int
    row_groups: int


@dataclass(frozen=True)
class Manifest:
    directed: bool
    weighted: bool
    num_vertices: int
    num_edges: int
    ids: str  # How they are written: "integer", "string", "uuid" or "json".
    dtype: str  # Their pandas type in results.
    vertices: list[Part]
    edges: list[Part]

    def to_json(self) -> bytes:
        fields = {"format": FORMAT, **asdict(self)}
        return json.dumps(fields | {"crc32": _checksum(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, data: bytes, where: str) -> Manifest | None:
        """Parse a manifest, or return None if its writing was cut short."""
        try:
            fields = json.loads(data)
        except ValueError:
            return None
        try:
            if (number := fields["format"]) > FORMAT:
                raise NewerFormatError(
                    f"the graph in {where} was saved in format {number}, but this release of "
                    f"ccl_session knows formats up to {FORMAT}; upgrade ccl_session"
                )
            if fields.pop("crc32") != _checksum(fields):
                raise ValueError(f"the manifest of {where} is damaged: it has been changed")
            known: dict[str, Any] = {name: fields[name] for name in cls.__dataclass_fields__}
            for table in "vertices", "edges":
                known[table] = [Part(**part) for part in known[table]]
        except (KeyError, TypeError) as error:
            raise ValueError(f"the manifest of {where} is damaged: {error!r}") from None
        return cls(**known)


def _checksum(fields: dict[str, Any]) -> int:
    """Hash the content, so that the file may be laid out anew."""
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
