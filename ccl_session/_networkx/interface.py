"""The object that NetworkX dispatches to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import networkx as nx

from ccl_session._common.validation import type_name
from ccl_session._networkx import functions, sessions  # noqa: F401 (they register themselves)
from ccl_session._networkx.converted import ConvertedGraph
from ccl_session._networkx.native import NativeGraph
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import FUNCTIONS
from ccl_session.graph import Graph


class Backend:
    """Has NetworkX's backend interface, and an attribute for each function in the registry."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            raise AttributeError(f"the ccl_session backend has no function {name!r}")

        def call(G: Any, *args: Any, **kwargs: Any) -> Any:
            operand = _as_operand(G)
            operand.session()  # A generator would raise only when it is advanced.
            return FUNCTIONS[name].run(operand, *args, **kwargs)

        return call

    def can_run(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool | str:
        """Return True, or the reason for which the call is declined."""
        if name not in FUNCTIONS:
            return f"{name} is not implemented"
        function = FUNCTIONS[name]
        try:
            bound = inspect.signature(function.run).bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        bound.apply_defaults()
        call = SimpleNamespace(**bound.arguments)
        try:
            call.G = _as_operand(call.G)
        except TypeError as error:
            return str(error)
        return next(filter(None, (check(call) for check in function.checks)), True)

    def should_run(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool | str:
        """Leave a call that names no backend to NetworkX while there is no session."""
        return sessions.find() is not None or "there is no live session"

    def convert_from_nx(self, G: Any, *args: Any, **kwargs: Any) -> Any:
        # Which attributes are needed is left to the function, which reads them from G.
        return G if isinstance(G, Graph) else ConvertedGraph.of(G)

    def convert_to_nx(self, result: Any, *, name: str | None = None) -> Any:
        if isinstance(result, ConvertedGraph):
            return result.original
        return result.to_networkx() if isinstance(result, Graph) else result

    def on_start_tests(self, items: Sequence[Any]) -> None:
        from ccl_session._networkx.suite import prepare  # It needs pytest.

        prepare(items)


def _as_operand(G: Any) -> Operand:
    if isinstance(G, Graph):
        return NativeGraph(G)
    if isinstance(G, ConvertedGraph):
        # NetworkX clears a graph's cache when it changes, but not the caches of its views.
        return ConvertedGraph(G.original) if G.is_view else G
    if isinstance(G, nx.Graph):
        return ConvertedGraph.of(G)
    raise TypeError(f"G must be a NetworkX graph or a ccl_session Graph, not {type_name(G)}")
