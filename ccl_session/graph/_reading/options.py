"""What the caller says about the files. ``None`` leaves a choice to their content."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

_PUNCTUATION = set("!#$%&*,/:;<=>?@\\^|~")


@dataclass(frozen=True)
class Options:
    directed: bool | None = None
    source: str | int | None = None
    target: str | int | None = None
    weight: str | int | None = None
    header: bool | None = None
    sep: str | None = None
    comment: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    id_type: type | None = None
    skiprows: int | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        for name, column in self.columns.items():
            if isinstance(column, bool) or not isinstance(column, str | Integral):
                raise TypeError(f"{name} must be a column's name or number, not {column!r}")
            self._require(name, isinstance(column, str) or column >= 0, "numbered from 0")
        is_sep = isinstance(self.sep, str) and self.sep in _PUNCTUATION | {" ", "\t"}
        is_comment = isinstance(self.comment, str) and set(self.comment) <= _PUNCTUATION
        is_count = isinstance(self.skiprows, Integral) and not isinstance(self.skiprows, bool)
        formats = "edgelist", "mtx", "parquet"
        self._require("directed", self.directed in (True, False), "True or False")
        self._require("header", isinstance(self.header, bool), "True or False")
        self._require("decimal", self.decimal in (".", ","), "'.' or ','")
        self._require("id_type", self.id_type in (int, str), "int or str")
        self._require("sep", is_sep, "a space, a tab or one punctuation mark")
        self._require("comment", is_comment, "the punctuation marks that begin a comment, or ''")
        self._require("skiprows", is_count and (self.skiprows or 0) >= 0, "a number of lines")
        self._require("format", self.format in formats, f"one of {formats}")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError):
            self._require("encoding", False, "the name of a text encoding, such as 'cp1251'")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds and getattr(self, name) is not None:
            raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def columns(self) -> dict[str, str | int]:
        """The columns that were given by name or number."""
        weight = None if isinstance(self.weight, bool) else self.weight
        given = {"source": self.source, "target": self.target, "weight": weight}
        return {role: column for role, column in given.items() if column is not None}

    @property
    def comment_marks(self) -> str:
        return ("#%" if self.comment is None else self.comment).replace(self.sep or "", "")
