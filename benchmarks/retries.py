"""What retries cost while no worker is lost: whole calls, beside the same without retries."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from distributed import Client

from benchmarks.harness import Row, local_cluster, medians, per_call, seconds
from ccl_session import Comms, graph, ml

WORKERS, ROUNDS = 2, 3
Work = Callable[[], object]


def _fits(comms: Comms) -> dict[str, Work]:
    """Each takes several seconds, so that it saves checkpoints."""
    random = np.random.default_rng(0)
    X = random.random((200_000, 64), np.float32) ** 4
    rows, blocks = comms.distribute(X), comms.distribute(X, layout="blocks")
    logits = X @ random.normal(size=(64, 10)) + random.gumbel(size=(len(X), 10))
    y = comms.distribute(logits.argmax(axis=1), like=rows)
    web = graph.Graph.from_edges(comms, graph.rmat_edges(19))
    kmeans = ml.KMeans(64, init=X[:64], tol=0, max_iter=100, comms=comms)
    return {
        "PageRank, 300 steps, R-MAT scale 19": partial(graph.pagerank, web, tol=0, max_iter=300),
        "k-means, 100 steps, 200,000 x 64": partial(kmeans.fit, rows),
        "Logistic regression, 10 classes": partial(ml.LogisticRegression(comms=comms).fit, rows, y),
        "NMF, 100 steps, 8 components": partial(
            ml.NMF(8, tol=0, max_iter=100, comms=comms).fit, blocks
        ),
    }


def _saves(comms: Comms) -> tuple[int, float]:
    """The checkpoints saved so far, and the seconds that the slowest rank has spent on that."""
    calls = [rank["calls"]["world"].get("checkpoint.save") for rank in comms.stats()]
    return (calls[0]["calls"], max(each["seconds"] for each in calls)) if calls[0] else (0, 0.0)


def cpu() -> Iterator[Row]:
    with (
        local_cluster(WORKERS) as cluster,
        Client(cluster) as client,
        Comms(client, backend="tcp") as plain,
        Comms(client, backend="tcp", retries=1) as retried,
    ):
        for (name, without), ours in zip(
            _fits(plain).items(), _fits(retried).values(), strict=True
        ):
            before = _saves(retried)
            contenders = {"ours": partial(seconds, ours), "peer": partial(seconds, without)}
            times = medians(contenders, ROUNDS)
            count, spent = (np.array(_saves(retried)) - before) / (ROUNDS + 1)
            note = f"{count:.1f} checkpoints, whose transfers take {spent / times['ours']:.1%}"
            yield Row(name, times["ours"], "without retries", times["peer"], 0.95, note)

        def submit(comms: Comms) -> object:
            return client.gather(comms.submit(lambda handle: None))

        times = medians(
            {comms.session_id: per_call(partial(submit, comms), 20) for comms in (plain, retried)}
        )
        ours, theirs = times[retried.session_id], times[plain.session_id]
        yield Row("`submit` of an empty job", ours, "without retries", theirs)
