import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

SET_UP = """
import time
from distributed import Client
from ccl_session import Comms, progress

def long_job(handle):
    while True:
        progress(handle, 3, 8)
        handle.world.barrier()
        time.sleep(0.1)

client = Client(n_workers=2, dashboard_address="127.0.0.1:0")
comms = Comms(client, backend="tcp").init()
"""


def execute(notebook, folder, **options):
    """The outputs of all cells."""
    from nbclient import NotebookClient

    resources = {"metadata": {"path": folder}}
    NotebookClient(notebook, timeout=150, resources=resources, **options).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@each_notebook
def test_it_is_stored_without_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.examples
@each_notebook
def test_it_runs_and_draws(path, tmp_path):
    import nbformat

    outputs = execute(nbformat.read(path, as_version=4), tmp_path)
    assert {"image/png", "text/html"} <= {kind for o in outputs for kind in o.get("data", ())}


@pytest.mark.examples
def test_a_long_job_shows_a_bar_and_the_stop_button_ends_only_it(tmp_path):
    from nbformat.v4 import new_code_cell, new_notebook

    endless = new_code_cell("comms.run(long_job)", metadata={"tags": ["raises-exception"]})
    after = "assert comms.run(lambda handle: handle.world.allreduce(1)) == [2, 2]; client.close()"
    execute(
        new_notebook(cells=[new_code_cell(SET_UP), endless, new_code_cell(after)]),
        tmp_path,
        timeout_func=lambda cell: 4 if cell.source == endless.source else 150,
        interrupt_on_timeout=True,
    )
    shown = "".join(output.get("text", "") for output in endless.outputs)
    assert "long_job" in shown
    assert "3/8 [" in shown


@pytest.mark.examples
def test_rerunning_a_cell_that_shows_its_session_leaves_one(tmp_path):
    from nbformat.v4 import new_code_cell, new_notebook

    again = 'comms = Comms(client, backend="tcp").init()\ncomms'
    check = """
assert _.session_id == comms.session_id
sessions = client.cluster.scheduler.plugins["ccl-session"].state.sessions
deadline = time.monotonic() + 60
while list(sessions) != [comms.session_id]:
    assert time.monotonic() < deadline, list(sessions)
    time.sleep(0.01)
assert "closed" in repr(Out[2]) and comms.run(lambda handle: handle.rank) == [0, 1]
other = Comms(client, backend="tcp").init()
Out[4].destroy()
assert "closed" in repr(comms)
client.close()
"""
    cells = [SET_UP, again, again, again, check]
    assert len(execute(new_notebook(cells=list(map(new_code_cell, cells))), tmp_path)) >= 3
