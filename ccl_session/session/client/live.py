"""The sessions that this process has formed, for callers that are not given one."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

_numbers = itertools.count()
#: Weak, because a session ends when its ``Comms`` is dropped.
_formed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def add(comms: Any) -> None:
    _formed[next(_numbers)] = comms


def newest() -> Any:
    """Return the ``Comms`` of the newest session that can run a job, or None.

    Failing that, a broken session is returned, since its errors say how to recover.
    """
    alive = (reference() for reference in reversed(_formed.valuerefs()))
    sessions = [comms for comms in alive if comms and comms.status in ("live", "broken")]
    usable = [comms for comms in sessions if comms.status == "live" or comms.retries]
    return next(iter(usable or sessions), None)
