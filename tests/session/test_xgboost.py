"""The recipe of docs/xgboost.md, and what failures do to it."""

import os
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from ccl_session import Comms, CommsError, CommsTimeoutError, WorkerLostError
from ccl_session.compat.xgboost import with_communicator
from tests.helpers import DEADLINE, listeners
from tests.test_docs import ROOT, blocks

xgboost = pytest.importorskip("xgboost")

# With few distinct values, every split of the rows gives the same histogram bins.
X = np.random.default_rng(0).integers(1, 9, (300, 4)).astype(float)
y = X[:, 0] * X[:, 1]
PARAMS = {"nthread": 1, "max_depth": 3, "base_score": 20}


@pytest.fixture(scope="module")
def train():
    exec(blocks(ROOT / "docs" / "xgboost.md")[0], names := {"__name__": "__main__"})
    return names["train"]


@pytest.fixture
def comms(session):
    return session(3, 1)


def assert_trains(comms, train, data=X, rows=None):
    data, target = data[:rows], y[:rows]
    shards = comms.distribute(data)
    # A rank that is still in XGBoost would hold this job up for XGBoost's 600 s.
    booster = comms.run(train, shards, comms.distribute(target, like=shards), PARAMS, 5)[0]
    alone = xgboost.train(PARAMS, xgboost.QuantileDMatrix(data, target, nthread=1), 5)
    np.testing.assert_allclose(booster.inplace_predict(data), alone.inplace_predict(data), 1e-5)


def test_the_model_is_that_of_one_process(session, comms, train):
    before = comms.run(lambda handle: listeners())
    for data in (X, pd.DataFrame(X, columns=list("abcd")), scipy.sparse.csr_matrix(X)):
        assert_trains(comms, train, data)
    assert_trains(comms, train, rows=2)  # The last rank has none.
    assert_trains(session(1), train)
    assert comms.run(lambda handle: listeners()) == before


def failing(handle, rank, when, fail):
    def at(moment):
        if (handle.rank, moment) == (rank, when):
            fail()

    class Failing(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            at("training")

    def fit():
        at("loading")
        xgboost.train(PARAMS, xgboost.QuantileDMatrix(X, y, nthread=1), 5, callbacks=[Failing()])

    at("before")
    with_communicator(handle, fit)


@pytest.mark.parametrize(("rank", "when"), [(1, "before"), (2, "loading"), (0, "training")])
def test_a_rank_raises(comms, train, rank, when):
    before = comms.run(lambda handle: set(listeners()))
    with pytest.raises(ZeroDivisionError) as caught:
        comms.run(failing, rank, when, lambda: 1 / 0)
    assert f"rank {rank}" in "".join(caught.value.__notes__)
    assert_trains(comms, train)
    # XGBoost listens on one port for each communicator, which it keeps if it has deadlocked.
    for old, (new, stuck) in zip(before, comms.run(leftovers), strict=True):
        assert len(new - old) <= stuck


def leftovers(handle):
    return set(listeners()), sum(thread.name == "XGBoost" for thread in threading.enumerate())


def test_a_rank_that_never_leaves_xgboost_holds_up_no_job(comms, train, flag):
    def job(handle, released):
        with_communicator(handle, released.wait if handle.rank else lambda: 1 / 0)

    try:
        with pytest.raises(ZeroDivisionError):
            comms.run(job, released := flag("released"))
        assert_trains(comms, train)
        assert all(stuck for _, stuck in comms.run(leftovers)[1:])
    finally:
        released.set()


def test_xgboost_s_own_error_is_the_one_reported(comms, train):
    labels = comms.distribute(np.append(y[:-1], np.nan))
    with pytest.raises(xgboost.core.XGBoostError, match="Label contains NaN"):
        comms.run(train, comms.distribute(X), labels, PARAMS, 5)
    assert_trains(comms, train)


def test_job_timeout_ends_the_training(comms, train):
    shards = comms.distribute(X), comms.distribute(y)
    with pytest.raises(CommsTimeoutError):
        comms.options(job_timeout=0.5).run(train, *shards, PARAMS, 10**9)
    assert_trains(comms, train)


def test_a_silent_rank_is_waited_for_only_so_long(comms, flag):
    def job(handle, released):
        def allreduce():
            xgboost.collective.allreduce(np.ones(1), xgboost.collective.Op.SUM)

        with_communicator(handle, released.wait if handle.rank == 1 else allreduce, timeout=1)

    try:
        with pytest.raises(xgboost.core.XGBoostError, match="Poll timeout"):
            comms.run(job, released := flag("released"))
    finally:
        released.set()


def dying_as_it_joins(handle):
    if handle.rank == 1:
        xgboost.collective.init = lambda **options: os._exit(1)
    with_communicator(handle, int)


@pytest.mark.parametrize(
    "job",
    [(failing, 0, "training", lambda: os._exit(1)), (dying_as_it_joins,)],
    ids=["the tracker's rank", "as it joins"],
)
def test_a_rank_dies(bare, train, job):
    with Comms(bare, backend="tcp", timeout=DEADLINE).init([0, 1, 2]) as comms:
        with pytest.raises(WorkerLostError):
            comms.run(*job)
        assert_trains(comms.recover(), train)
        assert comms.size == 2


def test_misuse(comms):
    def nested(handle):
        with_communicator(handle, lambda: with_communicator(handle, int))

    with pytest.raises(CommsError, match="has a communicator in this thread already"):
        comms.run(nested)
    with pytest.raises(ValueError, match="timeout must be a positive number of whole seconds"):
        comms.run(lambda handle: with_communicator(handle, int, timeout=0.5))
