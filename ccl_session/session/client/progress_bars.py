"""Progress bars for operations that take a while, where someone is there to see them."""

from __future__ import annotations

import contextvars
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
        self._expected: dict[str, tuple[str, contextvars.Context]] = {}
        self._bars: dict[str, Any] = {}

    def expect(self, operation_id: str, name: str) -> None:
        # A notebook sends output to the cell that the context names.
        self._expected[operation_id] = name, contextvars.copy_context()

    def update(self, operation_id: str, stage: str | None, done: float, total: Any) -> None:
        if (expected := self._expected.get(operation_id)) is not None:
            name, context = expected
            label = name if stage is None else f"{name}: {stage}"
            context.copy().run(self._draw, operation_id, label, done, total)

    def close(self, operation_id: str) -> None:
        expected, bar = self._expected.pop(operation_id, None), self._bars.pop(operation_id, None)
        if expected is not None and bar is not None:
            expected[1].copy().run(bar.close)

    def _draw(self, operation_id: str, label: str, done: float, total: Any) -> None:
        if operation_id not in self._bars:
            self._bars[operation_id] = _new_bar()
        bar = self._bars[operation_id]
        bar.desc = label
        bar.total = total and _tidy(total)
        bar.update(_tidy(done) - bar.n)


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else number


def _new_bar() -> Any:
    # The text bar works in notebooks too, without widgets, and shows names as plain text.
    from tqdm import tqdm

    # A notebook paints standard error red.
    file = sys.stdout if _in_notebook() else sys.stderr
    return tqdm(file=file, delay=_DELAY_SECONDS, leave=False, miniters=0)
