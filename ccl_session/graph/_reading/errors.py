"""Errors and warnings about a file, with their line and the arguments that settle them."""

from __future__ import annotations

from ccl_session._advice import Advice, AdviceText


class ParseError(Exception):
    """A cause, its line from 0, and pieces of advice such as ``"header=True if it is a header"``.

    A worker in the middle of a file counts from its block's start, and the client adds the rest.
    """

    def message(self, path: str, first_line: int = 0, unit: str = "line") -> AdviceText:
        cause, line, *advice = self.args
        place = path if line is None else f"{path}, {unit} {first_line + line + 1}"
        return message(place, cause, *advice)


class Guess(ParseError):
    """An ambiguity and the choice that was made. It is not raised, but becomes a warning."""


def message(place: str, cause: str, *advice: str) -> AdviceText:
    """Join pieces of advice with "or", unless one begins with "and"."""
    clauses: list[Advice] = []
    for text in advice:
        argument, _, rest = text.removeprefix("and ").partition("=")
        joint = " and" if text.startswith("and ") else ", or" if clauses else "; pass"
        clauses.append(Advice(f"{joint} {{}}{rest}", argument))
    return AdviceText(f"{place}: {cause}", *clauses)


def shown(text: object) -> str:
    """Quote a piece of a file, short and harmless enough for a message."""
    return repr(str(text) if len(str(text)) <= 60 else str(text)[:57] + "...")
