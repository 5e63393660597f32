"""The library's advice on keyword arguments, restated in terms of a command's flags."""

from __future__ import annotations

from collections.abc import Mapping

import click

from ccl_session._advice import Advice, AdviceText


def flags_of(command: click.Command) -> dict[str, str]:
    """Map the name of each option to its usage, such as ``n_workers`` to ``--workers N``.

    An option that sets one of the library's keyword arguments has that argument's name.
    """
    return {
        option.name: _usage(option)
        for option in command.params
        if isinstance(option, click.Option) and option.name
    }


def _usage(option: click.Option) -> str:
    flag = max(option.opts, key=len)
    if option.is_flag:
        return flag
    return (
        f"{flag} {option.metavar or ('N' if isinstance(option.type, click.IntRange) else 'NAME')}"
    )


def render(message: object, flags: Mapping[str, str]) -> str:
    """Return the text of a string, exception or warning, with flags in place of arguments."""
    text = _advice_text(message)
    return str(message) if text is None else text.render(flags)


def advised_arguments(message: object) -> list[str]:
    """Return the names of the keyword arguments that a message recommends."""
    text = _advice_text(message)
    parts = () if text is None else text.parts
    return list(dict.fromkeys(part.argument for part in parts if isinstance(part, Advice)))


def _advice_text(message: object) -> AdviceText | None:
    # str() of an exception is a plain string, so look at its argument.
    if isinstance(message, BaseException) and len(message.args) == 1:
        message = message.args[0]
    return message if isinstance(message, AdviceText) else None
