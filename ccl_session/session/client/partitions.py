"""Waits for a Dask collection's partitions, as long as the session stays in order."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from distributed import Future

from ccl_session.session import dask_internals, rows
from ccl_session.session.client.progress_bars import ProgressBars, is_interactive
from ccl_session.session.client.tie import Steps, Tie

if TYPE_CHECKING:
    from ccl_session.session.client.comms import Comms

_PING_SECONDS = 1.0


class Partition(NamedTuple):
    length: int
    meta: rows.Rows
    fingerprint: int
    holders: Sequence[str]


def describe_partitions(comms: Comms, parts: list[Future[Any]]) -> Steps[list[Partition]]:
    connection, bar = comms._tie.connection, uuid.uuid4().hex
    if is_interactive():
        connection.bars.expect(bar, "distribute")
    try:
        descriptions: list[Partition] = yield connection.spawn(
            lambda: _describe(comms._tie, parts, bar)
        )
    finally:
        connection.bars.close(bar)
    return descriptions


async def _describe(tie: Tie, parts: list[Future[Any]], bar: str) -> list[Partition]:
    client = tie.client
    descriptions = client.map(describe_partition, parts, pure=False)
    gathering = asyncio.create_task(dask_internals.gather(client, descriptions))
    watching = asyncio.create_task(_raise_on_trouble(tie))
    counting = asyncio.create_task(_count(tie.connection.bars, bar, descriptions))
    try:
        await asyncio.wait([gathering, watching], return_when=asyncio.FIRST_COMPLETED)
        described = await (watching if watching.done() else gathering)
    except BaseException:
        # The traceback would keep them, and Dask would repeat their error for the next attempt.
        for future in descriptions:
            future.release()
        parts.clear()
        raise
    finally:
        for task in (gathering, watching, counting):
            task.cancel()
    who_has = await client.who_has(parts)
    return [
        Partition(length, meta, fingerprint, who_has[part.key])
        for (length, meta, fingerprint), part in zip(described, parts, strict=True)
    ]


def describe_partition(part: rows.Rows) -> tuple[int, rows.Rows, int]:
    return *rows.describe(part), rows.fingerprint(part)


async def _raise_on_trouble(tie: Tie) -> Any:
    """Dask would wait on for a frozen member, and beyond the session's end."""
    while True:
        await asyncio.sleep(_PING_SECONDS)
        header = tie.header()
        await asyncio.wrap_future(tie.connection.ask(header.timeout, "poll", header, "ping", True))


async def _count(bars: ProgressBars, bar: str, futures: list[Future[Any]]) -> None:
    while bar in bars:
        bars.update(bar, "computing partitions", sum(f.done() for f in futures), len(futures))
        await asyncio.sleep(0.25)
