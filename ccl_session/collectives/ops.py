"""The reduction operations, and the one table of their spellings."""

from __future__ import annotations

import math
import numbers
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np


@dataclass(frozen=True)
class PremulSum:
    """The operation that ``ReduceOp.premul_sum`` returns."""

    factor: float


class ReduceOp(StrEnum):
    """An operation for ``allreduce``, ``reduce`` and ``reduce_scatter``.

    Each member is equal to its name in lower case, so ``"sum"`` may be passed for
    ``ReduceOp.SUM``. The result always has the input's dtype.

    ``SUM``, ``PROD``
        Integers wrap around. For bool they are "or" and "and". ``"add"``, ``operator.add``,
        ``np.add``, ``sum`` and ``np.sum`` also mean ``SUM``. ``"product"``, ``"mul"``,
        ``operator.mul``, ``np.multiply``, ``math.prod`` and ``np.prod`` also mean ``PROD``.
    ``MIN``, ``MAX``
        NaN is skipped, as in NCCL. ``min``, ``np.fmin`` and ``np.nanmin`` also mean ``MIN``, and
        likewise for ``MAX``. ``np.minimum`` and ``np.min`` propagate NaN, so they are refused for
        floats.
    ``AVG``
        The mean. For integers it is exact, and truncated toward zero. ``"mean"``, ``"average"``,
        ``np.mean``, ``np.average`` and ``statistics.mean`` also mean ``AVG``.
    ``BAND``, ``BOR``, ``BXOR``
        Bitwise operations on integers and bool, also spelled ``operator.and_``,
        ``np.bitwise_and`` and so on. GPU backends need ``emulate=True`` for them.

    Examples
    --------
    >>> from ccl_session import ReduceOp
    >>> comms.run(lambda handle: handle.world.allreduce(float(handle.rank), ReduceOp.AVG))
    [1.5, 1.5, 1.5, 1.5]
    """

    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"

    @staticmethod
    def premul_sum(factor: float) -> PremulSum:
        """Return the operation that sums ``factor * x`` over the ranks.

        Parameters
        ----------
        factor : int or float
            This rank's factor. Ranks may have different ones. The call that uses the operation
            rounds it to the dtype of ``x``, and raises ValueError if that dtype cannot hold it.

        Returns
        -------
        object
            An operation to pass as ``op``.

        Raises
        ------
        TypeError
            If `factor` is not a real number.

        Examples
        --------
        >>> from ccl_session import ReduceOp
        >>> def job(handle):
        ...     return handle.world.allreduce(10.0, ReduceOp.premul_sum(handle.rank))
        >>> comms.run(job)
        [60.0, 60.0, 60.0, 60.0]
        """
        if not isinstance(factor, numbers.Real):
            raise TypeError(f"factor must be a real number, not {factor!r}")
        return PremulSum(int(factor) if isinstance(factor, numbers.Integral) else float(factor))


OpLike: TypeAlias = str | PremulSum | Callable[..., Any]
BITWISE = frozenset({"band", "bor", "bxor"})


class ParsedOp(NamedTuple):
    """A reduction operation, whichever way the user spelled it."""

    name: str
    factor: float | None = None
    #: Whether it was given as a function that returns NaN if any operand is NaN.
    propagates_nan: bool = False


_SPELLINGS: dict[ReduceOp, tuple[object, ...]] = {
    ReduceOp.SUM: ("add", operator.add, np.add, sum, np.sum),
    ReduceOp.PROD: ("product", "mul", operator.mul, np.multiply, math.prod, np.prod),
    ReduceOp.MIN: (min, np.fmin, np.nanmin),
    ReduceOp.MAX: (max, np.fmax, np.nanmax),
    ReduceOp.AVG: ("mean", "average", np.mean, np.average, statistics.mean),
    ReduceOp.BAND: (operator.and_, np.bitwise_and),
    ReduceOp.BOR: (operator.or_, np.bitwise_or),
    ReduceOp.BXOR: (operator.xor, np.bitwise_xor),
}
_TABLE: dict[object, ParsedOp] = {
    **{spelling: ParsedOp(op.value) for op in ReduceOp for spelling in (op, *_SPELLINGS[op])},
    **dict.fromkeys((np.minimum, np.min, np.amin), ParsedOp("min", propagates_nan=True)),
    **dict.fromkeys((np.maximum, np.max, np.amax), ParsedOp("max", propagates_nan=True)),
}
_KNOWN = f"{', '.join(ReduceOp)} or ReduceOp.premul_sum(factor)"


def parse_op(op: OpLike) -> ParsedOp:
    if isinstance(op, PremulSum):
        return ParsedOp("premul_sum", op.factor)
    if not (isinstance(op, str) or callable(op)):
        raise TypeError(f"op must be one of {_KNOWN}, not {op!r}")
    try:
        return _TABLE[op.lower() if isinstance(op, str) else op]
    except KeyError:
        raise ValueError(f"op={op!r} is not a known operation; use {_KNOWN}") from None
