import dask
import pytest

from ccl_session import CommsError, SessionClosedError
from ccl_session.compat import cugraph
from tests.compat.pinned import on_each_member


@pytest.fixture(autouse=True)
def _on_cpus(client):
    with client.as_current(), dask.config.set({"ccl-session.backend": "tcp"}):
        yield
        cugraph.destroy()


@pytest.mark.parametrize(
    ("arguments", "partition"),
    [
        ({"p2p": True}, (3, 2, 1)),
        ({"partition_type": 2}, (2, 3, 2)),
        ({"prows": 1}, (1, 6, 1)),
        ({"pcols": 1, "partition_type": 2}, (6, 1, 2)),
    ],
)
def test_the_grid(arguments, partition):
    cugraph.initialize(**arguments)
    assert cugraph.get_2D_partition() == partition


def test_getters_on_the_client_and_on_workers(client):
    def look(session_id):
        handle = cugraph.get_handle(session_id)
        return cugraph.get_n_workers(session_id), handle.row.allreduce(1)

    cugraph.initialize(prows=2)
    assert on_each_member(cugraph.get_comms(), look) == [(6, 3)] * 6
    ranks = client.run(cugraph.get_worker_id, cugraph.get_session_id())
    assert cugraph.rank_to_worker(client) == {rank: worker for worker, rank in ranks.items()}
    assert cugraph.get_workers() == sorted(ranks, key=ranks.get)


def test_destroy_forgets_everything():
    cugraph.initialize()
    comms = cugraph.get_comms()
    with pytest.raises(CommsError, match="call destroy"):
        cugraph.initialize()
    cugraph.destroy()
    getters = cugraph.get_comms, cugraph.get_workers, cugraph.get_session_id
    assert [getter() for getter in (*getters, cugraph.get_2D_partition)] == [None] * 4
    assert cugraph.get_n_workers() == 6
    for use in (comms.stats, cugraph.rank_to_worker):
        with pytest.raises(SessionClosedError):
            use()


def test_a_given_session_is_adopted_if_its_grid_agrees(client):
    with cugraph.raft.Comms(client=client, n_workers=2) as comms:
        with pytest.raises(ValueError, match=r"prows=1 .* grid \(2, 1\)"):
            cugraph.initialize(comms, prows=1)
        assert not cugraph.is_initialized()
        cugraph.initialize(comms)
        assert (cugraph.get_comms(), cugraph.get_n_workers()) == (comms, 2)


def test_a_grid_that_does_not_fit_leaves_no_session():
    with pytest.raises(ValueError, match="does not fit 6 workers"):
        cugraph.initialize(prows=4)
    assert not cugraph.is_initialized()
