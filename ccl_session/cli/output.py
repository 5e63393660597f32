"""The commands' output: results on standard output, warnings and errors on standard error."""

from __future__ import annotations

import json
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ccl_session import Comms, CommsError
from ccl_session.cli.advice import flags_of, render

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

#: Their messages stand alone. Any other error is shown with its type.
_SHOWN_WITHOUT_TYPE = (CommsError, OSError, ValueError, TypeError)


@contextmanager
def plain_messages(verbose: bool, as_json: bool) -> Iterator[None]:
    """Show a warning as one line, and an exception as a message with exit status 1."""
    flags = flags_of(click.get_current_context().command)

    def show_warning(message: Warning | str, *origin: object, **where: object) -> None:
        click.echo(f"Warning: {render(message, flags)}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            yield
        except (click.ClickException, BrokenPipeError):
            raise
        except Exception as error:
            if verbose:
                traceback.print_exc()
            message = _explain(error, flags)
            if as_json:
                echo_json({"ok": False, "error": message})
            raise click.ClickException(message) from None


def _explain(error: Exception, flags: Mapping[str, str]) -> str:
    text = render(error, flags)
    if not (text and isinstance(error, _SHOWN_WITHOUT_TYPE)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    notes = (render(note, flags) for note in getattr(error, "__notes__", ()))
    return "\n".join([text, *notes])


def echo_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps(document, indent=2))


def echo_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def _printable(cell: object) -> str:
    """Escape a cell if it has line breaks or terminal control codes, as a vertex's name may."""
    text = str(cell)
    return text if text.isprintable() else repr(text)


def session_summary(comms: Comms) -> dict[str, Any]:
    return {"backend": comms.backend, "ranks": comms.size, "grid": list(comms.shape)}


def headline(comms: Comms) -> str:
    backend = f"{comms.backend} {comms.members[0]['version']}".strip()
    ranks = f"{comms.size} rank{'s' * (comms.size > 1)}"
    return f"{ranks} in a {comms.shape[0]}x{comms.shape[1]} grid, backend {backend}"
