"""Checks of estimators' parameters, made on the client before any data moves."""

from __future__ import annotations

import math
from typing import Any

from sklearn.utils import check_random_state

from ccl_session._common import validation


def check_integer(name: str, value: Any, low: int = 1) -> None:
    validation.check_integer(name, value, low, allow_bool=False, type_error=ValueError)


def check_non_negative(
    name: str, value: Any, high: float = math.inf, *, finite: bool = True
) -> None:
    validation.check_real(
        name, value, 0, high, finite=finite, allow_bool=False, type_error=ValueError
    )


def check_choice(name: str, value: Any, *choices: str | None) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        validation.check_bool(name, value, type_error=ValueError)


def is_word(value: Any, word: str) -> bool:
    """Whether a parameter that may also be an array is this word."""
    return isinstance(value, str) and value == word


def draw_seed(random_state: Any) -> int:
    """One seed for all ranks."""
    return int(check_random_state(random_state).randint(2**31 - 1))
