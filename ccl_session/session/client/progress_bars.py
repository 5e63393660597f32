"""Progress bars for operations that take a while, where someone is there to see them."""

from __future__ import annotations

import asyncio
import contextvars
import sys
import threading
from typing import Any

import dask

from ccl_session.session.client.history import ipython_shell

_DELAY_SECONDS = 1.0
_TICK_SECONDS = 0.5


def is_interactive() -> bool:
    setting = dask.config.get("ccl-session.progress")
    if setting is not None:
        return bool(setting)
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _in_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


class ProgressBars:
    """``update`` is for the client's event loop, and the rest for any thread."""

    def __init__(self) -> None:
        self._bars: dict[str, _Bar] = {}

    def expect(self, operation_id: str, name: str) -> None:
        self._bars[operation_id] = _Bar(name)

    def __contains__(self, operation_id: str) -> bool:
        return operation_id in self._bars

    def update(self, operation_id: str, stage: str | None, done: float, total: Any) -> None:
        if (bar := self._bars.get(operation_id)) is not None:
            bar.update(stage, done, total)

    def close(self, operation_id: str) -> None:
        if (bar := self._bars.pop(operation_id, None)) is not None:
            bar.close()


class _Bar:
    def __init__(self, name: str) -> None:
        self._name = name
        # A notebook sends output to the cell that the context names.
        self._context = contextvars.copy_context()
        self._lock = threading.Lock()
        self._tqdm: Any = None
        self._is_closed = False

    def update(self, stage: str | None, done: float, total: Any) -> None:
        with self._lock:
            if self._is_closed:
                return
            if self._tqdm is None:
                self._tqdm = _new_tqdm()
                self._tick_later()
            self._tqdm.desc = self._name
            if stage is not None:
                # Stages are of unlike lengths, so a rate and a forecast would mislead.
                self._tqdm.desc += f": {stage}" + (f" {done}/{total}" if total else "")
                self._tqdm.bar_format = "{desc} [{elapsed}]"
            self._tqdm.total = total and _tidy(total)
            self._context.run(self._tqdm.update, _tidy(done) - self._tqdm.n)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._tqdm is not None:
                self._context.run(self._tqdm.close)

    def _tick_later(self) -> None:
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        """tqdm draws only when it is updated, and one step may take minutes."""
        with self._lock:
            if not self._is_closed:
                self._context.run(self._tqdm.update, 0)
                self._tick_later()


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else number


def _new_tqdm() -> Any:
    # The text bar works in notebooks too, without widgets, and shows names as plain text.
    from tqdm import tqdm

    # A notebook paints standard error red, and cannot move its cursor up to another bar.
    place = {"file": sys.stdout, "position": 0} if _in_notebook() else {"file": sys.stderr}
    return tqdm(delay=_DELAY_SECONDS, leave=False, miniters=0, smoothing=0, **place)
