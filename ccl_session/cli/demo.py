"""``ccl-session demo``: PageRank and k-means on one session."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import click
import numpy as np

from ccl_session import Comms
from ccl_session._warnings import warn
from ccl_session.cli.advice import advised_arguments, render
from ccl_session.cli.output import echo_table, headline
from ccl_session.cli.session_options import SessionOptions, with_session_options

_NEIGHBORS = 10
_TOP = 5
_CLUSTERS = 10
#: Tight enough for every digit that is printed.
_TOLERANCE = 1e-10

T = TypeVar("T")

# pandas and scikit-learn are imported where they are used, which keeps them out of --help.


@click.command(short_help="Run PageRank and k-means on one session.")
@click.argument("edge_file", required=False)
@with_session_options
def demo(options: SessionOptions, edge_file: str | None) -> None:
    """Builds the communicators once, then runs PageRank and k-means on them.

    k-means clusters scikit-learn's handwritten digits. PageRank ranks the vertices of EDGE_FILE,
    or without one the digits, each linked to those most like it.
    """
    with options.session() as (comms, init_seconds):
        times = {"init": init_seconds}
        _show_grid(comms)
        digits = _timed(times, "imports", lambda: _prepare(comms))
        _rank_vertices(comms, digits, edge_file, times)
        _cluster(comms, digits, times)
        click.echo("\nTime")
        echo_table((step, f"{seconds:7.3f} s") for step, seconds in times.items())
        _show_reuse(comms)


def _timed(times: dict[str, float], step: str, work: Callable[[], T]) -> T:
    start = perf_counter()
    result = work()
    times[step] = perf_counter() - start
    return result


def _show_grid(comms: Comms) -> None:
    click.echo(headline(comms))
    positions = comms.run(lambda handle: (handle.rank, handle.coords, handle.xp.__name__))
    rows = [
        (rank, *coords, member["worker"], module, member["device"] or "CPU")
        for member, (rank, coords, module) in zip(comms.members, positions, strict=True)
    ]
    echo_table([("rank", "row", "col", "worker", "arrays", "device"), *rows])


def _prepare(comms: Comms) -> Any:
    """Import the libraries here and on the ranks, so that no job's time includes an import."""
    futures = comms.submit(_import_algorithms)
    _import_algorithms()
    from sklearn.datasets import load_digits

    comms.client.gather(futures)
    return load_digits().data


def _import_algorithms(handle: object = None) -> None:
    for name in ("graph", "ml"):
        importlib.import_module(f"ccl_session.{name}")


def _neighbor_edges(points: Any) -> Any:
    import pandas as pd
    from scipy.spatial.distance import cdist

    distances = cdist(points, points, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    # Pixels are integers, so distances tie. A stable sort gives one graph on every machine.
    nearest = np.argsort(distances, kind="stable")[:, :_NEIGHBORS]
    return pd.DataFrame({"src": np.arange(len(points)).repeat(_NEIGHBORS), "dst": nearest.ravel()})


def _read_edges(comms: Comms, edge_file: str) -> Any:
    from ccl_session import graph

    try:
        with warnings.catch_warnings(record=True) as caught:
            return graph.read_edges(comms, edge_file)
    except ValueError as error:
        for note in _python_advice(error):
            error.add_note(note)
        raise
    finally:
        for warning in caught:
            lines = render(warning.message, {}), *_python_advice(warning.message)
            warn("\n".join(lines), warning.category)


def _python_advice(message: object) -> list[str]:
    """The command has no flags for the reader's arguments, so say where they can be given."""
    listed = " and ".join(f"{name}=" for name in advised_arguments(message))
    note = f"In Python, ccl_session.graph.read_edges takes {listed} for such a file."
    return [note] if listed else []


def _rank_vertices(
    comms: Comms, digits: Any, edge_file: str | None, times: dict[str, float]
) -> None:
    from ccl_session import graph

    if edge_file is None:
        title, edges = f"digits linked to their {_NEIGHBORS} nearest", _neighbor_edges(digits)
        g = _timed(times, "load graph", lambda: graph.Graph.from_edges(comms, edges))
    else:
        title = click.format_filename(edge_file)
        g = _timed(times, "load graph", lambda: _read_edges(comms, edge_file))
    with g:
        scores = _timed(times, "PageRank", lambda: graph.pagerank(g, tol=_TOLERANCE, max_iter=500))
        kind = f"{'weighted ' * g.weighted}{'directed' if g.directed else 'undirected'}"
        size = f"{g.num_vertices:,} vertices, {g.num_edges:,} {kind} edges"
    best = scores.nlargest(_TOP, "pagerank").compute()
    click.echo(f"\nPageRank of {title}: {size}")
    rows = zip(best["vertex"], map("{:#.6g}".format, best["pagerank"]), strict=True)
    echo_table([("vertex", "pagerank"), *rows])


def _cluster(comms: Comms, digits: Any, times: dict[str, float]) -> None:
    from sklearn.cluster import KMeans

    from ccl_session import ml

    # The first rows are one of each digit.
    start = {"n_clusters": _CLUSTERS, "init": digits[:_CLUSTERS], "n_init": 1}
    ours = _timed(times, "k-means", lambda: ml.KMeans(comms=comms, **start).fit(digits))
    models = {"this session": ours, "scikit-learn": KMeans(**start).fit(digits)}
    click.echo(f"\nk-means of {len(digits):,} digits, from the same {_CLUSTERS} centres")
    rows = [(name, f"{model.inertia_:.3f}", model.n_iter_) for name, model in models.items()]
    echo_table([("", "inertia", "steps"), *rows])


def _show_reuse(comms: Comms) -> None:
    stats = comms.stats()
    built = sorted({rank["communicators_created"] for rank in stats})
    click.echo(
        f"\nCommunicators built on each rank: {' or '.join(map(str, built))}, "
        f"for {stats[0]['jobs']} jobs"
    )
