"""Checks of users' arguments, made on the client before any data moves.

``type_error`` is the exception for a value of the wrong type. Graph functions raise ``TypeError``,
and estimators ``ValueError``, as scikit-learn's do.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from ccl_session import Comms


def type_name(value: object) -> str:
    """Name a value's type and its library, since several have a ``DataFrame`` or a ``Graph``."""
    library = type(value).__module__.partition(".")[0]
    return f"{library}.{type(value).__name__}".removeprefix("builtins.")


def check_comms(comms: Any) -> Comms:
    if not isinstance(comms, Comms):
        raise TypeError(f"comms must be a Comms, not {type_name(comms)}")
    return comms


def check_synchronous(comms: Comms, package: str) -> None:
    if comms.client.asynchronous:
        raise TypeError(f"{package} blocks, so it needs a session on a synchronous Client")


def check_bool(name: str, value: Any, *, type_error: type[Exception] = TypeError) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise type_error(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_integer(
    name: str,
    value: Any,
    low: int,
    high: float = math.inf,
    *,
    allow_bool: bool = True,
    type_error: type[Exception] = TypeError,
) -> int:
    """Return ``value`` as an int, if it is an integer from ``low`` to ``high`` inclusive."""
    if not isinstance(value, numbers.Integral) or (isinstance(value, bool) and not allow_bool):
        raise type_error(f"{name} must be an integer, not {value!r}")
    _check_range(name, int(value), low, high)
    return int(value)


def check_real(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    finite: bool = True,
    allow_bool: bool = True,
    type_error: type[Exception] = TypeError,
) -> float:
    """Return ``value`` as a float, if it is a number from ``low`` to ``high`` inclusive."""
    if not isinstance(value, numbers.Real) or (isinstance(value, bool) and not allow_bool):
        raise type_error(f"{name} must be a number, not {value!r}")
    number = float(value)
    if finite and not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")
    _check_range(name, number, low, high)
    return number


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
