"""Records what a job reports to its progress bar, which itself shows only some of the reports."""

import importlib

from ccl_session import progress

KEY = "progress reports"


def _record(handle, done, total=None, **metrics):
    handle.state[KEY].append((done, total))


def _start(handle, module):
    handle.state[KEY] = []
    importlib.import_module(module).progress = _record


def _stop(handle, module):
    importlib.import_module(module).progress = progress
    return handle.state.pop(KEY)


def progress_reports(comms, module, work):
    """Return rank 0's ``(done, total)`` for each call of ``progress`` in ``module``."""
    comms.run(_start, module)
    try:
        work()
    finally:
        reports = comms.run(_stop, module)
    return reports[0]
