"""Network interfaces and their addresses."""

from __future__ import annotations

import ipaddress
import socket

import psutil

from ccl_session._advice import Advice, AdviceText


def _addresses() -> dict[str, list[str]]:
    """Return each interface's addresses, IPv4 first."""
    return {
        name: [
            entry.address
            for entry in sorted(entries, key=lambda entry: entry.family)
            if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def _is_running(name: str) -> bool:
    try:
        # An alias, such as eth0:1, has the state of its interface.
        state = psutil.net_if_stats().get(name.partition(":")[0])
    except OSError:  # Some sandboxes do not report the state.
        return True
    return state is None or bool(state.isup)


def interface_names() -> list[str]:
    """Return the interfaces that have an address and are up."""
    return sorted(name for name, ips in _addresses().items() if ips and _is_running(name))


def locate(host: str, interface: str | None) -> tuple[str, str | None]:
    """Return the address and interface to use: the one named, or else the one that has ``host``."""
    known = {name: ips for name, ips in _addresses().items() if ips}
    if interface is not None:
        argument = Advice("{}", "interface", interface)
        if interface not in known:
            problem = (
                f" is not a network interface with an address on {socket.gethostname()}; "
                f"choose one of {interface_names()}"
            )
            raise ValueError(AdviceText(argument, problem))
        if not _is_running(interface):
            problem = (
                f" is down on {socket.gethostname()}; "
                f"bring it up, or choose one of {interface_names()}"
            )
            raise ValueError(AdviceText(argument, problem))
        return known[interface][0], interface
    ip = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    if ipaddress.ip_address(ip).is_loopback:
        alike = ("127.0.0.1", "::1")
        return ip, next((name for name, ips in known.items() if ips[0] in alike), None)
    return ip, next((name for name, ips in known.items() if ip in ips), None)
