"""A cluster of worker processes on this machine, which no other machine can reach."""

from __future__ import annotations

import logging

from dask.system import CPU_COUNT
from distributed import Nanny, Scheduler, SpecCluster

from ccl_session.cli.gpus import Gpus

_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
#: NCCL and UCX log to standard output, which belongs to the command's result.
_LOG_TO_STDERR = "import os; os.dup2(2, 1)"
#: Ctrl-C reaches all of a terminal's processes. Only the command acts on it, and stops the workers.
_IGNORE_INTERRUPT = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"


def local_cluster(n_workers: int, gpus: Gpus, verbose: bool) -> SpecCluster:
    """Start the cluster. ``LocalCluster`` would give all workers one environment, so one GPU."""
    level = logging.WARNING if verbose else logging.CRITICAL
    options = _LOOPBACK | {
        "nthreads": max(CPU_COUNT // n_workers, 1),
        # A rank's arrays cannot be spilled, so a memory limit would only kill it early.
        "memory_limit": 0,
        "silence_logs": level,
        "preload": [_LOG_TO_STDERR, _IGNORE_INTERRUPT],
    }
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": _LOOPBACK | {"port": 0}},
        workers={
            worker: {"cls": Nanny, "options": options | {"env": gpus.environment(worker)}}
            for worker in range(n_workers)
        },
        silence_logs=level,
    )
