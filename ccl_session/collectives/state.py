"""``Handle.state`` after a recovery that the job's author did not see."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from ccl_session.errors import CommsError


class StateLostError(CommsError):
    """A job has read a key that a recovery lost."""


class RecoveredState(dict[Any, Any]):
    """A dict that refuses to call a key absent if the key was lost in a recovery.

    Otherwise a job that reads ``state.get("total", 0)`` would silently go on from 0. Keys are known
    by their ``repr``, which is the same in every process for the usual kinds.
    """

    def __init__(self, lost_keys: Iterable[str]) -> None:
        self.lost_keys = set(lost_keys)
        #: False while the user has recovered the session, and so knows that the state is empty.
        self.is_strict = True

    def forget_loss(self, key: object) -> None:
        self.lost_keys.discard(repr(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.forget_loss(key)
        super().__setitem__(key, value)

    def __contains__(self, key: object) -> bool:
        if super().__contains__(key):
            return True
        if self.is_strict and repr(key) in self.lost_keys:
            raise StateLostError(
                f"handle.state[{key!r}] was lost when the session was recovered after the loss of "
                "a worker. Store it again, or release() the key. To keep data through a recovery, "
                "use Shards or handle.checkpoint"
            )
        return False

    def __missing__(self, key: Any) -> NoReturn:
        self.__contains__(key)
        raise KeyError(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        self.__contains__(key)
        return super().setdefault(key, default)

    def pop(self, key: Any, /, *default: Any) -> Any:
        self.__contains__(key)
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)
