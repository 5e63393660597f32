import pickle

import pytest

from tests.collectives.test_mesh import expected_lines, lines
from tests.helpers import created

MESH = {"<replica>": 2, "data": 1, "model": 2}


def test_a_mesh_on_a_cluster(start, backend):
    comms = start(backend, mesh=MESH)
    expected = [expected_lines(MESH, rank) for rank in range(4)]
    assert (comms.shape, comms.run(lines), created(comms)) == ((2, 2), expected, [5] * 4)
    assert "axis data" in comms.stats()[0]["calls"]
    assert str(MESH) in repr(pickle.loads(pickle.dumps(comms)))
    assert "&lt;replica&gt;=2, data=1, model=2" in comms._repr_html_()
    with pytest.raises(ValueError, match="needs 4 workers, not 3"):
        comms.recover(comms.worker_addresses[:3])
    assert comms.recover().run(lines) == expected
