"""Text and HTML views. They draw what the client already knows, so they work during a hang."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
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
    traffic: dict[str, list[dict[str, float]]] = defaultdict(list)
    for totals in list(tie.traffic.values()):
        for comm, figures in totals.items():
            traffic[comm].append(figures)
    template = _templates().get_template("comms.html.j2")
    return template.render(
        tie=tie, state=_STATES[tie.state], backend=_backend(tie), traffic=traffic
    )


def _kind(meta: Any) -> str:
    if isinstance(meta, np.ndarray):
        return str(meta.dtype)
    return f"{getattr(meta, 'dtype', '')} {type(meta).__name__}".strip()


def shards_text(meta: Any, shape: tuple[int, ...], counts: Sequence[int], note: str = "") -> str:
    """A note says why the ranks don't hold the rows, and takes the place of the counts."""
    return f"<Shards: {_kind(meta)} of shape {shape}, {note or f'rows by rank {counts}'}>"


def shards_html(meta: Any, shape: tuple[int, ...], counts: Sequence[int], note: str = "") -> str:
    columns = list(getattr(meta, "columns", ()))
    template = _templates().get_template("shards.html.j2")
    return template.render(kind=_kind(meta), columns=columns, shape=shape, counts=counts, note=note)
