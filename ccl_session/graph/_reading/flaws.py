"""What is wrong with a file, and where."""

from __future__ import annotations

from dataclasses import dataclass

from ccl_session._advice import AdviceText


class Flaw(Exception):
    """A cause and its line, counted from 0 within whatever was being read.

    A worker that reads the middle of a file cannot know how many lines precede it, so flaws
    travel to the client as values and become errors there.
    """

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause, line)
        self.cause = cause
        self.line = line


class OpenQuote(Flaw):
    """A block ends inside a quoted field, which the next block may close."""


@dataclass(frozen=True)
class Place:
    path: str
    line: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        return self.path if self.line is None else f"{self.path}, {self.unit} {self.line + 1}"

    def error(self, cause: str) -> ValueError:
        return ValueError(AdviceText(f"{self}: ", cause))


def shown(text: object) -> str:
    """A piece of a file, short and harmless enough for a message."""
    text = str(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")
