"""Checks of estimators' parameters, made on the client before any data moves."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from sklearn.utils import check_random_state


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def check_real(name: str, value: Any, least: float = 0, most: float | None = None) -> None:
    """Infinity passes only as ``most``."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and least <= value and (value < math.inf if most is None else value <= most)):
        limits = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be a number {limits}, got {value!r}")


def check_choice(name: str, value: Any, *choices: str | None) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, got {value!r}")


def is_word(value: Any, word: str) -> bool:
    """Whether a parameter that may also be an array is this word."""
    return isinstance(value, str) and value == word


def draw_seed(random_state: Any) -> int:
    """One seed for all ranks."""
    return int(check_random_state(random_state).randint(2**31 - 1))
