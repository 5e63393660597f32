"""Allreduce between two network namespaces, beside MPICH over TCP. It needs root."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from distributed import Client

from benchmarks.calls import label
from benchmarks.collectives import ALLREDUCE_GOALS, slowest
from benchmarks.harness import Row, medians
from benchmarks.mpi import mpi_ranks
from ccl_session import Comms
from tests.namespaces import SUBNET, bridged_namespaces

SCHEDULER = f"tcp://{SUBNET}.1:8786"
#: MPICH's two network modules, each held to TCP. The faster one is the peer.
MPICH_MODULES = {
    "ofi": {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "eth0"},
    "ucx": {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0"},
}


def _inside(namespace: str) -> list[str]:
    return ["ip", "netns", "exec", namespace]


def cpu() -> Iterator[Row]:
    if os.geteuid() != 0:
        print("Skipped: making network namespaces needs root.", file=sys.stderr)
        return
    with bridged_namespaces(2) as (head, *hosts), ExitStack() as stack:
        options = ["--interface", "eth0", "--no-dashboard"]
        worker = ["worker", SCHEDULER, "--nthreads", "1", "--no-nanny"]
        for name, role in [(head, ["scheduler"]), *((host, worker) for host in hosts)]:
            command = [*_inside(name), sys.executable, "-m", "dask", *role, *options]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
        command = [*_inside(head), sys.executable, "-m", __spec__.name, *hosts]
        yield from pickle.loads(subprocess.check_output(command))


def _rows(hosts: list[str]) -> Iterator[Row]:
    """Runs in the namespace of the bridge."""
    with Client(SCHEDULER, timeout=60) as client, ExitStack() as stack:
        contenders = {}
        for backend in ("tcp", "ucx"):
            comms = Comms(client, backend=backend, n_workers=2, shared_memory=False)
            contenders[backend] = partial(slowest, stack.enter_context(comms))
        for module, variables in MPICH_MODULES.items():
            variables = variables | {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": module}
            ranks = mpi_ranks(list(map(_inside, hosts)), **variables)
            contenders[f"MPICH ({module})"] = stack.enter_context(ranks)
        for nbytes in ALLREDUCE_GOALS:
            calls = {name: partial(time, "allreduce", nbytes) for name, time in contenders.items()}
            times = medians(calls, rounds=5)
            peer = min((name for name in times if name.startswith("MPICH")), key=times.get)
            for backend in ("tcp", "ucx"):
                work = f"{backend} allreduce, 2 namespaces, {label(nbytes)}"
                yield Row(work, times[backend], peer, times[peer], 1)


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(list(_rows(sys.argv[1:]))))
