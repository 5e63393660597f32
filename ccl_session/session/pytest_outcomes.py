"""Carries what ``pytest.skip``, ``pytest.fail`` and ``pytest.raises`` raise in a job to the test.

pytest's own classes cannot be unpickled, and Dask cannot raise what is not an ``Exception``. These
subclasses can do both, and pytest treats them as its own. The module imports pytest.
"""

from __future__ import annotations

import pytest


class Skipped(pytest.skip.Exception, Exception):  # type: ignore[name-defined,misc]
    pass


class Failed(pytest.fail.Exception, Exception):  # type: ignore[name-defined,misc]
    pass


class XFailed(pytest.xfail.Exception, Exception):  # type: ignore[name-defined,misc]
    pass


def as_exception(error: BaseException) -> Exception | None:
    """Return a copy of one of pytest's outcomes that is an ``Exception``, or None for others."""
    for kind in (Skipped, XFailed, Failed):
        if isinstance(error, kind.__bases__[0]):
            copy: Exception = kind(str(error))
            vars(copy).update(vars(error))
            return copy
    return None
