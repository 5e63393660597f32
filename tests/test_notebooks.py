import json
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.conftest import local_cluster

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
#: What is saved of a finished progress bar.
EMPTY = {"text/plain": ""}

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
    """Fill in the notebook's outputs, and return all that it displayed on the way, by MIME type."""
    from nbclient import NotebookClient

    displayed = defaultdict(list)

    class RecordingClient(NotebookClient):
        def process_message(self, msg, cell, cell_index):
            for mime_type, value in msg["content"].get("data", {}).items():
                displayed[mime_type].append(value)
            return super().process_message(msg, cell, cell_index)

    resources = {"metadata": {"path": folder}}
    RecordingClient(notebook, timeout=150, resources=resources, **options).execute()
    return dict(displayed)


@each_notebook
def test_it_is_stored_without_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.examples
@each_notebook
def test_it_runs_and_draws(path, tmp_path):
    import nbformat

    assert {"image/png", "text/html"} <= set(execute(nbformat.read(path, as_version=4), tmp_path))


@pytest.mark.examples
def test_a_long_job_shows_a_bar_and_the_stop_button_ends_only_it(tmp_path):
    from nbformat.v4 import new_code_cell, new_notebook

    endless = new_code_cell("comms.run(long_job)", metadata={"tags": ["raises-exception"]})
    after = "assert comms.run(lambda handle: handle.world.allreduce(1)) == [2, 2]; client.close()"
    displayed = execute(
        new_notebook(cells=[new_code_cell(SET_UP), endless, new_code_cell(after)]),
        tmp_path,
        timeout_func=lambda cell: 4 if cell.source == endless.source else 150,
        interrupt_on_timeout=True,
    )
    assert any("long_job" in line and "3/8 [" in line for line in displayed["text/plain"])
    assert [o.data for o in endless.outputs if o.output_type != "error"] == [EMPTY]


@pytest.mark.examples
def test_finished_bars_leave_one_empty_output_and_names_stay_text(tmp_path):
    from nbformat.v4 import new_code_cell, new_notebook

    definitions = """
from ccl_session.session.client import progress_bars

progress_bars._DELAY_SECONDS = 0.1

def slow_job(handle, steps=4):
    for step in range(steps):
        progress(handle, step, steps)
        time.sleep(0.3)
"""
    loop = new_code_cell("for i in range(3): comms.options(name=f'<b>fit {i}</b>').run(slow_job)")
    # This bar appears under one cell, and its job ends during the next.
    submit = new_code_cell("futures = comms.submit(slow_job, 12); time.sleep(2)")
    wait = new_code_cell("client.gather(futures); comms.destroy(); client.close()")
    cells = [new_code_cell(SET_UP + definitions), loop, submit, wait]
    displayed = execute(new_notebook(cells=cells), tmp_path)

    assert list(displayed) == ["text/plain"]
    names = {line.partition(":")[0] for line in displayed["text/plain"]}
    assert {"<b>fit 0</b>", "<b>fit 1</b>", "<b>fit 2</b>", "slow_job"} <= names
    saved = [[output.get("data") for output in cell.outputs] for cell in (loop, submit, wait)]
    assert saved == [[EMPTY], [EMPTY], []]


@pytest.mark.examples
def test_the_notebooks_extra_serves_the_dask_dashboard():
    with local_cluster(0, scheduler_kwargs={"dashboard": True}) as cluster:
        connection = HTTPConnection("127.0.0.1", cluster.scheduler.http_server.port, timeout=60)
        with closing(connection):
            connection.request("GET", "/status")
            # Without bokeh, Dask serves a page that only says how to install it.
            assert "Bokeh.embed" in connection.getresponse().read().decode()


@pytest.mark.examples
def test_rerunning_a_cell_that_shows_its_session_leaves_one(tmp_path):
    from nbformat.v4 import new_code_cell, new_notebook

    again = 'comms = Comms(client, backend="tcp").init()\ncomms'
    check = """
assert _.session_id == comms.session_id
sessions = client.cluster.scheduler.plugins["ccl-session"].coordinator.sessions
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
    displayed = execute(new_notebook(cells=list(map(new_code_cell, cells))), tmp_path)
    assert len(displayed["text/html"]) == 3
