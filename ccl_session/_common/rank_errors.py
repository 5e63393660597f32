"""Errors that one rank finds and all ranks raise.

If a rank raised alone, its peers would be aborted in their next collective, and the session would
have to rebuild its communicators. All ranks must call these functions together.
"""

from __future__ import annotations

from ccl_session import Communicator


def first_error(comm: Communicator, error: Exception | None) -> tuple[int, Exception] | None:
    """Return the lowest rank that has an error, and that error, or None if no rank has one."""
    rank = comm.allreduce(comm.size if error is None else comm.rank, "min")
    if rank == comm.size:
        return None
    return rank, comm.broadcast_object(error, root=rank)


def raise_on_all_ranks(comm: Communicator, error: Exception | None) -> None:
    """If any rank has an error, raise that of the lowest such rank."""
    if found := first_error(comm, error):
        raise found[1]
