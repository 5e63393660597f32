"""``progress``, by which a job feeds the client's progress bar."""

from __future__ import annotations

from ccl_session.collectives.handle import Handle


def progress(handle: Handle, done: float, total: float | None = None, **metrics: object) -> None:
    """Report how far a job has come.

    An interactive client draws rank 0's figures as a progress bar; the ``progress`` setting turns
    that on or off. The call does not communicate with other ranks, and is cheap enough for a loop.

    Parameters
    ----------
    handle : Handle
        The job's handle.
    done : float
        The amount of work done so far, in any unit.
    total : float, optional
        The whole amount of work, if it is known.
    **metrics
        Values to show beside the bar, such as ``loss=loss``: numbers, text, or arrays and tensors
        of one element. They are read at most ten times a second, and only if a bar is shown, so
        passing a GPU tensor is cheaper than passing its ``item()``.

    Examples
    --------
    >>> from ccl_session import progress
    >>> def job(handle):
    ...     for step in range(3):
    ...         loss = handle.world.allreduce(1 / (step + 1), "avg")
    ...         progress(handle, step + 1, total=3, loss=loss)
    >>> comms.run(job)
    [None, None, None, None]
    """
    if handle._on_progress is not None:
        handle._on_progress(done, total, metrics)
