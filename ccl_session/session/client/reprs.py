"""Text and HTML reprs. They show what the client already knows, so they work during a hang."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import jinja2
import numpy as np
from dask.utils import format_bytes, format_time

from ccl_session.session.client.layout import Layout
from ccl_session.session.client.proxy import SessionProxy

_STATUS_LABELS = {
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


def _backend(proxy: SessionProxy) -> str:
    info = proxy.info
    return f"{info.backend} {info.probes[0].version}".strip() if info else proxy.settings.backend


def comms_text(proxy: SessionProxy) -> str:
    facts = [_STATUS_LABELS[proxy.status], f"backend {_backend(proxy)}"]
    if info := proxy.info:
        facts += [f"grid {info.shape[0]}x{info.shape[1]}", f"generation {info.generation}"]
        facts += [f"mesh {dict(proxy.settings.mesh)}"] if proxy.settings.mesh else []
        facts += [f"lost ranks {list(info.lost_ranks)}"] if info.lost_ranks else []
    return f"<Comms {proxy.session_id[:8]}: {', '.join(facts)}>"


def comms_html(proxy: SessionProxy) -> str:
    traffic: dict[str, list[dict[str, float]]] = defaultdict(list)
    for totals in list(proxy.traffic.values()):
        for comm, figures in totals.items():
            traffic[comm].append(figures)
    template = _templates().get_template("comms.html.j2")
    return template.render(
        proxy=proxy,
        state=_STATUS_LABELS[proxy.status],
        backend=_backend(proxy),
        traffic=traffic,
        holdings=dict(proxy.holdings),
    )


def _kind(meta: Any) -> str:
    if isinstance(meta, np.ndarray):
        return str(meta.dtype)
    return f"{getattr(meta, 'dtype', '')} {type(meta).__name__}".strip()


def shards_text(meta: Any, layout: Layout, note: str = "") -> str:
    """Describe Shards. A note, of why the ranks do not hold the rows, replaces the counts."""
    if layout.widths is not None:
        spread = f"blocks of {list(layout.lengths)} rows by {list(layout.widths)} columns"
    else:
        spread = f"rows by rank {layout.counts}"
    return f"<Shards: {_kind(meta)} of shape {(layout.rows, *meta.shape[1:])}, {note or spread}>"


def shards_html(meta: Any, layout: Layout, note: str = "") -> str:
    template = _templates().get_template("shards.html.j2")
    return template.render(
        kind=_kind(meta),
        columns=list(getattr(meta, "columns", ())),
        shape=(layout.rows, *meta.shape[1:]),
        counts=layout.counts,
        widths=layout.widths,
        note=note,
    )
