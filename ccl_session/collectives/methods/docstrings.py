"""The parts that the docstrings of ``Communicator`` share, and decorators that fill them in."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

_SHARED = {
    "op": """
        op : str, ReduceOp or callable, default "sum"
            The operation: "sum", "prod", "min", "max", "avg", "band", "bor", "bxor", "land",
            "lor", "lxor", "minloc", "maxloc", ``ReduceOp.premul_sum(factor)`` or
            ``ReduceOp.custom(fn)``. `ReduceOp` explains them, and lists other spellings.
        """,
    "scan_op": """
        op : str, ReduceOp or callable, default "sum"
            Any operation of `allreduce`, except "avg" and ``ReduceOp.premul_sum``.
        """,
    "scan_emulate": """
        emulate : bool, default False
            Accepted as by the other reductions. A scan never needs it.
        """,
    "probe_arguments": """
        source : int, ANY_SOURCE or None, default ANY_SOURCE
            The sender's rank in this communicator. With None, the result is None.
        tag : int or ANY_TAG, default ANY_TAG
            The tag that the message must have.
        """,
    "root": """
        root : int, default 0
            The root's rank in this communicator. It must be the same on all ranks.
        """,
    "out": """
        out : array, optional
            The array to write the result to, and to return. It must have the result's shape and
            dtype, and may overlap `x`.
        """,
    "out_at_root": """
        out : array, optional
            The array to write the result to, and to return. It must have the result's shape and
            dtype, and may overlap `x`. It is ignored on ranks other than the root.
        """,
    "out_on_all": """
        out : array, optional
            The array to write the result to, and to return. It must have the result's shape and
            dtype. Either all ranks pass it or none does. It saves the round in which the root
            sends the shape and dtype.
        """,
    "dtype": """
        dtype : str or dtype, optional
            The real type of the elements, if the arrays hold them as unsigned integers of the same
            size. This is for types of which CuPy has no arrays, such as fp8.
        """,
    "emulate": """
        emulate : bool, default False
            Allow an operation that the backend lacks, such as a bitwise one on a GPU. The ranks
            then exchange their data, and each combines a share of it.
        """,
    "argument_errors": """
        TypeError, ValueError
            If an argument is invalid. Nothing has been sent.
        """,
    "late_argument_errors": """
        TypeError, ValueError
            If an argument is invalid. Where the result's size is learned during the call, an `out`
            that does not fit is reported only once the data has been exchanged.
        """,
    "unsupported_op": """
        UnsupportedOpError
            If the operation is undefined for the dtype, or the backend lacks it. Nothing has been
            sent.
        """,
    "no_tagged_messages": """
        UnsupportedOpError
            On a GPU backend, unless the session was created with ``comms_p2p=True``.
        """,
}
_SECTION_START = re.compile(r"\n\n(?=[A-Z][\w ]+\n-+\n)")


def with_shared_docs(method: _F) -> _F:
    """Replace each line ``{name}`` of the method's docstring by the shared text of that name."""
    if method.__doc__:  # Python's -OO option removes docstrings.
        text = inspect.cleandoc(method.__doc__)
        text = re.sub(r"(?m)^\{(\w+)\}$", lambda line: inspect.cleandoc(_SHARED[line[1]]), text)
        method.__doc__ = f"{text}\n"
    return method


def nonblocking_form_of(blocking: Callable[..., Any]) -> Callable[[_F], _F]:
    """Complete a docstring with the Parameters and Raises of the method's blocking form."""

    def decorate(method: _F) -> _F:
        if method.__doc__ and blocking.__doc__:
            summary, *own = _sections(method.__doc__)
            theirs = {text.partition("\n")[0]: text for text in _sections(blocking.__doc__)}
            returns = (
                "Returns\n-------\nRequest\n"
                f"    The started call. Its ``wait`` returns what `{blocking.__name__}` would."
            )
            parts = [summary, theirs.get("Parameters"), returns, theirs.get("Raises"), *own]
            method.__doc__ = "\n\n".join(filter(None, parts)) + "\n"
        return method

    return decorate


def _sections(docstring: str) -> list[str]:
    return _SECTION_START.split(inspect.cleandoc(docstring))
