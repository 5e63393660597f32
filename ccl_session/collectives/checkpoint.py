"""``Checkpoint``: state that a job saves for its next attempt."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NoReturn, Protocol, TypeVar

from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.errors import CommsError

_T = TypeVar("_T")
_POLL_SECONDS = 0.02


class CheckpointStore(Protocol):
    """Where one rank keeps one job's checkpoints. The session layer implements it."""

    #: Whether another attempt may follow this one.
    can_retry: bool

    def prepare_save(self, obj: Any, part: Any) -> Callable[[], Future[None]]:
        """Pickle the values, and return a function that begins to store them."""

    def fetch(self) -> Future[Callable[[], Any]]:
        """Fetch the shared value. The future's result is a function that unpickles it."""

    def fetch_parts(self) -> dict[int, Future[Callable[[], Any]]]:
        """Do the same for this rank's share of the parts, by the rank that saved each."""


class Checkpoint:
    """Saves a job's progress, so that a retry after a lost worker need not start over.

    It is `Handle.checkpoint`. A checkpoint belongs to one job, lasts through its retries, and is
    dropped when the job ends. It is kept in memory, on two workers of different hosts if the
    session has several, or on the scheduler if it is small. One of the job's threads may use this
    object at a time.

    Examples
    --------
    >>> def job(handle):
    ...     first, total = handle.checkpoint.load() or (0, 0)
    ...     for step in range(first, 3):
    ...         total += handle.world.allreduce(step, "max")
    ...         handle.checkpoint.save((step + 1, total))
    ...     return total
    >>> comms.options(retries=2).run(job)
    [3, 3, 3, 3]
    """

    def __init__(self, world: CommunicatorCore) -> None:
        self._world = world
        self._store: CheckpointStore | None = None

    @property
    def can_retry(self) -> bool:
        """Whether a lost worker would lead to another attempt. If not, saving is of no use."""
        return self._store is not None and self._store.can_retry

    def save(self, obj: Any, *, part: Any = None) -> None:
        """Replace the job's checkpoint. All ranks must call this, as they would a collective.

        The checkpoint is complete when the call returns on any rank. If the job fails before
        that, the next attempt gets either this checkpoint or the previous one, whole.

        Parameters
        ----------
        obj : object
            The state that all ranks share, such as a step number and a model. Rank 0's is stored.
            It must be picklable, and may be changed as soon as the call returns.
        part : object, optional
            This rank's own state, which `load_parts` gives back.

        Raises
        ------
        CommsError
            If no job is running.
        """
        begin, world = self._require_store().prepare_save(obj, part), self._world
        # As a recorded call, it has the deadline, and a rank that leaves it out is named.
        world.call_composite(world.signature("checkpoint.save"), lambda _: self._wait(begin()))

    def load(self) -> Any:
        """Return the shared state of the last complete checkpoint. Any rank may call this alone.

        Returns
        -------
        object or None
            A copy of what `save` was given as ``obj``, or None if there is no checkpoint. All
            ranks get the same, even if their number has changed.

        Raises
        ------
        CommsError
            If no job is running.
        """
        return self._wait(self._require_store().fetch())()

    def load_parts(self) -> dict[int, Any]:
        """Return this rank's share of the parts of the last complete checkpoint.

        Each part goes to exactly one rank: the part that rank ``r`` saved goes to rank
        ``r % handle.size``. So if the number of ranks has changed, a rank may get several or none.
        Shards are then spread differently too, so a part should say which rows it is about.

        Returns
        -------
        dict
            Each ``part``, by the rank that saved it. It is empty if there is no checkpoint.

        Raises
        ------
        CommsError
            If no job is running.
        """
        parts = self._require_store().fetch_parts()
        return {rank: self._wait(future)() for rank, future in parts.items()}

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Checkpoint belongs to its rank, and cannot be pickled")

    def _require_store(self) -> CheckpointStore:
        if self._store is None:
            raise CommsError("handle.checkpoint can be used only in a job")
        return self._store

    def _wait(self, future: Future[_T]) -> _T:
        try:
            while wait([future], _POLL_SECONDS).not_done:
                self._world.raise_if_aborted()
        except BaseException:
            future.cancel()
            raise
        return future.result()
