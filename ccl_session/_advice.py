"""Messages that keep their advice as data, so that the command line can name its own flags.

For example::

    text = AdviceText("the GPU is in use", Advice("; pass {}", "share_gpu", True))

is the string ``"the GPU is in use; pass share_gpu=True"``, and can be the message of any exception
or warning. ``text.render({"share_gpu": "--share-gpu"})`` gives the command line's version.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self


class Advice(NamedTuple):
    """A clause that recommends a keyword argument."""

    #: The clause, with ``{}`` where the argument goes.
    template: str
    argument: str
    #: The value to pass, or None if the user chooses it.
    value: object = None

    def __str__(self) -> str:
        value = "" if self.value is None else repr(self.value)
        return self.template.format(f"{self.argument}={value}")


class AdviceText(str):
    """A string made of plain parts and ``Advice``. Parts may themselves be ``AdviceText``."""

    parts: tuple[str | Advice, ...]

    def __new__(cls, *parts: str | Advice) -> Self:
        flat = [
            piece
            for part in parts
            for piece in (part.parts if isinstance(part, AdviceText) else [part])
        ]
        text = super().__new__(cls, "".join(map(str, flat)))
        text.parts = tuple(flat)
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts

    @classmethod
    def lines(cls, lines: Iterable[str]) -> Self:
        """Join lines. Unlike ``str.join``, this keeps their advice."""
        return cls(*[part for line in lines for part in ("\n", line)][1:])

    def render(self, flags: Mapping[str, str]) -> str:
        """Return the text with flags for arguments, and without advice that no flag can follow.

        ``flags`` gives each argument's flag with its placeholder, such as ``"--workers N"``. A
        recommended value other than True takes the placeholder's place.
        """
        return "".join(
            _with_flag(part, flags) if isinstance(part, Advice) else part for part in self.parts
        )


def _with_flag(advice: Advice, flags: Mapping[str, str]) -> str:
    if advice.argument not in flags:
        return ""
    flag = flags[advice.argument]
    if advice.value is not None and advice.value is not True:
        flag = f"{flag.split()[0]} {advice.value}"
    return advice.template.format(flag)
