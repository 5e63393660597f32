"""The conformance suite: every call, operation, type and root, against NumPy.

``run(comms)`` returns an ``Outcome`` for each of world, row and column. It serves the project's
tests and ``ccl-session check`` alike, and is not part of the public API.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_session import Comms, Handle, progress
from ccl_session.collectives.dtypes import NUMBER_TYPES, parse_dtype
from ccl_session.selftest.carriers import Carrier
from ccl_session.selftest.movement import check_movement, check_objects
from ccl_session.selftest.reductions import OPERATIONS, check_reductions
from ccl_session.selftest.trial import NonBlocking, Trial

__all__ = ["NUMBER_TYPES", "OPERATIONS", "Outcome", "run"]


@dataclass(frozen=True)
class Outcome:
    communicator: str
    #: Results that were compared, and refusals that were due and came, over all ranks.
    verified: int
    refused: int
    failures: list[str]


def run(
    comms: Comms,
    *,
    communicators: Iterable[str] = ("world", "row", "col"),
    dtypes: Sequence[Any] = tuple(NUMBER_TYPES),
    operations: Sequence[str] = OPERATIONS,
    carrier: Carrier | None = None,
    width: int = 7,
    all_roots: bool = True,
    nonblocking: bool = False,
) -> list[Outcome]:
    """``width`` is the length of a row. Without ``all_roots``, the root varies with the case."""
    outcomes = []
    for name in communicators:
        job = comms.options(name=f"check {name}")
        cases = dtypes, operations, carrier or Carrier(), width, all_roots, nonblocking
        ranks = job.run(_check, name, *cases)
        failures = [failure for _, _, found, _ in ranks for failure in found]
        bits = defaultdict(set)
        for _, _, _, digests in ranks:
            for case, digest in digests.items():
                bits[case].add(digest)
        failures += [f"{case}: ranks got different bits" for case in bits if len(bits[case]) > 1]
        verified, refused = sum(rank[0] for rank in ranks), sum(rank[1] for rank in ranks)
        outcomes.append(Outcome(name, verified, refused, failures))
    return outcomes


def _check(
    handle: Handle,
    name: str,
    dtypes: Sequence[Any],
    operations: Sequence[str],
    carrier: Carrier,
    width: int,
    all_roots: bool,
    nonblocking: bool,
) -> tuple[int, int, list[str], dict[str, bytes]]:
    comm: Any = NonBlocking(getattr(handle, name)) if nonblocking else getattr(handle, name)
    trial = Trial(handle, comm, carrier, width, all_roots)
    with np.errstate(all="ignore"):
        for done, dtype in enumerate(map(parse_dtype, dtypes)):
            progress(handle, done, len(dtypes))
            check_movement(trial, dtype)
            for op in operations:
                check_reductions(trial, op, dtype)
        check_objects(trial)
    return trial.verified, trial.refused, trial.failures, trial.digests
