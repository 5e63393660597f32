"""Runs the benchmarks, and prints Markdown tables: python -m benchmarks [--gpu] [NAME...]"""

from __future__ import annotations

import argparse
import importlib
import os
import platform
from importlib import metadata

from benchmarks.harness import Row

NAMES = [
    "jobs",
    "collectives",
    "network",
    "nccl",
    "graphs",
    "centrality",
    "communities",
    "similarity",
    "edge_files",
    "gpu_graphs",
    "kmeans",
    "estimators",
    "gpu_estimators",
    "pytorch",
    "failures",
    "retries",
]
PACKAGES = [
    "distributed",
    "numpy",
    "scipy",
    "scikit-learn",
    "torch",
    "mpich",
    "networkit",
    "dask-ml",
]


def show_time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = next(
        u for u in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if seconds * u[1] >= 1 or u[1] == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def show(row: Row) -> str:
    ratio = goal = ""
    if row.peer is not None:
        ratio = f"{row.peer / row.ours:.2f}"
        if row.goal is not None:
            goal = f"{row.goal:g}: {'met' if row.peer / row.ours >= row.goal else '**missed**'}"
    cells = row.work, show_time(row.ours), row.peer_name or "", show_time(row.peer), ratio, goal
    return f"| {' | '.join(cells)} | {row.note} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--gpu", action="store_true", help="the rows that need a GPU")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(unknown)}; there are {', '.join(NAMES)}")
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    for name in options.names or NAMES:
        rows = getattr(
            importlib.import_module(f"benchmarks.{name}"), "gpu" if options.gpu else "cpu", None
        )
        if rows is not None:
            print(f"\n## {name}\n\n| work | ours | peer | peer's | peer / ours | goal | note |")
            print("|" + " --- |" * 7)
            for row in rows():
                print(show(row), flush=True)


if __name__ == "__main__":
    main()
