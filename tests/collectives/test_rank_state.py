import pytest

from ccl_session.collectives.rank_state import RankEvent, RankState, RankStateMachine

PATHS = {
    "a job": "CONNECTED:IDLE JOB_STARTED:RUNNING JOB_ENDED:IDLE",
    "a job that ends cleanly after an abort": (
        "CONNECTED:IDLE JOB_STARTED:RUNNING ABORT_SIGNALLED:ABORTING JOB_ENDED:IDLE"
    ),
    "an interrupted call is not forgotten at the job's end": (
        "CONNECTED:IDLE JOB_STARTED:RUNNING CALL_INTERRUPTED:BROKEN ABORT_SIGNALLED:BROKEN "
        "JOB_ENDED:BROKEN JOB_STARTED:BROKEN REBUILD_STARTED:REBUILDING CONNECTED:IDLE"
    ),
    "an aborted build never counts as connected": (
        "REBUILD_STARTED:CONNECTING ABORT_SIGNALLED:ABORTING CONNECTED:ABORTING"
    ),
}


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_paths(path):
    machine = RankStateMachine()
    for step in path.split():
        event, state = step.split(":")
        machine.on(RankEvent[event])
        assert machine.state is RankState[state], step


@pytest.mark.parametrize("event", RankEvent)
def test_a_closed_rank_stays_closed(event):
    machine = RankStateMachine()
    assert machine.on(RankEvent.SESSION_CLOSED)
    assert not machine.on(event)
    assert machine.state is RankState.CLOSED
