"""Ranks of MPICH that sleep between measurements, so that they can take turns with a session."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

from benchmarks.calls import time_mpi


@contextmanager
def mpi_ranks(
    prefixes: Sequence[Sequence[str]], **variables: str
) -> Iterator[Callable[[str, int], float]]:
    """Starts a rank behind each command prefix. Yields what times a call on the slowest."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with ExitStack() as stack:
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        listener = stack.enter_context(Listener(address, backlog=len(prefixes)))
        command = [shutil.which("mpiexec", path=search) or "mpiexec"]
        for prefix in prefixes:
            command += ["-n", "1", *prefix, sys.executable, "-m", __spec__.name, address, ":"]
        stack.enter_context(subprocess.Popen(command[:-1], env=os.environ | variables))
        ranks = [stack.enter_context(listener.accept()) for _ in prefixes]

        def measure(name: str, nbytes: int) -> float:
            for rank in ranks:
                rank.send((name, nbytes))
            return max(rank.recv() for rank in ranks)

        yield measure


if __name__ == "__main__":
    with Client(sys.argv[1]) as connection, suppress(EOFError):
        while True:
            connection.send(time_mpi(*connection.recv()))
