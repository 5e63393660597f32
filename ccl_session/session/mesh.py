"""The ``mesh`` setting: named axes, of which the last varies fastest."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

#: Each axis's name and size, in order.
Mesh: TypeAlias = tuple[tuple[str, int], ...]


def parse_mesh(value: Any) -> Mesh | None:
    """Check a mapping from names to sizes, or the pairs that this function has returned before."""
    if value is None:
        return None
    is_pairs = isinstance(value, tuple) and all(isinstance(pair, tuple) for pair in value)
    if not is_pairs and not isinstance(value, Mapping):
        raise TypeError(
            f'mesh must map the names of axes to their sizes, as {{"data": 2, "model": 2}} does, '
            f"not {value!r}"
        )
    axes = dict(value)
    if not axes:
        raise ValueError("mesh is empty; give it at least one axis, or leave it out")
    for name, size in axes.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"mesh must name its axes with strings, not {name!r}")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"mesh[{name!r}] must be an integer, not {size!r}")
        if int(size) < 1:
            raise ValueError(f"mesh[{name!r}]={size} must be at least 1")
    return tuple((name, int(size)) for name, size in axes.items())


def grid_of(mesh: Mesh) -> tuple[int, int]:
    """Return ``(prows, pcols)``. A grid row is the last axis, and a column all the others."""
    *others, last = (size for _, size in mesh)
    return math.prod(others), last
