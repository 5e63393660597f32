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
    for step in range(8):
        progress(handle, step, 8)
        time.sleep(0.25)

client = Client(n_workers=1, dashboard_address="127.0.0.1:0")
comms = Comms(client, backend="tcp").init()
"""


def execute(notebook, folder):
    """The outputs of all cells."""
    from nbclient import NotebookClient

    NotebookClient(notebook, timeout=150, resources={"metadata": {"path": folder}}).execute()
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
def test_a_long_job_shows_a_bar(tmp_path):
    from nbformat.v4 import new_code_cell, new_notebook

    cells = [SET_UP, "comms.run(long_job)", "client.close()"]
    notebook = new_notebook(cells=[new_code_cell(text) for text in cells])
    execute(notebook, tmp_path)
    shown = "".join(output.get("text", "") for output in notebook.cells[1].outputs)
    assert "long_job" in shown
    assert "/8 [" in shown
