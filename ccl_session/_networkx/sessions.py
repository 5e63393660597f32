"""The choice of the session that a NetworkX graph is sent to."""

from __future__ import annotations

import networkx as nx

from ccl_session import Comms, SessionClosedError
from ccl_session._common.validation import type_name
from ccl_session.session.client import live

_SETTING = "nx.config.backends.ccl_session.comms"


def find() -> Comms | None:
    """Return the session in NetworkX's configuration, or else the process's newest one."""
    config = nx.config.backends.get("ccl_session")
    comms = config if config is None or isinstance(config, Comms) else config.comms
    if comms is None:
        comms = live.newest()
    if not isinstance(comms, Comms | None):
        raise TypeError(f"{_SETTING} must be a Comms or None, not {type_name(comms)}")
    return comms


def require() -> Comms:
    comms = find()
    if comms is None:
        raise SessionClosedError(
            "NetworkX's ccl_session backend needs a live session, and this process has none. Make "
            "one with `comms = ccl_session.Comms(client).init()`, where client is a "
            f"distributed.Client, and keep that variable. To choose among several, set {_SETTING}."
        )
    if comms.status in ("new", "closed"):
        raise SessionClosedError(
            f"the session in {_SETTING} is {comms.status}; call its init(), or set that to None "
            "to use the newest live session"
        )
    return comms
