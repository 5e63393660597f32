"""Puts workers in rank order: the user's, or the default one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ccl_session.backends.protocol import ProbeResult
from ccl_session.session.backend_options import host_of

#: The most workers that an error message names.
MOST_LISTED = 16


def in_default_order(
    names: Mapping[str, object], probes: Mapping[str, ProbeResult] | None = None
) -> list[str]:
    """Sort addresses by host, then GPU, then name. ``names`` has each address's worker name."""

    def key(worker: str) -> tuple[object, ...]:
        device = probes[worker].device_id if probes else ""
        return _natural_key(host_of(worker)), device, _natural_key(names[worker])

    return sorted(names, key=key)


def resolve(requested: Sequence[object], names: Mapping[str, object]) -> list[str]:
    """Return the addresses of the listed workers. Raise ``LookupError`` if one is not there."""
    known = {str(name): address for address, name in names.items()}
    known |= {address.partition("://")[2]: address for address in names}
    known |= {address: address for address in names}
    addresses: list[str] = []
    for entry in requested:
        if str(entry) not in known:
            listed = [f"{address} (name {name!r})" for address, name in names.items()]
            raise LookupError(
                f"workers lists {entry!r}, which is not in the cluster; choose from "
                f"{', '.join(listed[:MOST_LISTED]) or 'none'}"
            )
        addresses.append(known[str(entry)])
    if len(set(addresses)) < len(addresses):
        repeated = next(address for address in addresses if addresses.count(address) > 1)
        raise ValueError(f"workers lists {repeated} more than once; a worker holds one rank")
    return addresses


def _natural_key(text: object) -> list[Any]:
    """Return a key by which "node2" sorts before "node10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(text)))]
