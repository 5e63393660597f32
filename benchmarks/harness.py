"""What every benchmark shares: taking turns with a peer, and one form of result."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """Median seconds of ours and of a peer. ``goal`` is the least ``peer / ours`` we aim for."""

    work: str
    ours: float
    peer_name: str | None = None
    peer: float | None = None
    goal: float | None = None
    note: str = ""


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int = 7) -> dict[str, float]:
    """Runs the contenders in turn, so that noise hits all alike. Each returns its own seconds."""
    for measure in contenders.values():
        measure()
    samples = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}
