"""Progress bars for operations that take a while, where someone is there to see them."""

from __future__ import annotations

import sys
from typing import Any

import dask

_DELAY_SECONDS = 1.0


def is_interactive() -> bool:
    setting = dask.config.get("ccl-session.progress")
    if setting is not None:
        return bool(setting)
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class ProgressBars:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._bars: dict[str, Any] = {}

    def expect(self, operation_id: str, name: str) -> None:
        self._names[operation_id] = name

    def update(self, operation_id: str, stage: str | None, done: float, total: Any) -> None:
        if (name := self._names.get(operation_id)) is None:
            return
        if operation_id not in self._bars:
            self._bars[operation_id] = _new_bar()
        bar = self._bars[operation_id]
        bar.desc = name if stage is None else f"{name}: {stage}"
        bar.total = total and _tidy(total)
        bar.update(_tidy(done) - bar.n)

    def close(self, operation_id: str) -> None:
        self._names.pop(operation_id, None)
        if (bar := self._bars.pop(operation_id, None)) is not None:
            bar.close()


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else number


def _new_bar() -> Any:
    # The text bar works in notebooks too, without widgets, and shows names as plain text.
    from tqdm import tqdm

    # A notebook paints standard error red.
    file = sys.stdout if _in_notebook() else sys.stderr
    return tqdm(file=file, delay=_DELAY_SECONDS, leave=False, miniters=0)
