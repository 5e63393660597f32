"""Asks the ranks what they are doing, and makes one error of their answers."""

from __future__ import annotations

import textwrap
from collections.abc import Collection
from typing import TYPE_CHECKING

from ccl_session.collectives.diagnosis import Diagnosis, Snapshot
from ccl_session.errors import CollectiveMismatchError, CommsTimeoutError

if TYPE_CHECKING:
    from ccl_session.session.scheduler.operation import Operation

ANSWER_SECONDS = 1.0
_MOST_STACKS = 4


async def _inquire(operation: Operation) -> tuple[dict[int, Snapshot], dict[int, str]]:
    """Snapshots of the ranks that have begun, and stacks of all that answer."""
    workers = operation.workers
    answers = await operation.state.poll(
        workers, ANSWER_SECONDS, "inquire", operation.id, operation.session.id
    )
    by_rank = {rank: answers[worker] for rank, worker in enumerate(workers) if worker in answers}
    snapshots = {rank: shot for rank, (shot, _) in by_rank.items() if shot is not None}
    return snapshots, {rank: stack for rank, (_, stack) in by_rank.items()}


async def find_mismatch(operation: Operation) -> CollectiveMismatchError | None:
    snapshots, _ = await _inquire(operation)
    mismatch = Diagnosis(snapshots).mismatch()
    return None if mismatch is None else CollectiveMismatchError(mismatch)


async def explain_mismatch(operation: Operation, known: str) -> BaseException:
    return await find_mismatch(operation) or CollectiveMismatchError(known)


async def explain_timeout(
    operation: Operation, reason: str, known: Collection[str]
) -> BaseException:
    workers, pending = operation.workers, set(operation.pending)
    snapshots, stacks = await _inquire(operation)
    diagnosis = Diagnosis(snapshots)
    if mismatch := diagnosis.mismatch():
        return CollectiveMismatchError(mismatch)
    ranks = range(len(workers))
    silent = [rank for rank in ranks if rank not in stacks]
    operation.session.silent.update(workers[rank] for rank in silent)
    busy = [
        r for r in ranks if workers[r] in pending and not (r in snapshots and snapshots[r].waiting)
    ]
    absent = (
        [rank for rank in ranks if workers[rank] in known]
        or sorted({*silent, *diagnosis.awaited()})
        or busy
        or [rank for rank in ranks if stacks[rank]]
    )
    lines = [reason, *diagnosis.waits()]
    for place, rank in enumerate(absent):
        line = f"  rank {rank} ({workers[rank]}) is absent"
        if rank in silent:
            line += ", and does not answer: it is frozen, cut off, or holds Python's lock"
        elif stacks[rank] and place < _MOST_STACKS:
            line += ", and is at\n" + textwrap.indent(stacks[rank].rstrip(), "  ")
        lines.append(line)
    return CommsTimeoutError("\n".join(lines), absent, [workers[rank] for rank in absent])
