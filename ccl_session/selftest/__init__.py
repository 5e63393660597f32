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
from ccl_session.selftest import pairwise, reductions
from ccl_session.selftest.buffer_kinds import BufferKind
from ccl_session.selftest.checker import Checker, NonBlocking
from ccl_session.selftest.communicators import check_communicators
from ccl_session.selftest.movement import check_movement
from ccl_session.selftest.objects import check_object_messages, check_objects

__all__ = ["NUMBER_TYPES", "OPERATIONS", "Outcome", "run"]

OPERATIONS = (*reductions.OPERATIONS, *pairwise.ON_PAIRS, "custom")


@dataclass(frozen=True)
class Outcome:
    """The suite's result on one communicator.

    Parameters
    ----------
    communicator : str
        "world", "row" or "col".
    verified : int
        The number of results that were compared, over all ranks.
    refused : int
        The number of calls that were refused as expected, over all ranks.
    failures : list of str
        A description of each wrong result.
    """

    communicator: str
    verified: int
    refused: int
    failures: list[str]


def run(
    comms: Comms,
    *,
    communicators: Iterable[str] = ("world", "row", "col"),
    dtypes: Sequence[Any] = tuple(NUMBER_TYPES),
    operations: Sequence[str] = OPERATIONS,
    buffer_kind: BufferKind | None = None,
    width: int = 7,
    all_roots: bool = True,
    nonblocking: bool = False,
) -> list[Outcome]:
    """Run the conformance suite on a session.

    Parameters
    ----------
    comms : Comms
        A live session.
    communicators : iterable of str, default ("world", "row", "col")
        The communicators to test.
    dtypes : sequence of str or dtype, optional
        The types to test. By default, all of ``NUMBER_TYPES``.
    operations : sequence of str, optional
        The reduction operations to test. By default, all of ``OPERATIONS``.
    buffer_kind : BufferKind, optional
        The kind of buffer to pass. By default, arrays of ``handle.xp``.
    width : int, default 7
        The number of elements in a row of each buffer.
    all_roots : bool, default True
        Whether to try every root and both scans in each case. If not, they take turns.
    nonblocking : bool, default False
        Whether to use the non-blocking form of each collective.

    Returns
    -------
    list of Outcome
        One for each of ``communicators``.
    """
    outcomes = []
    for name in communicators:
        job = comms.options(name=f"check {name}")
        cases = dtypes, operations, buffer_kind or BufferKind(), width, all_roots, nonblocking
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
    buffer_kind: BufferKind,
    width: int,
    all_roots: bool,
    nonblocking: bool,
) -> tuple[int, int, list[str], dict[str, bytes]]:
    comm: Any = NonBlocking(getattr(handle, name)) if nonblocking else getattr(handle, name)
    checker = Checker(handle, comm, buffer_kind, width, all_roots)
    with np.errstate(all="ignore"):
        for done, dtype in enumerate(map(parse_dtype, dtypes)):
            progress(handle, done, len(dtypes))
            check_movement(checker, dtype)
            for op in operations:
                if op in pairwise.ON_PAIRS:
                    pairwise.check_pairs(checker, op, dtype)
                elif op != "custom":
                    reductions.check_reductions(checker, op, dtype)
        if "custom" in operations:
            pairwise.check_custom(checker)
        check_objects(checker)
        check_object_messages(checker)
        check_communicators(checker)
    return checker.verified, checker.refused, checker.failures, checker.digests
