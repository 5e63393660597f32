"""Loading a 1 GB CSV file, apart from building the graph, beside pyarrow's own reader."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from distributed import Client, wait
from pyarrow import csv

from benchmarks.harness import Row, local_cluster, seconds
from ccl_session.graph._reading.frame import BLOCK_BYTES, edge_frame
from ccl_session.graph._reading.options import Options

CORES = 2
KINDS = ["integer IDs", "integer IDs and weights", "string IDs"]


def cpu() -> Iterator[Row]:
    pa.set_cpu_count(CORES)
    with (
        local_cluster(CORES) as cluster,
        Client(cluster) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        path = Path(folder, "edges.csv")
        for kind in KINDS:
            rows = write(path, kind)
            assert len(load(client, path, kind)) == len(csv.read_csv(path)) == rows
            ours, peer = partial(load, client, path, kind), partial(csv.read_csv, path)
            wall, used = in_turn(client, {"ours": ours, "peer": peer})
            work = f"Loading a 1 GB CSV, {kind}, {CORES} CPU workers"
            note = f"CPU time {used['ours']:.1f} s against {used['peer']:.1f} s"
            yield Row(work, wall["ours"], "pyarrow.csv.read_csv", wall["peer"], 0.5, note)


def write(path: Path, kind: str, size: int = 10**9) -> int:
    """Writes random edges, and counts them."""
    random, rows, step = np.random.default_rng(0), 0, 1_000_000
    with path.open("wb") as file:
        file.write(b"src,dst,weight\n" if "weights" in kind else b"src,dst\n")
        while file.tell() < size:
            columns = [pa.array(random.integers(10**7, size=step)) for _ in range(2)]
            if "string" in kind:
                columns = [pc.utf8_replace_slice(c.cast("string"), 0, 0, "user") for c in columns]
            if "weights" in kind:
                columns.append(pa.array(random.random(step).round(4)))
            table = pa.table(columns, names=list("abc"[: len(columns)]))
            csv.write_csv(table, file, csv.WriteOptions(include_header=False, quoting_style="none"))
            rows += step
    return rows


def load(client: Client, path: Path, kind: str):
    """Does what ``read_edges`` does, until the workers hold the edges as data frames."""
    options, submit = Options(weight="weights" in kind), partial(client.map, pure=False)
    edges = edge_frame(path, options, submit, client.gather, CORES, BLOCK_BYTES).loaded.persist()
    wait(edges)
    return edges


def release_memory() -> None:
    pa.default_memory_pool().release_unused()


def in_turn(
    client: Client, contenders: Mapping[str, Callable[[], object]], rounds: int = 3
) -> tuple[dict[str, float], dict[str, float]]:
    """Gives the median seconds on the clock, and of CPU in this process and the workers."""

    def used() -> float:
        return time.process_time() + sum(client.run(time.process_time).values())

    wall, cpu = ({name: [] for name in contenders} for _ in range(2))
    for _ in range(rounds):
        for name, work in contenders.items():
            # A file is loaded once, so neither side may reuse the memory of an earlier round.
            while client.cluster.scheduler.tasks:
                time.sleep(0.05)
            time.sleep(0.5)  # The workers drop the results after the scheduler.
            client.run(release_memory)
            release_memory()
            before = used()
            wall[name].append(seconds(work))
            cpu[name].append(used() - before)
    return tuple({name: statistics.median(s) for name, s in t.items()} for t in (wall, cpu))
