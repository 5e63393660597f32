"""A fit that resumes from any of its checkpoints, on another grid, ends as one that was not cut."""

import pytest
from numpy.testing import assert_allclose

from ccl_session import ml
from ccl_session._common import checkpoints
from tests.ml.support import dataset
from tests.threads import ThreadComms

X, y = (each[:300] for each in dataset("digits"))
FITS = {
    "k-means": (
        ml.KMeans(10, n_init=3, random_state=0),
        ["cluster_centers_", "labels_", "inertia_"],
    ),
    "logistic": (ml.LogisticRegression(C=0.01, tol=1e-9), ["coef_", "intercept_"]),
    "logistic-l1": (ml.LogisticRegression("l1", C=0.01, tol=1e-9), ["coef_"]),
    "nmf-cd": (ml.NMF(3, init="random", random_state=0, tol=0.02), ["components_", "n_iter_"]),
    "nmf-mu": (ml.NMF(3, solver="mu", random_state=0, tol=0.01), ["components_", "n_iter_"]),
}


def calls_made(comms):
    calls = comms.stats()[0]["calls"]["world"]
    return sum(each["calls"] for name, each in calls.items() if name in ("allreduce", "broadcast"))


@pytest.mark.usefixtures("saving_at_every_step")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("l1" in n)) for n in FITS]
)
def test_resuming(name):
    model, attributes = FITS[name]

    def fit(comms):
        with comms:
            model.set_params(comms=comms).fit(X, y)
            return [getattr(model, attribute) for attribute in attributes], calls_made(comms)

    plain, saving = ThreadComms(2, 2), ThreadComms(2, 2)
    saving.can_retry = True
    expected, calls = fit(plain)
    fit(saving)
    count = len(saving.replicas.checkpoints)
    assert (plain.replicas.checkpoints, count > 0) == ([], True)
    for number, shape in [(0, (3, 1)), (count // 2, (1, 5)), (count - 1, (1, 1))]:
        found, fewer = fit(saving.resumed(number, *shape))
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, atol=1e-5)
    assert fewer < calls * 0.75


class Clock:
    now = 0.0


class SlowToSave:
    def __reduce__(self):
        Clock.now += 0.2
        return SlowToSave, ()


def test_checkpoints_are_paced_by_what_they_cost(monkeypatch):
    monkeypatch.setattr(checkpoints, "monotonic", lambda: Clock.now)

    def job(handle):
        timer = checkpoints.CheckpointTimer(handle)
        for _ in range(10_000):
            Clock.now += 0.01
            if timer.is_due():
                timer.save(SlowToSave())

    with ThreadComms(1) as comms:
        comms.can_retry = True
        comms.run(job)
        # The first after 1 s of the 100, and then one for every 10 s.
        assert len(comms.replicas.checkpoints) == 10
        assert calls_made(comms) < 100
