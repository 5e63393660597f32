"""Work on files that may fail on one rank. All ranks then raise, and the session stays sound."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ccl_session import Communicator
from ccl_session._common.rank_errors import raise_on_all_ranks

_T = TypeVar("_T")


def on_each_rank(world: Communicator, work: Callable[[], _T]) -> _T:
    error = None
    try:
        result = work()
    except Exception as found:
        error = found
    raise_on_all_ranks(world, error)
    return result


def on_first_rank(world: Communicator, work: Callable[[], _T]) -> _T:
    """Run ``work`` on rank 0, and give all ranks its result."""
    result = on_each_rank(world, lambda: work() if world.rank == 0 else None)
    return world.broadcast_object(result, root=0)
