"""The table of the backend's functions, and the checks by which they decline a call."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

#: Gets a call's arguments by name, with ``G`` as an ``Operand``. Returns a reason to decline it.
Check: TypeAlias = Callable[[SimpleNamespace], str | None]
_F = TypeVar("_F", bound=Callable[..., Any])


class Function(NamedTuple):
    run: Callable[..., Any]
    checks: tuple[Check, ...]


FUNCTIONS: dict[str, Function] = {}


def serves(*checks: Check) -> Callable[[_F], _F]:
    """Register a function that has the name, parameters and defaults of one of NetworkX's."""

    def register(function: _F) -> _F:
        FUNCTIONS[function.__name__] = Function(function, checks)
        return function

    return register


def only_if(condition: Callable[[SimpleNamespace], object], reason: str) -> Check:
    return lambda call: None if condition(call) else reason


def without(name: str) -> Check:
    return only_if(lambda call: getattr(call, name) is None, f"{name} is not supported")


def is_number(value: object, low: float = -math.inf, high: float = math.inf) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high


def number(name: str, low: float = -math.inf, high: float = math.inf) -> Check:
    reason = f"{name} must be a finite number from {low} to {high}"
    return only_if(lambda call: is_number(getattr(call, name), low, high), reason)


def integer(name: str, *, optional: bool = False) -> Check:
    def is_valid(call: SimpleNamespace) -> bool:
        value = getattr(call, name)
        return isinstance(value, numbers.Integral) or (optional and value is None)

    return only_if(is_valid, f"{name} must be an integer")


def weights(name: str = "weight", *, negative: bool = False, zero: bool = True) -> Check:
    """Check the edge attribute that the argument ``name`` names, and say which signs will do."""
    return lambda call: weights_problem(call.G, getattr(call, name), negative=negative, zero=zero)


def weights_problem(G: Any, weight: Any, *, negative: bool, zero: bool) -> str | None:
    if weight is None:
        return None
    if callable(weight):
        return "a function cannot give the weights"
    least = G.least_weight(weight)
    if math.isnan(least):
        return "the weights must be finite numbers that float64 holds exactly"
    if least < 0 and not negative:
        return "negative weights are not supported"
    return "weights of zero are not supported" if least == 0 and not zero else None


no_multigraph = only_if(lambda call: not call.G.multigraph, "multigraphs are not supported")
