"""``ccl-session check``: what each worker has, and whether every collective gives right values."""

from __future__ import annotations

import importlib.metadata
import platform
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import click

from ccl_session import Comms, Handle, __version__, selftest
from ccl_session._warnings import warn
from ccl_session.cli.output import echo_json, echo_table, headline, json_option, session_summary
from ccl_session.cli.session_options import COMMUNICATORS, SessionOptions, with_session_options

_TYPES = list(selftest.NUMBER_TYPES)
#: Libraries and networks change algorithm and protocol with size, so test large messages too.
_LARGE_WIDTH = 2**16 + 1
_MAX_FAILURES_SHOWN = 10


@click.command(short_help="Test every collective on a cluster.")
@click.option(
    "--dtype",
    "dtypes",
    type=click.Choice(_TYPES),
    metavar="TYPE",
    multiple=True,
    help="Only this type, such as float32 or float8_e4m3fn. Repeatable.",
)
@click.option(
    "--op",
    "operations",
    type=click.Choice(selftest.OPERATIONS),
    multiple=True,
    help="Only this operation. Repeatable.",
)
@json_option
@with_session_options
def check(
    options: SessionOptions, dtypes: Sequence[str], operations: Sequence[str], as_json: bool
) -> None:
    """Lists each worker's versions, library, device and interface. Then tests every collective,
    operation and type on world, row and column, against values computed on the host.

    Exits with status 1 on a fault, and names it.
    """
    with options.session() as (comms, _):
        workers = _worker_info(comms)
        if not as_json:
            click.echo(headline(comms))
            _show_workers(workers)
            click.echo("\nSelf-test")
        tests = []
        for test in _self_test(comms, dtypes or _TYPES, operations or selftest.OPERATIONS):
            tests.append(test)
            if not as_json:
                _show_test(test)
        failures = [failure for test in tests for failure in test["failures"]]
        report = {"ok": not failures, **session_summary(comms), "workers": workers, "tests": tests}
    if as_json:
        echo_json(report)
    if failures:
        shown = "\n  ".join(failures[:_MAX_FAILURES_SHOWN])
        raise click.ClickException(f"wrong results: {len(failures)}, beginning with\n  {shown}")
    if not as_json:
        click.echo("\nAll results are right.")


def _worker_info(comms: Comms) -> list[dict[str, Any]]:
    workers: list[dict[str, Any]] = [
        {"rank": rank} | member | software
        for rank, (member, software) in enumerate(
            zip(comms.members, comms.run(_software), strict=True)
        )
    ]
    for package in workers[0]["packages"]:
        versions = {worker["packages"].get(package, "none") for worker in workers}
        if len(versions) > 1:
            text = f"the workers' versions of {package} differ: {', '.join(sorted(versions))}"
            warn(text, RuntimeWarning)
    return workers


def _software(handle: Handle) -> dict[str, Any]:
    packages = {"python": platform.python_version(), "ccl-session": __version__}
    for name in ("dask", "distributed", "numpy", "ml_dtypes"):
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    packages[handle.xp.__name__] = handle.xp.__version__
    return {"host": socket.gethostname(), "packages": packages}


def _self_test(
    comms: Comms, dtypes: Sequence[str], operations: Sequence[str]
) -> Iterator[dict[str, Any]]:
    sizes: dict[str, dict[str, Any]] = {
        "small": {"dtypes": dtypes, "operations": operations},
        "large": {"dtypes": ["float32"], "operations": ["sum"], "width": _LARGE_WIDTH},
    }
    for name in COMMUNICATORS:
        for size, cases in sizes.items():
            (outcome,) = selftest.run(comms, communicators=[name], all_roots=False, **cases)
            yield {
                "communicator": name,
                "messages": size,
                "compared": outcome.verified,
                "refused": outcome.refused,
                "failures": outcome.failures,
            }


def _show_workers(workers: Sequence[dict[str, Any]]) -> None:
    rows = [
        (w["rank"], w["worker"], w["host"], w["interface"] or "-", w["device"] or "CPU")
        for w in workers
    ]
    echo_table([("rank", "worker", "host", "interface", "device"), *rows])
    alike: dict[str, list[int]] = {}
    for worker in workers:
        lines = [", ".join(f"{name} {version}" for name, version in worker["packages"].items())]
        if worker["path"]:
            lines.append(f"library {worker['version']} at {worker['path']}")
        alike.setdefault("\n  ".join(lines), []).append(worker["rank"])
    for software, ranks in alike.items():
        where = "every rank" if len(alike) == 1 else f"ranks {ranks}"
        click.echo(f"\nOn {where}\n  {software}")


def _show_test(test: dict[str, Any]) -> None:
    click.echo(
        f"  {test['communicator']:<5}  {test['messages']} messages  "
        f"{test['compared']:>7,} compared  {test['refused']:>5,} rightly refused  "
        f"{len(test['failures']):,} wrong"
    )
