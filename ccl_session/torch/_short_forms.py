"""The overloads of ``ProcessGroup``'s methods that take no options, as ``reduce(x, root, op)``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

_Method = TypeVar("_Method", bound=Callable[..., Any])


def with_short_form(depths: Sequence[int], *names: str) -> Callable[[_Method], _Method]:
    """Let a method take its short form, with bare tensors and the options ``names`` one by one.

    ``depths`` says how deep in lists the method wants each argument before ``opts``.
    """

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(self: object, *args: Any, **kwargs: Any) -> Any:
            rest = args[len(depths) :]
            if "opts" in kwargs or (rest and hasattr(rest[0], "timeout")):
                return method(self, *args, **kwargs)
            options = dict(zip([*names, "timeout"], rest, strict=False))
            return method(self, *map(_nested, args, depths), _options(**options, **kwargs))

        return cast(_Method, call)

    return decorate


def _nested(argument: Any, depth: int) -> Any:
    if depth and isinstance(argument, Tensor):
        return [argument]
    return [argument] if depth == 2 and argument and isinstance(argument[0], Tensor) else argument


def _options(root: int = 0, op: Any = dist.ReduceOp.SUM, timeout: object = None) -> Any:
    """The session's own deadline applies in place of ``timeout``."""
    options = dist.ReduceOptions()
    options.rootRank, options.reduceOp = root, op
    return options
