"""Text and HTML views. They draw what the client already knows, so they work during a hang."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
from dask.utils import format_bytes, format_time

from ccl_session.session.client.tie import Tie

_STATES = {
    "new": "not initialized",
    "live": "live",
    "broken": "needs recover()",
    "closed": "closed",
}


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    environment.filters.update(bytes=format_bytes, time=format_time)
    return environment


def _backend(tie: Tie) -> str:
    view = tie.view
    return f"{view.backend} {view.findings[0].version}".strip() if view else tie.settings.backend


def comms_text(tie: Tie) -> str:
    facts = [_STATES[tie.state], f"backend {_backend(tie)}"]
    if view := tie.view:
        facts += [f"grid {view.shape[0]}x{view.shape[1]}", f"generation {view.generation}"]
        facts += [f"lost ranks {list(view.lost)}"] if view.lost else []
    return f"<Comms {tie.session_id[:8]}: {', '.join(facts)}>"


def comms_html(tie: Tie) -> str:
    traffic: dict[str, Counter[str]] = defaultdict(Counter)
    for totals in list(tie.traffic.values()):
        for comm, figures in totals.items():
            traffic[comm].update(figures)
    template = _templates().get_template("comms.html.j2")
    return template.render(
        tie=tie, state=_STATES[tie.state], backend=_backend(tie), traffic=traffic
    )


def shards_html(meta: Any, shape: tuple[int, ...], counts: Sequence[int]) -> str:
    columns = list(getattr(meta, "columns", ()))
    kind = "DataFrame" if hasattr(meta, "columns") else meta.dtype
    template = _templates().get_template("shards.html.j2")
    return template.render(kind=kind, columns=columns, shape=shape, counts=counts)
