"""Waits for a Dask collection's partitions and describes them, unless the session fails first."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from distributed import Future

from ccl_session.session import dask_internals, messages, rows
from ccl_session.session.client.progress_bars import ProgressBars, is_interactive
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.sync import FutureGenerator

_PING_SECONDS = 1.0


class Partition(NamedTuple):
    length: int
    meta: rows.Rows
    fingerprint: int
    holders: Sequence[str]


def describe_partitions(
    proxy: SessionProxy, parts: list[Future[Any]]
) -> FutureGenerator[list[Partition]]:
    connection, bar = proxy.connection, uuid.uuid4().hex
    if is_interactive():
        connection.bars.expect(bar, "distribute")
    try:
        descriptions: list[Partition] = yield connection.spawn(lambda: _describe(proxy, parts, bar))
    finally:
        connection.bars.close(bar)
    return descriptions


async def _describe(proxy: SessionProxy, parts: list[Future[Any]], bar: str) -> list[Partition]:
    client = proxy.client
    descriptions = client.map(describe_partition, parts, pure=False)
    gathering = asyncio.create_task(dask_internals.gather(client, descriptions))
    watching = asyncio.create_task(_raise_if_session_fails(proxy))
    counting = asyncio.create_task(_show_progress(proxy.connection.bars, bar, descriptions))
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


async def _raise_if_session_fails(proxy: SessionProxy) -> Any:
    """Ping the members, as Dask would go on waiting for a frozen one, or after the session ends."""
    while True:
        await asyncio.sleep(_PING_SECONDS)
        query = messages.QueryRanks(proxy.new_header(), messages.Ping())
        await asyncio.wrap_future(proxy.connection.ask(query, query.header.timeout))


async def _show_progress(bars: ProgressBars, bar: str, futures: list[Future[Any]]) -> None:
    while bar in bars:
        bars.update(bar, "computing partitions", sum(f.done() for f in futures), len(futures))
        await asyncio.sleep(0.25)
