"""``ccl-session bench``: time and bandwidth by size, with the options and columns of nccl-tests."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from ccl_session import Comms
from ccl_session.cli.measurement import COLLECTIVES, OPERATIONS, BenchCase, measure
from ccl_session.cli.output import echo_json, headline, json_option, session_summary
from ccl_session.cli.session_options import (
    COMMUNICATORS,
    COUNT,
    SessionOptions,
    with_session_options,
)
from ccl_session.collectives.dtypes import LONG_DOUBLES, NUMBER_TYPES, parse_dtype

_TYPES = [
    name
    for name, kind in NUMBER_TYPES.items()
    if kind in ("integer", "float") and name not in [dtype.name for dtype in LONG_DOUBLES]
]
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_LINE = "{:1}{:>11} {:>11} {:>15} {:>6} {:>5}" + 2 * " {:>10} {:>7} {:>7} {:>6}"


def _parse_size(context: object, parameter: object, text: str) -> int:
    match = re.fullmatch(r"([0-9]+)(?:([KMG])I?)?B?", text.upper())
    if match is None or not int(match[1]):
        raise click.BadParameter(f"{text!r} is not a size such as 8, 64K, 32M or 1G")
    return int(match[1]) * _UNITS[match[2] or ""]


@click.command(
    short_help="Measure a collective's time and bandwidth.", context_settings={"show_default": True}
)
@click.argument(
    "collective", type=click.Choice(list(COLLECTIVES)), default="allreduce", metavar="[COLLECTIVE]"
)
@click.option(
    "-b", "--min-bytes", default="8", callback=_parse_size, metavar="SIZE", help="The first size."
)
@click.option(
    "-e", "--max-bytes", default="32M", callback=_parse_size, metavar="SIZE", help="The last size."
)
@click.option("-f", "--factor", type=click.IntRange(min=2), default=4, help="From size to size.")
@click.option("-n", "--iters", type=COUNT, default=20, help="Timed calls at each size.")
@click.option(
    "-w", "--warmup-iters", type=click.IntRange(min=0), default=5, help="Calls before those."
)
@click.option(
    "-d",
    "--dtype",
    type=click.Choice(_TYPES),
    default="float32",
    metavar="TYPE",
    help="An integer or float type, fp8 included.",
)
@click.option("-o", "--op", type=click.Choice(list(OPERATIONS)), default="sum")
@click.option(
    "--communicator",
    type=click.Choice(COMMUNICATORS),
    default="world",
    help="All rows, or all columns, run at once.",
)
@json_option
@with_session_options
def bench(
    options: SessionOptions,
    collective: str,
    min_bytes: int,
    max_bytes: int,
    factor: int,
    iters: int,
    warmup_iters: int,
    dtype: str,
    op: str,
    communicator: str,
    as_json: bool,
) -> None:
    """Times a collective over a range of sizes, and verifies its result at each.

    COLLECTIVE is allreduce (the default), reduce, broadcast, allgather, gather, reduce_scatter,
    scatter, alltoall or sendrecv. Exits with status 1 if an element is wrong.
    """
    if min_bytes > max_bytes:
        raise click.UsageError(f"--min-bytes {min_bytes} is more than --max-bytes {max_bytes}")
    case = BenchCase(collective, communicator, parse_dtype(dtype), op, 0, warmup_iters, iters)
    with options.session() as (comms, _):
        ranks = {"world": comms.size, "row": comms.shape[1], "col": comms.shape[0]}[communicator]
        chunks = ranks if COLLECTIVES[collective].divides else 1
        sizes = _sizes(min_bytes, max_bytes, factor)
        counts = sorted({size // case.dtype.itemsize // chunks for size in sizes} - {0})
        if not counts:
            least = chunks * case.dtype.itemsize
            raise ValueError(
                f"the smallest {collective} of {dtype} here has {least} bytes; raise -e"
            )
        if not as_json:
            _show_header(comms, case)
        rows = []
        for count in counts:
            rows.append(_row(comms, replace(case, elements=count * chunks), count, ranks))
            if not as_json:
                _show_row(rows[-1])
        facts = session_summary(comms) | {"collective": collective, "communicator": communicator}
    timings = [row[mode] for row in rows for mode in ("out_of_place", "in_place") if row[mode]]
    wrong = sum(timing["wrong"] for timing in timings)
    mean = sum(timing["busbw"] for timing in timings) / len(timings)
    if as_json:
        echo_json({"ok": not wrong, **facts, "rows": rows, "wrong": wrong, "avg_busbw": mean})
    else:
        click.echo(f"# Wrong elements    : {wrong}\n# Avg bus bandwidth : {mean:.4g} GB/s")
    if wrong:
        raise click.ClickException(f"{collective} gave {wrong:,} wrong elements")


def _sizes(size: int, last: int, factor: int) -> Iterator[int]:
    while size <= last:
        yield size
        size *= factor


def _row(comms: Comms, case: BenchCase, count: int, ranks: int) -> dict[str, Any]:
    kind, size = COLLECTIVES[case.collective], case.elements * case.dtype.itemsize
    job = comms.options(name=f"bench {case.collective}")

    def timing(in_place: bool) -> dict[str, Any]:
        times, wrong = zip(*job.run(measure, case, in_place), strict=True)
        algbw = size / max(times) / 1e9
        busbw = algbw * kind.bus_factor(ranks)
        return {"time_us": max(times) * 1e6, "algbw": algbw, "busbw": busbw, "wrong": sum(wrong)}

    return {
        "size": size,
        "count": count,
        "type": case.dtype.name,
        "redop": case.op if kind.reduces else "none",
        "root": 0 if kind.rooted else -1,
        "out_of_place": timing(in_place=False),
        "in_place": timing(in_place=True) if kind.in_place else None,
    }


def _show_header(comms: Comms, case: BenchCase) -> None:
    click.echo(f"# {case.collective} on {case.communicator}: {headline(comms)}")
    for rank, member in enumerate(comms.members):
        click.echo(f"#  rank {rank} on {member['worker']}, {member['device'] or 'CPU'}")
    click.echo(f"#\n#{'':52}{'out-of-place':^34}{'in-place':^34}".rstrip())
    titles, units = ("time", "algbw", "busbw", "#wrong"), ("(us)", "(GB/s)", "(GB/s)", "")
    click.echo(_LINE.format("#", "size", "count", "type", "redop", "root", *2 * titles))
    click.echo(_LINE.format("#", "(B)", "(elements)", "", "", "", *2 * units).rstrip())


def _show_row(row: dict[str, Any]) -> None:
    facts = (row[key] for key in ("size", "count", "type", "redop", "root"))
    click.echo(_LINE.format("", *facts, *_cells(row["out_of_place"]), *_cells(row["in_place"])))


def _cells(timing: dict[str, Any] | None) -> list[str]:
    if timing is None:
        return 4 * ["N/A"]
    return "{time_us:.1f} {algbw:.2f} {busbw:.2f} {wrong}".format_map(timing).split()
