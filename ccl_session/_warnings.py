"""Warnings that point at the user's line, however many library frames lie below it."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

#: Packages whose frames can lie between the user's call and ours, as in a ``Pipeline``.
_LIBRARIES = frozenset({"ccl_session", "contextlib", "joblib", "sklearn"})


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the innermost frame of the user's code."""
    frame, stacklevel = sys._getframe(), 1
    while _is_library(frame) and frame.f_back is not None:
        frame, stacklevel = frame.f_back, stacklevel + 1
    warnings.warn(message, category, stacklevel=stacklevel)


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
