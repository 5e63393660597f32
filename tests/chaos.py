"""Seeded chaos: random jobs, raises, mismatches, cancellations, kills, freezes and recoveries.

    python -m tests.chaos --backend tcp --rounds 50 --seed 1

Every job's result is checked. Every fault must end in its own error, and in time.

    python -m tests.chaos --backend tcp --kills 100 --seed 1

This kills workers under a graph and ML pipeline with retries instead; see chaos_retries.py.
"""

import argparse
import faulthandler
import logging
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import CancelledError

import pytest
from distributed import Client

from ccl_session import CollectiveMismatchError, Comms, CommsTimeoutError, Request, WorkerLostError
from tests.conftest import backend_options, local_cluster
from tests.helpers import DEADLINE, assert_nothing_left, host, pids, through, until
from tests.topologies import topology_of

#: The ten faults of a round.
FAULTS = {"raise": 3, "mismatch": 2, "return": 1, "cancel": 2, "kill": 1, "freeze": 1}
ERRORS = {
    "raise": ZeroDivisionError,
    "mismatch": CollectiveMismatchError,
    "return": CollectiveMismatchError,
    "cancel": CancelledError,
    "kill": WorkerLostError,
    "freeze": CommsTimeoutError,
}
CALLS = ["allreduce", "allgatherv", "broadcast", "alltoall", "reduce_scatter", "sendrecv"]


def begin(handle, comm, name, count, salt):
    """The result, or for every other call and rank a request."""
    prefix = "i" * ((salt + handle.rank) % 2)
    x = handle.xp.full(count * comm.size, handle.rank + salt)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    special = {
        "allgatherv": lambda: getattr(comm, prefix + name)(x[: count * comm.rank]),
        "broadcast": lambda: getattr(comm, prefix + name)(x, comm.size - 1),
        "sendrecv": lambda: comm.sendrecv(x, after, handle.xp.empty_like(x), before),
    }
    return special.get(name, lambda: getattr(comm, prefix + name)(x))()


def right_checksum(rank, ranks, name, count, salt):
    values = [member + salt for member in ranks]
    by_call = {
        "allreduce": sum(values) * len(ranks),
        "allgatherv": sum(value * place for place, value in enumerate(values)),
        "broadcast": values[-1] * len(ranks),
        "alltoall": sum(values),
        "reduce_scatter": sum(values),
        "sendrecv": values[ranks.index(rank) - 1] * len(ranks),
    }
    return count * by_call[name]


def job(handle, program, fault=None, victim=None, when=None):
    outcomes = []
    for step, (comm, name, count, salt) in enumerate(program):
        if (handle.rank, step) == (victim, when):
            if fault == "return":
                return None
            if fault == "mismatch":
                handle.world.allreduce(handle.xp.ones(3), "max")
            elif fault in ("kill", "freeze"):
                os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            elif fault == "raise":
                raise ZeroDivisionError
            while fault == "cancel":
                handle.world._core.abort_signal.check()
                time.sleep(0.01)
        outcomes.append(begin(handle, getattr(handle, comm), name, count, salt))
    handle.world.barrier()
    results = [o.wait() if isinstance(o, Request) else o for o in reversed(outcomes)]
    return [int(host(result.sum())) for result in reversed(results)]


def expected(shape, program):
    prows, pcols = shape
    world, results = list(range(prows * pcols)), []
    for rank in world:
        row, col = divmod(rank, pcols)
        groups = {"world": world, "row": world[row * pcols :][:pcols], "col": world[col::pcols]}
        results.append([right_checksum(rank, groups[comm], *call) for comm, *call in program])
    return results


class Chaos:
    def __init__(self, client, comms, seed):
        self.client, self.comms, self.random = client, comms, random.Random(seed)

    def program(self):
        choose = self.random.choice
        return [
            (choose(["world", "row", "col"]), choose(CALLS), choose([0, 1, 900, 100_000]), step)
            for step in range(self.random.randint(1, 6))
        ]

    def good_job(self):
        program, method = self.program(), self.random.choice(["run", "submit"])
        assert through(method, self.comms)(job, program) == expected(self.comms.shape, program)

    def fault(self, fault):
        comms, random = self.comms, self.random
        program, victim, processes = self.program(), random.randrange(comms.size), pids(comms)
        args = job, program, fault, victim, random.randrange(len(program))
        launcher = comms.options(timeout=1.5 if fault == "freeze" else None)
        behind = self.program()
        with pytest.raises(ERRORS[fault]) as caught:  # noqa: PT012
            if fault == "cancel" or random.random() < 0.5:
                futures, queued = launcher.submit(*args), comms.submit(job, behind)
                if fault == "cancel":
                    time.sleep(random.random() * 0.05)
                    random.choice(futures).cancel()
                futures[random.randrange(comms.size)].result(DEADLINE)
            else:
                queued = None
                launcher.run(*args)
        if fault in ("kill", "freeze"):
            assert caught.value.ranks == [victim], caught.value
        if fault == "freeze":
            os.kill(processes[victim], signal.SIGCONT)
        if queued and fault == "kill":
            assert all(isinstance(f.exception(DEADLINE), WorkerLostError) for f in queued)
        elif queued:
            assert [f.result(DEADLINE) for f in queued] == expected(comms.shape, behind)
        killed = processes[victim] if fault == "kill" else None
        if killed or random.random() < 0.05:
            if comms.size < 3 or random.random() < 0.5:
                until(lambda: len(self.worker_pids() - {killed}) == 4)
            comms.recover()
        # A recovery would hide that the fault has crashed another worker too.
        assert set(processes) - {killed} <= self.worker_pids()

    def worker_pids(self):
        # Not addresses, because a new worker may get the address of one that was killed.
        return self.client.run_on_scheduler(
            lambda dask_scheduler: {worker.pid for worker in dask_scheduler.workers.values()}
        )


def unleash(client, backend, rounds, seed):
    """On a cluster of four workers with nannies. Counts the faults of each kind."""
    seen = Counter()
    options = backend_options(backend)
    with topology_of(client, backend), Comms(client, timeout=DEADLINE, **options) as comms:
        chaos = Chaos(client, comms, seed)
        faults = list(Counter(FAULTS).elements()) * rounds
        chaos.random.shuffle(faults)
        for fault in faults:
            chaos.fault(fault)
            seen[fault] += 1
            chaos.good_job()
    assert_nothing_left(client)
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    hosts = [name + topology for name in ("tcp", "ucx") for topology in ("", "-network", "-mixed")]
    parser.add_argument("--backend", default="tcp", choices=[*hosts, "gpu"])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--worker-port",
        default=0,
        help="a range such as 9000:9003 makes new workers reuse addresses",
    )
    options = parser.parse_args()
    faulthandler.dump_traceback_later(60 + 100 * options.rounds, exit=True)
    from tests import (  # Workers then import the jobs instead of unpickling them.
        chaos,
        chaos_retries,
    )

    cluster = local_cluster(4, silence_logs=logging.ERROR, worker_port=options.worker_port)
    with cluster, Client(cluster) as client:
        start = time.monotonic()
        if options.kills:
            logging.getLogger("ccl_session").setLevel(logging.ERROR)
            seen, sizes = chaos_retries.unleash_on_pipeline(
                client,
                options.backend,
                options.kills,
                options.seed,
                on_pass=lambda: faulthandler.dump_traceback_later(5 * DEADLINE, exit=True),
            )
            print(f"passes of the pipeline, by the session's size at their end: {dict(sizes)}")
        else:
            seen = chaos.unleash(client, options.backend, options.rounds, options.seed)
        print(f"{dict(seen)} in {time.monotonic() - start:.0f} s: no hang, no wrong result")
