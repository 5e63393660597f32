"""Sends a job's reports of progress to the scheduler."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from ccl_session.session.messages import AttemptProgress

_INTERVAL_SECONDS = 0.1


class ProgressSender:
    """Passes on at most ten reports a second. Any of the job's threads may call it."""

    def __init__(self, attempt: int, notify: Callable[[AttemptProgress], None]) -> None:
        self._attempt = attempt
        self._notify = notify
        self._last_sent = 0.0

    def __call__(self, done: float, total: float | None, metrics: Mapping[str, object]) -> None:
        if monotonic() - self._last_sent > _INTERVAL_SECONDS:
            self._last_sent = monotonic()
            text = ", ".join(f"{name}={_format(value)}" for name, value in metrics.items())
            whole = None if total is None else float(_unwrapped(total))
            self._notify(AttemptProgress(self._attempt, float(_unwrapped(done)), whole, text))


def _unwrapped(value: Any) -> Any:
    """Return the one element of an array or a tensor, and anything else as it is."""
    with suppress(Exception):
        return value.item()
    return value


def _format(value: Any) -> str:
    """Format a metric on one line. This takes any value, so that a bar never fails a job."""
    value = _unwrapped(value)
    is_fraction = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return f"{float(value):.4g}" if is_fraction else " ".join(str(value).split())
