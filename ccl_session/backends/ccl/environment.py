"""The settings that the library reads from the environment and from files, once in a process."""

from __future__ import annotations

import os
import socket
from pathlib import Path

from ccl_session.backends.ccl.binding import Library
from ccl_session.backends.ccl.vendors import Vendor
from ccl_session.backends.network import interface_names
from ccl_session.backends.protocol import BackendOptions
from ccl_session.errors import BackendUnavailableError

_FORBIDDEN = {
    "NCCL_COMM_ID": "it makes all communicators meet at one address",
    "NCCL_COMM_BLOCKING": "the creation of a blocking communicator cannot be aborted",
    "NCCL_COMM_SPLIT_SHARE_RESOURCES": "communicators that share resources cannot fail apart",
}
_SYSTEM_FOLDER = "/etc"

#: The interface filter and share_gpu with which this process first used the library.
_first_settings: tuple[str | None, bool] | None = None


def _read_conf(path: str) -> dict[str, str]:
    try:
        lines = Path(path).read_text(errors="replace").splitlines()
    except OSError:
        return {}
    entries = (line.partition("=") for line in reversed(lines) if not line.startswith("#"))
    return {name: value for name, equals, value in entries if equals}  # The first entry wins.


def _look_up(vendor: Vendor, name: str) -> tuple[str | None, str | None]:
    """Return a setting as the library will find it, and the file that it is from, if any."""
    if name in os.environ:
        return os.environ[name], None
    users = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser(f"~/.{vendor.conf_name}")
    for path in (users, f"{_SYSTEM_FOLDER}/{vendor.conf_name}"):
        if name in (settings := _read_conf(path)):
            return settings[name], path
    return None, None


def _users_filter(vendor: Vendor, options: BackendOptions) -> tuple[str | None, str | None]:
    return (None, None) if options.interface_is_chosen else _look_up(vendor, "NCCL_SOCKET_IFNAME")


def interface_filter(vendor: Vendor, options: BackendOptions) -> str | None:
    return _users_filter(vendor, options)[0] or (options.interface and f"={options.interface}")


def uses_blocking_collectives(library: Library, options: BackendOptions) -> bool:
    # NCCL_COMM_BLOCKING=0 makes every communicator non-blocking, whatever it was asked to be.
    is_overridden = _look_up(library.vendor, "NCCL_COMM_BLOCKING")[0]
    return options.blocking_collectives and library.has("ncclCommSplit") and not is_overridden


def _selects(rule: str, name: str) -> bool:
    """Return whether an ``NCCL_SOCKET_IFNAME`` rule selects the interface.

    A rule lists prefixes. A leading ``^`` excludes them, and ``=`` makes them whole names.
    """
    patterns = rule.removeprefix("^")
    entries = tuple(entry.partition(":")[0] for entry in patterns.removeprefix("=").split(","))
    listed = name in entries if patterns.startswith("=") else name.startswith(entries)
    return listed != rule.startswith("^")


def _in(file: str | None) -> str:
    return f" in {file}" if file else ""


def check_environment(vendor: Vendor, options: BackendOptions) -> None:
    for name, reason in _FORBIDDEN.items():
        value, file = _look_up(vendor, name)
        if value not in (None, "", "0"):
            raise BackendUnavailableError(f"{name} is set{_in(file)}, and {reason}; unset it")
    rule, file = _users_filter(vendor, options)
    if rule and not any(_selects(rule, name) for name in interface_names()):
        # Refuse now. Once started, the library would stay unusable even after a correction.
        raise BackendUnavailableError(
            f"NCCL_SOCKET_IFNAME={rule}{_in(file)} matches none of the interfaces that are up, "
            f"{interface_names()}; correct or unset it"
        )
    wanted = interface_filter(vendor, options), options.share_gpu
    for name, first, now in zip(
        ("interface", "share_gpu"), _first_settings or wanted, wanted, strict=True
    ):
        if first != now:
            raise ValueError(
                f"{name}={str(now).lstrip('=')} conflicts with {name}={str(first).lstrip('=')}, "
                "which an earlier session gave this process. The library reads it only once: "
                "use the same value, or restart the process."
            )


def apply_environment(vendor: Vendor, options: BackendOptions) -> None:
    global _first_settings
    check_environment(vendor, options)
    _first_settings = interface, _ = interface_filter(vendor, options), options.share_gpu
    if interface:
        os.environ["NCCL_SOCKET_IFNAME"] = interface
    if options.share_gpu:
        # The library lets ranks share a GPU only if they appear to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
        if _look_up(vendor, "NCCL_NET")[0] is None:
            os.environ["NCCL_NET"] = "Socket"
