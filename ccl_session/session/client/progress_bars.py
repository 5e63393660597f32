"""Progress bars for slow operations, shown on a terminal or in a notebook."""

from __future__ import annotations

import asyncio
import contextvars
import sys
import threading
import uuid
from typing import Any, TextIO

import dask

from ccl_session.session.client.history import ipython_shell

_DELAY_SECONDS = 1.0
_TICK_SECONDS = 0.5


def is_interactive() -> bool:
    """Return whether to show bars: the ``progress`` setting, or else whether a user is watching."""
    setting = dask.config.get("ccl-session.progress")
    if setting is not None:
        return bool(setting)
    return _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _in_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


class ProgressBars:
    """The bars of one client's unfinished operations, by operation ID.

    ``update`` must be called on the client's event loop. Any thread may call the other methods.
    """

    def __init__(self) -> None:
        self._bars: dict[str, _Bar] = {}
        self._cell: _Cell | None = None

    def expect(self, operation_id: str, name: str) -> None:
        """Prepare a bar. It appears if the operation reports progress and is slow enough."""
        output = _NotebookOutput(self._running_cell()) if _in_notebook() else sys.stderr
        self._bars[operation_id] = _Bar(name, output)

    def __contains__(self, operation_id: str) -> bool:
        return operation_id in self._bars

    def update(
        self, operation_id: str, stage: str | None, done: float, total: Any, metrics: str = ""
    ) -> None:
        if (bar := self._bars.get(operation_id)) is not None:
            bar.update(stage, done, total, metrics)

    def close(self, operation_id: str) -> None:
        if (bar := self._bars.pop(operation_id, None)) is not None:
            bar.close()

    def _running_cell(self) -> _Cell:
        number = ipython_shell().execution_count
        if self._cell is None or self._cell.number != number:
            self._cell = _Cell(number)
        return self._cell


class _Cell:
    """One execution of a notebook cell, and its outputs that finished bars have left empty.

    Jupyter can replace an output but not remove it. Later bars reuse the empty outputs, so that a
    loop of slow operations leaves one of them, not one for each operation.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.empty_display_ids: list[str] = []


class _NotebookOutput:
    """A file for tqdm that keeps only the latest line, in one output of a notebook cell.

    Redraws written to standard output would all be saved with the notebook. The line is sent as
    plain text, so it needs no widgets, and a job's name is never read as HTML.
    """

    encoding = "utf-8"

    def __init__(self, cell: _Cell) -> None:
        self._cell = cell
        # The kernel attaches a new output to the cell that a context variable names.
        self._context = contextvars.copy_context()
        self._display_id: str | None = None

    def write(self, text: str) -> None:
        # tqdm starts each redraw with a carriage return, and erases the bar with spaces.
        if "\r" not in text:
            return
        if line := text.strip():
            self._show(line)
        elif self._display_id is not None:
            self._show("")
            self._cell.empty_display_ids.append(self._display_id)
            self._display_id = None

    def flush(self) -> None:
        pass

    def _show(self, line: str) -> None:
        if self._display_id is None and self._cell.empty_display_ids:
            self._display_id = self._cell.empty_display_ids.pop()
        exists = self._display_id is not None
        self._display_id = self._display_id or uuid.uuid4().hex
        # An empty context sends an update on behalf of the cell that is running now. A submitted
        # job can outlast its own cell, and nbclient ignores the messages of finished cells.
        context = contextvars.Context() if exists else self._context
        context.run(
            ipython_shell().display_pub.publish,
            {"text/plain": line},
            transient={"display_id": self._display_id},
            update=exists,
        )


class _Bar:
    """One operation's bar, which is erased when it is closed."""

    def __init__(self, name: str, output: TextIO | _NotebookOutput) -> None:
        self._name = name
        self._output = output
        self._lock = threading.Lock()
        self._tqdm: Any = None
        self._is_closed = False

    def update(self, stage: str | None, done: float, total: Any, metrics: str) -> None:
        with self._lock:
            if self._is_closed:
                return
            if self._tqdm is None:
                self._tqdm = _new_tqdm(self._output)
                self._tick_later()
            self._tqdm.desc = self._name
            if stage is not None:
                # Stages differ in length, so a rate and a remaining time would mislead.
                self._tqdm.desc += f": {stage}" + (f" {done}/{total}" if total else "")
                self._tqdm.bar_format = "{desc} [{elapsed}]"
            self._tqdm.set_postfix_str(metrics, refresh=False)
            self._tqdm.total = total and _tidy(total)
            self._tqdm.update(_tidy(done) - self._tqdm.n)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._tqdm is not None:
                self._tqdm.close()

    def _tick_later(self) -> None:
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        """Redraw the clock: tqdm draws only when it is updated, and a step may take minutes."""
        with self._lock:
            if not self._is_closed:
                self._tqdm.update(0)
                self._tick_later()


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else number


def _new_tqdm(output: TextIO | _NotebookOutput) -> Any:
    from tqdm import tqdm

    # On a terminal, tqdm stacks concurrent bars. In a notebook, each has an output to itself.
    position = 0 if isinstance(output, _NotebookOutput) else None
    return tqdm(
        file=output, position=position, delay=_DELAY_SECONDS, leave=False, miniters=0, smoothing=0
    )
