"""What a session holds in one rank's memory. Dask sees none of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dask.utils import format_bytes

#: The owners that are always listed.
OWNERS = ("shards", "graphs", "models", "state")


class Holdings(NamedTuple):
    """Bytes by owner."""

    host: dict[str, int]
    gpu: dict[str, int]


def describe_holdings(all_holdings: Iterable[Holdings], memory: str = "host") -> str:
    """Say what several sessions hold on one worker, as in "1.00 GiB of shards"."""
    totals = Counter[str]()
    for holdings in all_holdings:
        totals.update(getattr(holdings, memory))
    return _list_sizes(+totals) or "nothing"


def _list_sizes(sizes: Mapping[str, int]) -> str:
    largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    return ", ".join(f"{format_bytes(sizes[owner])} of {owner}" for owner in largest_first)
