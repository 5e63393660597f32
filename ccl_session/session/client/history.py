"""Keeps IPython's output history from holding on to sessions that a cell has shown."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

_HISTORY_NAME = re.compile(r"_{1,3}|_\d+")


def ipython_shell() -> Any:
    """Return the running IPython shell, or None. This never imports IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def replace_in_output_history(substitute: Callable[[object], object]) -> None:
    """Replace each value in ``Out``, ``_``, ``__``, ``_1`` and so on by ``substitute(value)``."""
    if (shell := ipython_shell()) is None:
        return
    outputs = shell.user_ns.get("_oh", {})
    # IPython stops updating ``_`` unless its own record has the very same object.
    substitutes = {id(value): substitute(value) for value in outputs.values()}
    for names in (outputs, shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        for name, value in list(names.items()):
            if names is outputs or _HISTORY_NAME.fullmatch(name):
                names[name] = substitutes.get(id(value), value)
