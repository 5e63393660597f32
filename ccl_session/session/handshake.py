"""Turns a Dask connection into one of ours, once the other end has shown that it is compatible."""

from __future__ import annotations

from distributed import Scheduler, Worker
from distributed.comm import Comm

from ccl_session.errors import BackendUnavailableError
from ccl_session.session import dask_internals
from ccl_session.session.messages import RPC_HANDLER
from ccl_session.version import __version__


async def request_connection(comm: Comm, peer: str, **arguments: object) -> None:
    """Hand the connection to our handler on the other end, which ``peer`` names in errors.

    The reply is plain data, so that any version of ours can read it.
    """
    try:
        reply = await dask_internals.call_stream_handler(comm, RPC_HANDLER, **arguments)
        version = reply.get("version") if isinstance(reply, dict) else "in an older version"
        if version != __version__:
            raise BackendUnavailableError(
                f"{peer} has ccl-session {version}, not {__version__}; install one version "
                "everywhere"
            )
        if reply["dask_problem"]:
            raise BackendUnavailableError(f"{peer} {reply['dask_problem']}")
    except BaseException:
        comm.abort()
        raise


async def accept_connection(comm: Comm, server: Scheduler | Worker) -> bool:
    """Answer ``request_connection``, and return whether this end can serve."""
    problem = dask_internals.describe_missing_interfaces(server)
    await comm.write({"version": __version__, "dask_problem": problem})
    return problem is None
