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
import dask
from dask.utils import parse_timedelta
from distributed import Client

from ccl_session import Comms
from ccl_session.backends import BACKENDS, GPU_BACKENDS
from ccl_session.cli.gpus import Gpus, find_gpus
from ccl_session.cli.local_cluster import local_cluster
from ccl_session.cli.output import plain_messages

#: The fewest that make a grid with both rows and columns.
_DEFAULT_WORKERS = 4

COUNT = click.IntRange(min=1)
_SECONDS = click.FloatRange(min=0, min_open=True)

_OPTIONS = [
    click.option("--scheduler", metavar="ADDRESS", help="Join this cluster; start none."),
    click.option(
        "--scheduler-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Join the cluster whose scheduler wrote this file.",
    ),
    click.option(
        "--workers",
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
    click.option("--timeout", type=_SECONDS, metavar="SECONDS", help="The limit for one call."),
    click.option(
        "--init-timeout",
        type=_SECONDS,
        metavar="SECONDS",
        help="The limit for reaching the scheduler, and for init.",
    ),
    click.option("-v", "--verbose", is_flag=True, help="Show logs, and an error's traceback."),
]


@dataclass(frozen=True)
class Target:
    """What is None comes from ``dask.config``."""

    scheduler: str | None
    scheduler_file: Path | None
    workers: int | None
    backend: str | None
    prows: int | None
    share_gpu: bool | None
    interface: str | None
    timeout: float | None
    init_timeout: float | None
    verbose: bool

    @contextmanager
    def session(self) -> Iterator[tuple[Comms, float]]:
        """A live session, and the seconds that its ``init`` took."""
        with ExitStack() as stack:
            if self.scheduler is None and self.scheduler_file is None:
                client = Client(stack.enter_context(self._start_cluster()))
            else:
                client = self._join()
            comms = Comms(
                stack.enter_context(client),
                backend=self.backend,
                prows=self.prows,
                n_workers=self.workers,
                share_gpu=self.share_gpu,
                interface=self.interface,
                timeout=self.timeout,
                init_timeout=self.init_timeout,
                verbose=self.verbose or None,
            )
            start = time.perf_counter()
            with comms:
                yield comms, time.perf_counter() - start

    def _setting(self, name: str) -> Any:
        return dask.config.get(f"ccl-session.{name}", override_with=getattr(self, name))

    def _start_cluster(self) -> Any:
        gpus = find_gpus() if self._setting("backend") in ("auto", *GPU_BACKENDS) else Gpus()
        usual = len(gpus.devices) or _DEFAULT_WORKERS
        if self._setting("share_gpu"):
            usual = max(usual, _DEFAULT_WORKERS)
        count = self.workers or dask.config.get("ccl-session.n-workers") or usual
        return local_cluster(count, gpus, self.verbose)

    def _join(self) -> Client:
        seconds = parse_timedelta(self._setting("init_timeout"))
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


def _await_file(path: Path, seconds: float) -> None:
    """A batch job may start its scheduler and this command together. Dask would wait for ever."""
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            raise FileNotFoundError(f"the scheduler file {path} did not appear in {seconds:g} s")
        time.sleep(0.1)


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared options to a command, which gets them as its first argument."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        target = Target(**{field.name: options.pop(field.name) for field in fields(Target)})
        if target.scheduler is not None and target.scheduler_file is not None:
            raise click.UsageError("give --scheduler or --scheduler-file, not both")
        with plain_messages(target.verbose, options.get("as_json", False)):
            command(target, **options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), wrapper)
