"""The chaos script's mode for retries: a pipeline that handles no failure, while workers die.

Every pass must give the answers of an undisturbed one.
"""

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from ccl_session import Comms, graph, ml
from ccl_session._common import checkpoints
from ccl_session.session.messages import PLUGIN_NAME
from ccl_session.session.scheduler.job import Job
from ccl_session.session.scheduler.rendezvous import Rendezvous
from tests.conftest import backend_options
from tests.helpers import DEADLINE, assert_nothing_left, host
from tests.topologies import topology_of

MOMENTS = ["any time", "a checkpoint", "a recovery", "a later attempt"]
_random = np.random.default_rng(0)
EDGES = pd.DataFrame(_random.integers(0, 20_000, (80_000, 2)), columns=["src", "dst"])
X = _random.random((12_000, 12)) + np.repeat(np.eye(12)[:4] * 2, 3000, axis=0)
y = X @ _random.normal(size=12) + _random.normal(size=len(X)) > 0


def own_iteration(handle, x, positions):
    step, total = handle.checkpoint.load() or (0, np.zeros(5000))
    for step in range(step + 1, 6):  # noqa: B020
        total += step * handle.world.allreduce(float(host(x)[:, 0] @ positions))
        handle.checkpoint.save((step, total))
    return host(x)[:, :2] * total[0]


def pipeline(comms):
    """Results stay on the cluster until the end, so they too must outlive the kills."""
    comms.run(save_often)
    x = comms.distribute(da.from_array(X, chunks=(1000, 12)))
    own = comms.collect(comms.submit(own_iteration, x, x.positions), like=x).to_dask()
    web = graph.Graph.from_edges(comms, dd.from_pandas(EDGES, npartitions=5))
    social = graph.Graph.from_edges(comms, EDGES, directed=False)
    frames = [
        graph.pagerank(web, personalization={1: 1, 2: 3}, tol=0, max_iter=30),
        graph.bfs(social, 0)[["vertex", "distance"]],
        graph.core_number(social),
    ]
    kmeans = ml.KMeans(4, init=X[::3000], tol=0, comms=comms).fit(x)
    logistic = ml.LogisticRegression(tol=1e-9, comms=comms).fit(X, y)
    start = {"W": np.ones((len(X), 2)) + X[:, :2], "H": X[:2] + 0.1}
    nmf = ml.NMF(2, init="custom", tol=0, max_iter=15, comms=comms)
    w = nmf.fit_transform(da.from_array(X, chunks=(3000, 12)), **start)
    lazy = [own, kmeans.predict(x).to_dask(), w, *frames]
    own, labels, w, *frames = comms.client.gather([comms.client.compute(each) for each in lazy])
    tables = [frame.sort_values("vertex").to_numpy(float, na_value=-1) for frame in frames]
    return [own, labels, w, kmeans.cluster_centers_, logistic.coef_, nmf.components_, *tables]


def save_often(handle):
    checkpoints.LEAST_SECONDS, checkpoints.WORK_PER_SAVE = 0.02, 2


def save_as_usual(seconds=checkpoints.LEAST_SECONDS, work=checkpoints.WORK_PER_SAVE):
    checkpoints.LEAST_SECONDS, checkpoints.WORK_PER_SAVE = seconds, work


class Killer(threading.Thread):
    """Kills one worker at a time, at chosen moments. It reads the scheduler of this process."""

    def __init__(self, scheduler, kills, seed):
        super().__init__(daemon=True)
        self.scheduler, self.coordinator = scheduler, scheduler.plugins[PLUGIN_NAME].coordinator
        self.kills, self.random, self.seen = kills, random.Random(seed), Counter()
        # IDs, because a new worker may get the address of one that was killed.
        self.is_stopped, self.killed = False, set()
        self.last_kill = time.monotonic()

    def living(self):
        workers = list(self.scheduler.workers.values())
        return {worker.address for worker in workers if worker.server_id not in self.killed}

    def is_now(self, moment):
        operations = [op for op in list(self.coordinator.operations.values()) if not op.failure]
        jobs = [op for op in operations if isinstance(op, Job) and op.pending]
        return {
            "any time": True,
            "a checkpoint": any(job._checkpoints._requests for job in jobs),
            "a recovery": any(isinstance(op, Rendezvous) and op.workers for op in operations),
            "a later attempt": any(job._retry.is_retry for job in jobs),
        }[moment]

    def is_one_loss_safe(self):
        """Results outlive one loss at a time, so their second copies must have been made again."""
        entries = list(self.coordinator.replicas.entries.items())
        living = self.living()
        return (
            len(living) == len(self.scheduler.workers)
            and len(living) >= 3
            and all(
                entry.inline or len(entry.holders & living) > 1 or key.startswith("checkpoint")
                for key, entry in entries
            )
        )

    def run(self):
        while self.seen.total() < self.kills and not self.is_stopped:
            # A recovery and a later attempt follow from the kill before, and are soon over.
            while len(self.living()) < 4 and not self.is_stopped:
                time.sleep(0.01)
            time.sleep(self.random.random())
            self.kill_at(self.random.choice(MOMENTS[:2]))
            self.kill_at(self.random.choice(MOMENTS[2:]))

    def kill_at(self, moment):
        deadline = time.monotonic() + 2
        while self.seen.total() < self.kills and not self.is_stopped:
            moment = moment if time.monotonic() < deadline else "any time"
            with contextlib.suppress(RuntimeError, AttributeError):  # The loop changes things.
                if self.is_now(moment) and self.is_one_loss_safe():
                    victim = self.random.choice(list(self.scheduler.workers.values()))
                    os.kill(victim.pid, signal.SIGKILL)
                    self.killed.add(victim.server_id)
                    self.last_kill = time.monotonic()
                    self.seen[moment] += 1
                    return
            time.sleep(0.001)


def unleash_on_pipeline(client, backend, kills, seed, on_pass=lambda: None):
    """On a local cluster of four workers with nannies. Counts the kills at each kind of moment."""
    scheduler, sizes = client.cluster.scheduler, Counter()
    # Without n_workers, a recovery takes whichever workers are back, so the grid keeps changing.
    options = backend_options(backend) | {"min_workers": 2, "retries": 100, "timeout": DEADLINE}
    with topology_of(client, backend), Comms(client, **options) as comms:
        expected = pipeline(comms)
        killer = Killer(scheduler, kills, seed)
        killer.start()
        try:
            while killer.is_alive():
                on_pass()
                assert time.monotonic() < killer.last_kill + 2 * DEADLINE, (
                    f"no kill is safe: {killer.living()}, {killer.coordinator.replicas.entries}"
                )
                for ours, theirs in zip(pipeline(comms), expected, strict=True):
                    assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9)
                sizes[comms.size] += 1
        finally:
            killer.is_stopped = True
            killer.join()
    client.wait_for_workers(4, DEADLINE)
    assert_nothing_left(client)
    client.run(save_as_usual)
    return killer.seen, sizes
