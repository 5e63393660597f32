"""Checks of estimators' parameters. As in scikit-learn, every failure is a ``ValueError``."""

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


def is_option(value: Any, option: str) -> bool:
    """Return whether a parameter, which may be an array, equals the given string."""
    return isinstance(value, str) and value == option


def draw_seed(random_state: Any) -> int:
    """Draw the one seed that all ranks use."""
    return int(check_random_state(random_state).randint(2**31 - 1))
