"""A graph's text and HTML representations. They use only what the client knows."""

from __future__ import annotations

from html import escape

from ccl_session.graph._proxy import GraphProxy

_BAR = (
    '<div style="display:flex;align-items:center;gap:8px"><span style="width:5em">rank {}</span>'
    '<span style="height:.8em;width:{:.0f}px;background:rgba(66,133,244,.7)"></span>'
    "<span>{:,} stored edges</span></div>"
)


def text(proxy: GraphProxy) -> str:
    reading = f"; {proxy.reading}" if proxy.reading else ""
    return f"<Graph: {', '.join(_facts(proxy, 'x'))}{reading}>"


def html(proxy: GraphProxy) -> str:
    counts = () if proxy.unavailable_reason else proxy.info.edges_per_rank
    fullest = max(counts, default=0) or 1
    bars = "".join(_BAR.format(rank, 160 * n / fullest, n) for rank, n in enumerate(counts))
    facts = " &middot; ".join(map(escape, _facts(proxy, "\N{MULTIPLICATION SIGN}")))
    reading = f'<p style="margin:4px 0">{escape(proxy.reading)}</p>' if proxy.reading else ""
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # Or MathJax would typeset a $ in a name.
        f'<p style="margin:4px 0"><strong>Graph</strong> {facts}</p>{reading}'
        f'<div style="max-height:12em;overflow:auto">{bars}</div></div>'
    )


def _facts(proxy: GraphProxy, times: str) -> list[str]:
    spec, info, (prows, pcols) = proxy.spec, proxy.info, proxy.shape
    is_counted = spec.weight is None or spec.duplicates == "count"
    weighted = "weighted by repeats" if is_counted else f"weighted by {spec.weight!r}"
    return [
        "1 vertex" if info.num_vertices == 1 else f"{info.num_vertices:,} vertices",
        "1 edge" if info.num_edges == 1 else f"{info.num_edges:,} edges",
        "directed" if spec.directed else "undirected",
        *([weighted] if spec.weighted else []),
        f"{info.id_type.dtype} IDs",
        proxy.unavailable_reason or f"on a {prows}{times}{pcols} grid",
    ]
