"""How a graph shows itself. The views ask nothing of the workers."""

from __future__ import annotations

from html import escape

from ccl_session.graph._resident import Resident

_BAR = (
    '<div style="display:flex;align-items:center;gap:8px"><span style="width:5em">rank {}</span>'
    '<span style="height:.8em;width:{:.0f}px;background:rgba(66,133,244,.7)"></span>'
    "<span>{:,} stored edges</span></div>"
)


def text(resident: Resident) -> str:
    return f"<Graph: {', '.join(_facts(resident, 'x'))}>"


def html(resident: Resident) -> str:
    counts = () if resident.absence else resident.summary.edges_per_rank
    fullest = max(counts, default=0) or 1
    bars = "".join(_BAR.format(rank, 160 * n / fullest, n) for rank, n in enumerate(counts))
    facts = " &middot; ".join(map(escape, _facts(resident, "\N{MULTIPLICATION SIGN}")))
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # A column's name is not a formula.
        f'<p style="margin:4px 0"><strong>Graph</strong> {facts}</p>'
        f'<div style="max-height:12em;overflow:auto">{bars}</div></div>'
    )


def _facts(resident: Resident, times: str) -> list[str]:
    spec, summary, (prows, pcols) = resident.spec, resident.summary, resident.shape
    return [
        "1 vertex" if summary.num_vertices == 1 else f"{summary.num_vertices:,} vertices",
        "1 edge" if summary.num_edges == 1 else f"{summary.num_edges:,} edges",
        "directed" if spec.directed else "undirected",
        *([] if spec.weight is None else [f"weighted by {spec.weight!r}"]),
        f"{summary.id_type.dtype} IDs",
        resident.absence or f"on a {prows}{times}{pcols} grid",
    ]
