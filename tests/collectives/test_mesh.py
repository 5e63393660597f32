import numpy as np
import pytest

from ccl_session.session.settings import Settings
from tests.threads import ThreadComms


def lines(handle):
    """Each axis's ranks, as the communicator lists them and as a collective finds them."""
    found = {name: axis.allgather_object(handle.rank) for name, axis in handle.axes.items()}
    assert found == {name: axis.ranks for name, axis in handle.axes.items()}
    return list(found.items()), handle.row.ranks, handle.col.ranks


def expected_lines(mesh, rank):
    ranks = np.arange(np.prod(list(mesh.values()))).reshape(list(mesh.values()))
    at = np.unravel_index(rank, ranks.shape)
    axes = [
        (name, ranks[(*at[:i], slice(None), *at[i + 1 :])].tolist()) for i, name in enumerate(mesh)
    ]
    return axes, axes[-1][1], ranks[..., at[-1]].ravel().tolist()


def raise_in_a_call(handle):
    if handle.rank == 0:
        raise KeyError
    handle.world.barrier()


@pytest.mark.parametrize(
    ("mesh", "created"),
    [
        ({"data": 3}, 3),
        ({"data": 3, "model": 2}, 3),
        ({"row": 2, "col": 2}, 3),
        ({"a": 2, "b": 3, "c": 2}, 5),
        ({"world": 2, "row": 1, "col": 2, "d": 1}, 6),
    ],
    ids=str,
)
def test_axes_are_built_once_and_outlive_a_rebuild(mesh, created):
    size = int(np.prod(list(mesh.values())))
    expected = [expected_lines(mesh, rank) for rank in range(size)]
    with ThreadComms(*Settings.resolve(mesh=mesh).grid(size), mesh=mesh, grace=0.05) as comms:
        assert comms.run(lines) == expected
        assert [rank["communicators_created"] for rank in comms.stats()] == [created] * size
        comms.run(lambda handle: handle.state.update(handle.axes))
        with pytest.raises(KeyError):
            comms.run(raise_in_a_call)
        assert comms.run(lines) == expected
        assert all(comms.run(lambda handle: handle.rebuilds and handle.state == handle.axes))


def test_without_a_mesh_the_axes_are_the_column_and_the_row(session):
    def job(handle):
        return list(handle.axes.items()) == [("col", handle.col), ("row", handle.row)]

    assert all(session(2, 2).run(job))


@pytest.mark.parametrize(
    ("settings", "error", "text"),
    [
        ({"mesh": (2, 2)}, TypeError, "must map the names"),
        ({"mesh": {}}, ValueError, "at least one axis"),
        ({"mesh": {0: 2}}, TypeError, "with strings, not 0"),
        ({"mesh": {"a": 2.0}}, TypeError, r"mesh\['a'\] must be an integer"),
        ({"mesh": {"a": -1}}, ValueError, "at least 1"),
        ({"mesh": {"a": 2, "b": 3}, "pcols": 2}, ValueError, "implies pcols=3, not 2"),
        ({"mesh": {"a": 2, "b": 3}, "n_workers": 4}, ValueError, "needs 6 workers, not 4"),
    ],
)
def test_a_bad_mesh_is_refused(settings, error, text):
    with pytest.raises(error, match=text):
        Settings.resolve(**settings)
