"""The ranks' recent calls in the Trace Event Format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ccl_session.session.messages import TimedCall


def write_trace(
    path: str | os.PathLike[str],
    workers: Sequence[str],
    timelines: Sequence[list[TimedCall] | None],
) -> None:
    """Write the file, in which a rank is a process and each of its communicators a thread."""
    origin = min((call.start for calls in timelines for call in calls or ()), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, (worker, calls) in enumerate(zip(workers, timelines, strict=True)):
        # Perfetto takes process 0 for the kernel's idle task.
        process = {"pid": rank + 1}
        title = f"rank {rank} ({worker})" + (", no answer" if calls is None else "")
        events.append(process | {"ph": "M", "name": "process_name", "args": {"name": title}})
        tracks: dict[str, int] = {}
        free_from: dict[str, float] = {}
        for name, comm, start, seconds, details in calls or ():
            # Perfetto drops calls that overlap on one track, as messages under way do.
            names = itertools.chain([comm], (f"{comm} ({n})" for n in itertools.count(2)))
            track = next(track for track in names if free_from.get(track, 0) <= start)
            free_from[track] = start + seconds
            if track not in tracks:
                tracks[track] = len(events) + len(workers)
                label = {"ph": "M", "name": "thread_name", "args": {"name": track}}
                events.append(process | label | {"tid": tracks[track]})
            span = {"ph": "X", "ts": (start - origin) * 1e6, "dur": seconds * 1e6}
            events.append(process | span | {"tid": tracks[track], "name": name, "args": details})
    Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
