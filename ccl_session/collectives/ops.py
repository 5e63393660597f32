"""The reduction operations, and the one table of their spellings."""

from __future__ import annotations

import math
import numbers
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ccl_session.collectives.buffers import ArrayFormat


@dataclass(frozen=True)
class PremulSum:
    """The operation that ``ReduceOp.premul_sum`` returns."""

    factor: float


@dataclass
class CustomOp:
    """The operation that ``ReduceOp.custom`` returns.

    It has no hash, so no plan for it is cached. A plan would keep the function, and all that the
    function refers to, long after its job.
    """

    fn: Callable[[Any, Any], Any]
    commutative: bool
    #: The kind of array that the caller passed, if it is not the backend's own.
    array_format: ArrayFormat | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        function = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"custom({function}, commutative={self.commutative})"


class ReduceOp(StrEnum):
    """An operation for ``allreduce``, ``reduce``, ``reduce_scatter``, ``scan`` and ``exscan``.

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
    ``LAND``, ``LOR``, ``LXOR``
        Logical operations on integers and bool, which give 0 or 1. They are also spelled
        ``"logical_and"``, ``np.logical_and`` and so on, and the first two ``all`` and ``any``.
    ``MINLOC``, ``MAXLOC``
        Of pairs of a value and an index, the pair with the smallest or largest value. A tie goes to
        the smallest index, and NaN is skipped. ``x`` is a tuple ``(value, index)`` of scalars, an
        array whose last axis has length 2, or a structured array of two fields.

    Examples
    --------
    >>> from ccl_session import ReduceOp
    >>> comms.run(lambda handle: handle.world.allreduce(float(handle.rank), ReduceOp.AVG))
    [1.5, 1.5, 1.5, 1.5]
    >>> losses = [0.7, 0.2, 0.9, 0.2]
    >>> comms.run(lambda h: h.world.allreduce((losses[h.rank], h.rank), ReduceOp.MINLOC))[0]
    (0.2, 1)
    """

    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"
    LAND = "land"
    LOR = "lor"
    LXOR = "lxor"
    MINLOC = "minloc"
    MAXLOC = "maxloc"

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

    @staticmethod
    def custom(fn: Callable[[Any, Any], Any], commutative: bool = False) -> CustomOp:
        """Return the operation that combines the ranks' `x` with a function of your own.

        Parameters
        ----------
        fn : callable
            ``fn(a, b)`` gets two whole arrays or scalars of the kind, shape and dtype of ``x``, and
            returns another. It may modify them, but must not communicate. If it raises, or returns
            another shape or dtype, the job fails.
        commutative : bool, default False
            If False, the terms are combined from the left in rank order, as by
            ``functools.reduce``, which takes one step for each rank. If True, `fn` must be both
            commutative and associative, and the terms are combined in a tree.

        Returns
        -------
        object
            An operation to pass as ``op``.

        Raises
        ------
        TypeError
            If `fn` is not callable.

        Examples
        --------
        >>> from ccl_session import ReduceOp
        >>> digits = ReduceOp.custom(lambda a, b: 10 * a + b)
        >>> comms.run(lambda handle: handle.world.scan(handle.rank + 1, digits))
        [1, 12, 123, 1234]
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of two arguments, not {fn!r}")
        return CustomOp(fn, bool(commutative))


OpLike: TypeAlias = str | PremulSum | CustomOp | Callable[..., Any]
BITWISE = frozenset({"band", "bor", "bxor"})
LOGICAL = frozenset({"land", "lor", "lxor"})
ON_PAIRS = frozenset({"minloc", "maxloc"})
#: As in NumPy, the minimum and the maximum have none.
IDENTITIES = {"sum": 0, "prod": 1, "band": -1, "bor": 0, "bxor": 0, "land": 1, "lor": 0, "lxor": 0}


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
    ReduceOp.LAND: ("logical_and", np.logical_and, all, np.all),
    ReduceOp.LOR: ("logical_or", np.logical_or, any, np.any),
    ReduceOp.LXOR: ("logical_xor", np.logical_xor),
    ReduceOp.MINLOC: (),
    ReduceOp.MAXLOC: (),
}
_TABLE: dict[object, ParsedOp] = {
    **{spelling: ParsedOp(op.value) for op in ReduceOp for spelling in (op, *_SPELLINGS[op])},
    **dict.fromkeys((np.minimum, np.min, np.amin), ParsedOp("min", propagates_nan=True)),
    **dict.fromkeys((np.maximum, np.max, np.amax), ParsedOp("max", propagates_nan=True)),
}
_KNOWN = f"{', '.join(ReduceOp)}, ReduceOp.premul_sum(factor) or ReduceOp.custom(fn)"


def parse_op(op: OpLike) -> ParsedOp:
    if isinstance(op, PremulSum):
        return ParsedOp("premul_sum", op.factor)
    if isinstance(op, CustomOp):
        return ParsedOp(op.name)
    if not (isinstance(op, str) or callable(op)):
        raise TypeError(f"op must be one of {_KNOWN}, not {op!r}")
    try:
        return _TABLE[op.lower() if isinstance(op, str) else op]
    except KeyError:
        raise ValueError(f"op={op!r} is not a known operation; use {_KNOWN}") from None
