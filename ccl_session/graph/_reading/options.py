"""What the caller says about the files. ``None`` leaves a choice to their content."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

Column = str | int


@dataclass(frozen=True)
class Options:
    directed: bool | None = None
    source: Column | None = None
    target: Column | None = None
    weight: Column | None = None
    header: bool | None = None
    sep: str | None = None
    comment: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    id_type: type | None = None

    def __post_init__(self) -> None:
        for name, column in self.columns.items():
            if isinstance(column, bool) and name == "weight":
                continue
            if isinstance(column, bool) or not isinstance(column, str | Integral | None):
                raise TypeError(f"{name} must be a column's name or number, not {column!r}")
            if isinstance(column, Integral) and int(column) < 0:
                raise ValueError(f"{name}={column}: columns are numbered from 0")
        self._require("directed", self.directed in (None, True, False), "True or False")
        self._require("header", isinstance(self.header, bool | None), "True or False")
        self._require("decimal", self.decimal in (None, ".", ","), "'.' or ','")
        self._require("id_type", self.id_type in (None, int, str), "int or str")
        self._require(
            "sep",
            self.sep is None or (_are_symbols(self.sep, " \t") and len(self.sep) == 1),
            "a space, a tab or one punctuation mark",
        )
        self._require(
            "comment",
            self.comment is None or _are_symbols(self.comment),
            "the punctuation marks that begin a comment, or '' for none",
        )
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, TypeError):
                self._require("encoding", False, "the name of a text encoding, such as 'cp1251'")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def columns(self) -> dict[str, Column | None]:
        return {"source": self.source, "target": self.target, "weight": self.weight}

    @property
    def column_names(self) -> list[str]:
        return [column for column in self.columns.values() if isinstance(column, str)]

    @property
    def comment_marks(self) -> str:
        marks = "#%" if self.comment is None else self.comment
        return marks.replace(self.sep, "") if self.sep else marks


def _are_symbols(text: object, also: str = "") -> bool:
    return isinstance(text, str) and set(text) <= set("!#$%&*,/:;<=>?@\\^|~" + also)
