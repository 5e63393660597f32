"""Makes one error for the user out of what the ranks of a stalled operation are doing."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Mapping, Sequence

from ccl_session.collectives.diagnosis import Diagnosis
from ccl_session.errors import CollectiveMismatchError, CommsTimeoutError
from ccl_session.session.messages import RankActivity

_MOST_STACKS = 4


class StallReport:
    """The ranks' replies to ``GetActivity``. ``workers`` is in rank order."""

    def __init__(self, workers: Sequence[str], replies: Mapping[str, RankActivity]) -> None:
        self._workers = workers
        by_rank = {rank: replies[w] for rank, w in enumerate(workers) if w in replies}
        self._stacks = {rank: reply.stack for rank, reply in by_rank.items()}
        self._snapshots = {
            rank: reply.snapshot for rank, reply in by_rank.items() if reply.snapshot is not None
        }
        self._diagnosis = Diagnosis(self._snapshots)
        self.unresponsive = [worker for worker in workers if worker not in replies]

    def mismatch(self) -> CollectiveMismatchError | None:
        """Return the error for a disagreement between the ranks, if their records prove one."""
        text = self._diagnosis.mismatch()
        return None if text is None else CollectiveMismatchError(text)

    def timeout(
        self, reason: str, known_absent: Collection[str], unfinished: Collection[str]
    ) -> CommsTimeoutError:
        """Return the error for a deadline that passed, naming the ranks that were waited for."""
        absent = self._absent_ranks(known_absent, unfinished)
        lines = [reason, *self._diagnosis.waits()]
        for position, rank in enumerate(absent):
            line = f"  rank {rank} ({self._workers[rank]}) is absent"
            if rank not in self._stacks:
                line += ", and does not answer: it is frozen, cut off, or holds Python's lock"
            elif self._stacks[rank] and position < _MOST_STACKS:
                line += ", and is at\n" + textwrap.indent(self._stacks[rank].rstrip(), "  ")
            lines.append(line)
        return CommsTimeoutError("\n".join(lines), absent, [self._workers[r] for r in absent])

    def _absent_ranks(self, known: Collection[str], unfinished: Collection[str]) -> list[int]:
        """Return the ranks that the best available evidence points to."""
        workers, ranks = self._workers, range(len(self._workers))
        silent = [rank for rank in ranks if rank not in self._stacks]
        waiting = {rank for rank, snapshot in self._snapshots.items() if snapshot.waiting}
        return (
            [rank for rank in ranks if workers[rank] in known]
            or sorted({*silent, *self._diagnosis.awaited()})
            or [rank for rank in ranks if workers[rank] in unfinished and rank not in waiting]
            or [rank for rank in ranks if self._stacks[rank]]
        )
