"""Waits for Dask to compute partitions and describes them, unless the session fails first."""

from __future__ import annotations

import asyncio
import collections
import itertools
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

from distributed import Future

from ccl_session.session import dask_internals, messages, rows
from ccl_session.session.client.progress_bars import ProgressBars, is_interactive
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.sync import FutureGenerator
from ccl_session.session.failure import SCATTERED_DATA, FailureKind, RemoteError

_T = TypeVar("_T")
_CHECK_SECONDS = 0.5
# A check names so many unfinished tasks. One that is stuck is among them once the rest have ended.
_CHECKED_TASKS = 64
# A task needs all its partitions in memory at once, even those that Dask has spilled.
_BYTES_PER_TASK = 2**28


class Partition(NamedTuple):
    length: int
    meta: rows.Rows
    fingerprint: int
    nbytes: int
    holders: Sequence[str]


def describe_partitions(
    proxy: SessionProxy, parts: list[Future[Any]]
) -> FutureGenerator[list[Partition]]:
    query = messages.LocateResults([part.key for part in parts])
    groups = _groups((yield proxy.connection.ask(query, proxy.new_header().timeout)))
    grouped = [[parts[number] for number in group] for group in groups]
    try:
        answers = yield from map_on_workers(proxy, "distribute", _describe, grouped)
    except BaseException:
        # The traceback would keep them, and Dask would repeat their error.
        parts.clear()
        grouped.clear()
        raise
    described = dict(zip(itertools.chain(*groups), itertools.chain(*answers), strict=True))

    async def locate() -> Any:
        return await proxy.client.who_has(parts)

    who_has = yield proxy.connection.spawn(locate)
    return [Partition(*described[number], who_has[part.key]) for number, part in enumerate(parts)]


def _groups(located: list[tuple[str, int] | None]) -> list[list[int]]:
    """Group the partitions that are already on one worker, as a task costs more than its work."""
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    totals: collections.Counter[str] = collections.Counter()
    for number, found in enumerate(located):
        if found:
            holder, nbytes = found
            totals[holder] += nbytes
            groups[holder, totals[holder] // _BYTES_PER_TASK].append(number)
        else:
            groups[number].append(number)
    return list(groups.values())


def _describe(parts: list[rows.Rows]) -> list[tuple[int, rows.Rows, int, int]]:
    return [(*rows.describe(part), rows.fingerprint(part), rows.nbytes(part)) for part in parts]


def map_on_workers(
    proxy: SessionProxy,
    label: str,
    function: Callable[..., _T],
    *arguments: Sequence[Any],
    outlasts_loss: bool = False,
) -> FutureGenerator[list[_T]]:
    """Do as ``Client.map`` and ``gather``, with a progress bar and an end to the wait.

    With ``outlasts_loss``, a lost member ends the wait only if for ``timeout`` no retry mends that.
    """
    connection, bar = proxy.connection, uuid.uuid4().hex
    if is_interactive():
        connection.bars.expect(bar, label)
    try:
        results: list[_T] = yield connection.spawn(
            lambda: _map(proxy, function, arguments, bar, outlasts_loss)
        )
    finally:
        connection.bars.close(bar)
    return results


async def _map(
    proxy: SessionProxy,
    function: Callable[..., _T],
    arguments: Sequence[Sequence[Any]],
    bar: str,
    outlasts_loss: bool,
) -> list[_T]:
    futures = proxy.client.map(function, *arguments, pure=False)
    gathering = asyncio.create_task(dask_internals.gather(proxy.client, futures))
    watching = asyncio.create_task(_raise_if_session_fails(proxy, futures, outlasts_loss))
    counting = asyncio.create_task(_show_progress(proxy.connection.bars, bar, futures))
    try:
        await asyncio.wait([gathering, watching], return_when=asyncio.FIRST_COMPLETED)
        return await (watching if watching.done() else gathering)
    except BaseException as error:
        if isinstance(error, CancelledError):
            error.add_note(SCATTERED_DATA)
        # The traceback would keep them, and Dask would repeat their error for the next attempt.
        for future in futures:
            future.release()
        raise
    finally:
        for task in (gathering, watching, counting):
            task.cancel()


async def _raise_if_session_fails(
    proxy: SessionProxy, futures: list[Future[Any]], outlasts_loss: bool
) -> Any:
    """Check the members. Dask would wait for a frozen or paused one, even if the session ends."""
    unmended = 0.0
    for count in itertools.count(1):
        await asyncio.sleep(_CHECK_SECONDS)
        waiting = (str(future.key) for future in futures if not future.done())
        keys = list(itertools.islice(waiting, _CHECKED_TASKS))
        query = messages.CheckMembers(proxy.new_header(), count * _CHECK_SECONDS, keys)
        try:
            await asyncio.wrap_future(proxy.connection.ask(query, query.header.timeout))
        except RemoteError as error:
            is_retrying = not all(ended.done() for ended in list(proxy.submissions.values()))
            unmended = 0.0 if is_retrying else unmended + _CHECK_SECONDS
            is_loss = error.failure.kind is FailureKind.SESSION_CHANGED
            if not (outlasts_loss and is_loss) or unmended > query.header.timeout:
                raise


async def _show_progress(bars: ProgressBars, bar: str, futures: list[Future[Any]]) -> None:
    while bar in bars:
        bars.update(bar, "computing partitions", sum(f.done() for f in futures), len(futures))
        await asyncio.sleep(0.25)
