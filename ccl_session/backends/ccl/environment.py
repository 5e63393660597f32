"""The settings that the library reads from the environment, once in a process."""

from __future__ import annotations

import os
import socket

from ccl_session.backends.network import interface_names
from ccl_session.backends.protocol import Site
from ccl_session.errors import BackendUnavailableError

_FORBIDDEN = {
    "NCCL_COMM_ID": "it makes all communicators meet at one address",
    "NCCL_COMM_BLOCKING": "blocking communicators cannot be aborted",
    "NCCL_COMM_SPLIT_SHARE_RESOURCES": "communicators that share resources cannot fail apart",
}

#: The interface filter and share_gpu with which this process first used the library.
_fixed: tuple[str | None, bool] | None = None


def interface_filter(site: Site) -> str | None:
    if site.interface_is_chosen:
        return f"={site.interface}"
    return os.environ.get("NCCL_SOCKET_IFNAME") or (site.interface and f"={site.interface}")


def _selects(rule: str, name: str) -> bool:
    """A filter lists prefixes. A leading ``^`` excludes them, and ``=`` makes them whole names."""
    patterns = rule.removeprefix("^")
    entries = tuple(entry.partition(":")[0] for entry in patterns.removeprefix("=").split(","))
    listed = name in entries if patterns.startswith("=") else name.startswith(entries)
    return listed != rule.startswith("^")


def check_environment(site: Site) -> None:
    for name, reason in _FORBIDDEN.items():
        if os.environ.get(name, "0") not in ("", "0"):
            raise BackendUnavailableError(f"{name} is set, and {reason}; unset it")
    own = None if site.interface_is_chosen else os.environ.get("NCCL_SOCKET_IFNAME")
    if own and not any(_selects(own, name) for name in interface_names()):
        # The library would stay unusable in this process, even after a correction.
        raise BackendUnavailableError(
            f"NCCL_SOCKET_IFNAME={own} matches none of {interface_names()}; correct or unset it"
        )
    wanted = interface_filter(site), site.share_gpu
    for name, first, now in zip(("interface", "share_gpu"), _fixed or wanted, wanted, strict=True):
        if first != now:
            raise ValueError(
                f"{name}={str(now).lstrip('=')} conflicts with {name}={str(first).lstrip('=')}, "
                "which an earlier session gave this process. The library reads it only once: "
                "use the same value, or restart the process."
            )


def apply_environment(site: Site) -> None:
    global _fixed
    check_environment(site)
    _fixed = interface, _ = interface_filter(site), site.share_gpu
    if interface:
        os.environ["NCCL_SOCKET_IFNAME"] = interface
    if site.share_gpu:
        # Ranks that seem to be on different hosts may use one GPU.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
        os.environ.setdefault("NCCL_NET", "Socket")
