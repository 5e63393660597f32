"""PyTorch on a session: its communicators as torch.distributed's process groups.

The workers need PyTorch 2.11 or later, which the ``torch`` extra installs. Importing this module
does not load PyTorch, so the client can do without it.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ccl_session import BackendUnavailableError, Handle

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["device_mesh", "process_group"]

_OLDEST_TORCH = 2, 11


@contextmanager
def process_group(handle: Handle) -> Iterator[ProcessGroup]:
    """Make the session torch.distributed's default process group, for a ``with`` block.

    It replaces ``init_process_group`` and ``destroy_process_group``, and needs no port, store or
    launcher. Entering the block builds nothing and does not communicate. On a GPU backend, the
    rank's GPU becomes PyTorch's current device.

    The end of the block waits for the calls and the ``async_save`` that it started. Whether the
    block ends or fails, it leaves torch.distributed uninitialized. Blocks for one handle may be
    nested.

    Parameters
    ----------
    handle : Handle
        The job's handle.

    Yields
    ------
    torch.distributed.ProcessGroup
        The default group, whose calls go to ``handle.world``.

    Raises
    ------
    BackendUnavailableError
        If the worker lacks PyTorch 2.11 or later.
    CommsError
        If the process already has another default group.

    See Also
    --------
    device_mesh : The session's grid, for FSDP2, tensor parallelism and DTensor.

    Examples
    --------
    >>> import torch
    >>> from ccl_session.torch import process_group
    >>> def job(handle):
    ...     with process_group(handle):
    ...         x = torch.tensor(torch.distributed.get_rank())
    ...         torch.distributed.all_reduce(x)
    ...         return x.item()
    >>> comms.run(job)
    [6, 6, 6, 6]
    """
    _check(handle)
    from ccl_session.torch import _session

    with _session.process_group(handle) as group:
        yield group


def device_mesh(handle: Handle, device_type: str | None = None) -> DeviceMesh:
    """Return the session's grid as a ``DeviceMesh``, inside a `process_group` block.

    Its dimensions are those of ``handle.axes``, with their names and communicators, so nothing is
    built. Without ``Comms(mesh=...)`` they are "col" and "row". The mesh, and a model that is
    sharded over it, can be used again in later blocks on the same handle.

    Parameters
    ----------
    handle : Handle
        The job's handle.
    device_type : {"cpu", "cuda"}, optional
        Where the mesh's tensors are. By default "cuda" on a GPU backend, and otherwise "cpu".

    Returns
    -------
    torch.distributed.device_mesh.DeviceMesh
        The mesh of all ranks, in which the last dimension varies fastest.

    Raises
    ------
    CommsError
        Outside a `process_group` block for this handle.
    BackendUnavailableError
        If the mesh is for "cuda", and PyTorch finds no GPU.
    ValueError
        If `device_type` is neither "cpu" nor "cuda".

    Examples
    --------
    >>> from ccl_session.torch import device_mesh, process_group
    >>> def job(handle):
    ...     with process_group(handle):
    ...         return device_mesh(handle)["row"].mesh.tolist()
    >>> comms.run(job)
    [[0, 1], [0, 1], [2, 3], [2, 3]]
    """
    _check(handle)
    from ccl_session.torch import _session

    return _session.device_mesh(handle, device_type)


def _check(handle: object) -> None:
    if not isinstance(handle, Handle):
        raise TypeError(
            f"handle must be the Handle that a job is given, not {type(handle).__name__}; "
            "call this inside the function that you pass to Comms.run"
        )
    needs = "ccl_session.torch needs PyTorch {}.{} or later on the workers".format(*_OLDEST_TORCH)
    try:
        version = importlib.import_module("torch").__version__
    except ImportError as error:
        raise BackendUnavailableError(f"{needs}, and cannot import it: {error}") from error
    if version < _OLDEST_TORCH:  # PyTorch's version string compares as a version.
        raise BackendUnavailableError(f"{needs}, but this one has {version}")
