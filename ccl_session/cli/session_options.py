"""The cluster and session that a command works on, and the options that choose them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click
from distributed import Client, SpecCluster

from ccl_session import Comms
from ccl_session.backends import BACKENDS, GPU_BACKENDS
from ccl_session.cli.gpus import Gpus, find_gpus
from ccl_session.cli.local_cluster import local_cluster
from ccl_session.cli.output import plain_messages
from ccl_session.session.settings import Settings, parse_seconds

#: The fewest workers that make a grid with both rows and columns.
_DEFAULT_WORKERS = 4

COMMUNICATORS = ("world", "row", "col")
COUNT = click.IntRange(min=1)


def _parse_time(context: object, parameter: object, text: str | None) -> float | None:
    try:
        return None if text is None else parse_seconds("the time", text)
    except (TypeError, ValueError):
        raise click.BadParameter(f"{text!r} is not a time such as 30, 90s or 10m") from None


_OPTIONS = [
    click.option("--scheduler", metavar="ADDRESS", help="Join this cluster; start none."),
    click.option(
        "--scheduler-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Join the cluster whose scheduler wrote this file.",
    ),
    click.option(
        "--workers",
        "n_workers",
        type=COUNT,
        help=f"Start this many (default: one for each GPU, or {_DEFAULT_WORKERS}). "
        "On a joined cluster, wait for this many and use them (default: all).",
    ),
    click.option(
        "--backend",
        type=click.Choice(["auto", *BACKENDS], case_sensitive=False),
        help="By default, the first that every worker can run.",
    ),
    click.option("--prows", type=COUNT, help="The grid's rows (default: the squarest grid)."),
    click.option("--share-gpu", is_flag=True, default=None, help="Let ranks share a GPU."),
    click.option("--interface", metavar="NAME", help="The ranks' network interface."),
    click.option(
        "--timeout",
        callback=_parse_time,
        metavar="TIME",
        help="The limit for one call: seconds, or such as 10m.",
    ),
    click.option(
        "--init-timeout",
        callback=_parse_time,
        metavar="TIME",
        help="The limit for reaching the scheduler, and for init.",
    ),
    click.option(
        "-v", "--verbose", is_flag=True, default=None, help="Show logs, and an error's traceback."
    ),
]


@dataclass(frozen=True)
class SessionOptions:
    scheduler: str | None
    scheduler_file: Path | None
    #: Arguments of ``Comms``. What is None comes from ``dask.config``.
    arguments: dict[str, Any]

    @contextmanager
    def session(self) -> Iterator[tuple[Comms, float]]:
        """Yield a live session, and the seconds that its ``init`` took."""
        settings = Settings.resolve(**self.arguments)
        with ExitStack() as stack:
            if self.scheduler is None and self.scheduler_file is None:
                client = Client(stack.enter_context(_start_cluster(settings)))
            else:
                client = self._join(settings.init_timeout)
            comms = Comms(stack.enter_context(client), **self.arguments)
            start = time.perf_counter()
            with comms:
                yield comms, time.perf_counter() - start

    def _join(self, seconds: float) -> Client:
        if self.scheduler_file is not None:
            _await_file(self.scheduler_file, seconds)
        file = self.scheduler_file and str(self.scheduler_file)
        try:
            return Client(self.scheduler, scheduler_file=file, timeout=seconds)
        except Exception as error:
            # For a file that is not JSON, Dask raises without a message.
            cause = str(error) or (file and "it is not a scheduler file") or repr(error)
            raise OSError(
                f"cannot join the cluster at {self.scheduler or file}: {cause}"
            ) from error


def _start_cluster(settings: Settings) -> SpecCluster:
    gpus = find_gpus() if settings.backend in ("auto", *GPU_BACKENDS) else Gpus()
    usual = len(gpus.devices) or _DEFAULT_WORKERS
    if settings.share_gpu:
        usual = max(usual, _DEFAULT_WORKERS)
    return local_cluster(settings.n_workers or usual, gpus, settings.verbose)


def _await_file(path: Path, seconds: float) -> None:
    """Wait for the scheduler file, with a deadline; Dask would wait for ever.

    A batch job may start its scheduler and this command at the same time.
    """
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            raise FileNotFoundError(f"the scheduler file {path} did not appear in {seconds:g} s")
        time.sleep(0.1)


def with_session_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to a command, which gets them as its first argument."""

    @functools.wraps(command)
    def wrapper(scheduler: str | None, scheduler_file: Path | None, **options: Any) -> None:
        if scheduler is not None and scheduler_file is not None:
            raise click.UsageError("give --scheduler or --scheduler-file, not both")
        names = options.keys() & {field.name for field in fields(Settings)}
        arguments = {name: options.pop(name) for name in names}
        with plain_messages(bool(arguments["verbose"]), options.get("as_json", False)):
            command(SessionOptions(scheduler, scheduler_file, arguments), **options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), wrapper)
