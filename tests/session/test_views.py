"""What a person sees: views, progress, traces, logs, and the settings' schema."""

import asyncio
import json
import logging
import re
import time
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from unittest import mock

import dask
import distributed
import jsonschema
import numpy as np
import pandas as pd
import pytest
import yaml

from ccl_session import Comms, progress
from ccl_session.session.client import progress_bars
from ccl_session.session.client.layout import RowLayout
from ccl_session.session.client.reprs import shards_html, shards_text
from tests.helpers import sums, until


def test_views_work_during_a_hang(bare, start, flag):
    assert "not initialized" in repr(Comms(bare))
    assert "not initialized" in Comms(bare)._repr_html_()
    comms, go = start(), flag("go")
    comms.run(sums)
    hanging = comms.submit(lambda handle: handle.world.barrier() if handle.rank else go.wait())
    html = comms._repr_html_()
    assert "live, backend tcp, grid 2x2" in repr(comms)
    assert all(worker in html for worker in comms.worker_addresses)
    assert [html.count(text) for text in (">world<", ">row<", ">col<", ">32 B<")] == [1, 1, 1, 3]
    go.set()
    hanging[0].exception()


def test_names_stay_text_in_html(session):
    shards = session(2, 1).distribute(pd.DataFrame({"<script>": [1, 2, 3]}))
    assert "&lt;script&gt;" in shards._repr_html_()
    assert "<script>" not in shards._repr_html_()
    assert repr(shards) == "<Shards: DataFrame of shape (3, 1), rows by rank [2, 1]>"


def test_shards_that_are_gone_show_why():
    facts = pd.Series([], dtype="int8"), RowLayout.even(2, 3)
    assert shards_text(*facts, "lost") == "<Shards: int8 Series of shape (3,), lost>"
    assert ">1 row<" in shards_html(*facts)
    assert "rank" not in shards_html(*facts, "lost")
    assert ">lost<" in shards_html(*facts, "lost")


def test_traffic_adds_up_but_time_does_not(session):
    comms = session(2, 1)
    traffic = {rank: {"world": {"calls": 3, "bytes": 8, "seconds": 2 + rank}} for rank in (0, 1)}
    with mock.patch.object(comms._proxy, "traffic", traffic):
        cells = re.findall(r">([^<]+)</td>", comms._repr_html_())
    assert cells[-4:] == ["world", "6", "16 B", "3.00 s"]


@pytest.mark.parametrize("setting", [True, None])
def test_progress_shows_only_to_a_person_even_in_one_long_step(
    session, capsys, monkeypatch, setting
):
    monkeypatch.setattr(progress_bars, "_DELAY_SECONDS", 0.05)
    monkeypatch.setattr(progress_bars, "_TICK_SECONDS", 0.05)

    def job(handle):
        done, loss = np.array([3]), np.array([2 / 3])
        progress(handle, done, 14, loss=loss, phase="warm\nup", sizes=np.arange(2))
        time.sleep(0.7)

    with dask.config.set({"ccl-session.progress": setting}):
        session(2, 1).options(name="slow fit").run(job)
    shown = capsys.readouterr().err
    parts = ["slow fit", "3/14", "loss=0.6667, phase=warm up, sizes=[0 1]"]
    assert all(part in shown for part in parts) if setting else shown == ""


def test_a_stage_shows_its_count_and_no_forecast(capsys, monkeypatch):
    monkeypatch.setattr(progress_bars, "_DELAY_SECONDS", 0.01)

    async def wait():
        bars = progress_bars.ProgressBars()
        bars.expect("id", "init")
        for stage in [("waiting", 0, 8), ("waiting", 3, 8), ("connecting", 0, None)]:
            bars.update("id", *stage)
            await asyncio.sleep(0.11)
        bars.close("id")

    asyncio.run(wait())
    lines = re.findall(r"(init: .*?) \[\d\d:\d\d\]", capsys.readouterr().err)
    assert lines[-2:] == ["init: waiting 3/8", "init: connecting"]


def test_trace(start, tmp_path):
    comms = start(workers=[0, 1])

    def job(handle):
        other = 1 - handle.rank
        requests = [handle.world.irecv(np.empty(1), other), handle.world.isend(np.ones(1), other)]
        handle.col.allreduce(np.ones(5))
        return [request.wait() for request in requests]

    comms.run(job)
    comms.trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    sums = [e for e in events if e["name"] == "allreduce"]
    assert [(names[e["pid"], None][:6], names[e["pid"], e["tid"]]) for e in sums] == [
        ("rank 0", "col 0"),
        ("rank 1", "col 0"),
    ]
    assert sums[0]["args"]["bytes"] == 40
    assert "handle.col.allreduce" in sums[0]["args"]["source"]
    for track in names:
        spans = [e for e in events if e["ph"] == "X" and (e["pid"], e["tid"]) == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in pairwise(spans))


def test_logging_and_verbose(start, caplog, capsys):
    with caplog.at_level(logging.INFO, "ccl_session"):
        start().destroy()
    assert "is destroyed" in caplog.text
    assert "ccl_session:" not in capsys.readouterr().err
    start(verbose=True)
    assert "ccl_session: init gave <Comms" in capsys.readouterr().err


def test_a_rank_s_prints_and_logs_can_reach_the_client(session, caplog, capsys):
    def report(handle):
        distributed.print(f"printed by {handle.rank}")
        logging.getLogger("training").warning("logged by %d", handle.rank)

    comms, printed = session(2, 1), []
    comms.client.forward_logging("training")
    comms.run(report)
    until(lambda: "logged by 0" in caplog.text and "logged by 1" in caplog.text)
    until(lambda: printed.append(capsys.readouterr().out) or "printed by 1" in "".join(printed))
    comms.client.unforward_logging("training")


def test_dask_s_call_stack_and_profile_show_a_job(session, flag):
    comms, running, go = session(2, 1), flag("running"), flag("go")
    client = comms.client

    def fit_slowly(handle):
        handle.world.barrier()
        running.set()
        go.wait()

    futures = comms.submit(fit_slowly)
    running.wait()
    stacks = client.call_stack(futures)
    assert client.call_stack().keys() == stacks.keys() == set(comms.worker_addresses)
    for worker, future in zip(comms.worker_addresses, futures, strict=True):
        assert "in fit_slowly" in "".join(stacks[worker][future.key])
    # The tests' workers take no samples by themselves.
    client.run(lambda dask_worker: dask_worker.trigger_profile())
    client.run(lambda dask_worker: dask_worker.cycle_profile())
    assert "fit_slowly" in str(client.profile(key="fit_slowly"))
    go.set()
    client.gather(futures)
    assert client.call_stack() == {}


def test_every_setting_has_a_default_a_schema_and_documentation():
    defaults, schema = (
        yaml.safe_load(files("ccl_session.session").joinpath(name).read_text())
        for name in ("ccl-session.yaml", "ccl-session-schema.yaml")
    )
    jsonschema.validate(defaults, schema)
    assert list(defaults["ccl-session"]) == list(schema["properties"]["ccl-session"]["properties"])
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in defaults["ccl-session"] if f"| `{name}` |" not in page] == []
