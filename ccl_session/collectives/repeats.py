"""A call that is made again on a plain array skips all that was settled the first time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ccl_session.backends.protocol import Action, Array
from ccl_session.collectives.context import Context
from ccl_session.collectives.journal import Signature

_MOST_CACHED = 4096


def remember(cache: dict[Any, Any], key: object, value: Any) -> Any:
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cache[key] = value
    return value


class _Repeat(NamedTuple):
    signature: Signature
    nbytes: int
    action: Action
    result_shape: tuple[int, ...]
    works_in_place: bool


class Repeats:
    """A call is known by its name, its ``terms`` (operation, root or counts) and the form of x."""

    def __init__(self, context: Context, perform: Callable[..., Any]) -> None:
        self._xp = context.fabric.xp
        self._array_type = self._xp.ndarray
        self._device = context.buffers.device
        self._alarm = context.alarm
        self._perform = perform
        self._known: dict[object, _Repeat] = {}

    def can_keep(self, x: Any) -> bool:
        is_plain = type(x) is self._array_type
        return is_plain and x.size > 0 and x.flags.c_contiguous and x.dtype.isnative

    def keep(
        self,
        signature: Signature,
        terms: object,
        x: Any,
        action: Action,
        result_shape: tuple[int, ...],
        works_in_place: bool = False,
    ) -> None:
        """Notes a call that has succeeded."""
        if self.can_keep(x):
            repeat = _Repeat(signature, x.nbytes, action, result_shape, works_in_place)
            remember(self._known, (signature.name, terms, x.dtype, x.shape, x.strides), repeat)

    def again(self, name: str, terms: object, x: Any, out: Any) -> Array | None:
        """Makes the call and returns its result, or None if it must go the long way."""
        if type(x) is not self._array_type or self._alarm.error is not None:
            return None
        try:
            # Strides stand in for the flags, which CuPy is slow to make.
            signature, nbytes, action, shape, works_in_place = self._known[
                name, terms, x.dtype, x.shape, x.strides
            ]
        except (KeyError, TypeError):  # The long way says what is wrong with unhashable terms.
            return None
        device = self._device
        if device is not None and x.data.device_id != device:
            return None
        if out is x:
            if not (works_in_place and (device is not None or x.flags.writeable)):
                return None
        elif out is None:
            out = self._xp.empty(shape, x.dtype)
        elif not self._can_take(out, x, shape):
            return None
        self._perform(signature, nbytes, action, x, out)
        return out

    def _can_take(self, out: Any, x: Array, shape: tuple[int, ...]) -> bool:
        if type(out) is not self._array_type or out.shape != shape or out.dtype != x.dtype:
            return False
        flags = out.flags
        is_ours = flags.writeable if self._device is None else out.data.device_id == self._device
        return is_ours and flags.c_contiguous and not self._xp.may_share_memory(x, out)
