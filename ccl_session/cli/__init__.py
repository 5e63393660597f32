"""The ``ccl-session`` command."""

from __future__ import annotations

import click

from ccl_session import __version__
from ccl_session.cli.bench import bench
from ccl_session.cli.check import check
from ccl_session.cli.demo import demo

__all__ = ["main"]


@click.group(
    commands=[demo, check, bench], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="ccl-session")
def main() -> None:
    """Communicators for Dask, built once and reused by every job.

    Each command starts a cluster on this machine, or joins the one at --scheduler.
    """
