"""Keeps the table in docs/operations.md true. Run this file to print the table anew."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ccl_session import UnsupportedOpError
from ccl_session.backends.ccl.kernels import ccl_kernel
from ccl_session.backends.ccl.vendors import VENDORS
from ccl_session.backends.host.fabric import host_kernel
from ccl_session.collectives import dtypes, fp8
from ccl_session.collectives.dtypes import LONG_DOUBLES, float_limits, parse_dtype
from ccl_session.collectives.ops import ParsedOp
from ccl_session.collectives.reduction_strategies import (
    ExchangeReduction,
    NativeReduction,
    choose_reduction,
)
from ccl_session.selftest.reductions import OPERATIONS

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
FP8 = list(map(parse_dtype, dtypes.FP8))
NUMBER_TYPES = list(map(parse_dtype, dtypes.NUMBER_TYPES))


def gpu(vendor, architecture):
    support = VENDORS[vendor].fp8_support(22800, [architecture])
    not_numpy = SimpleNamespace(**{name: getattr(np, name) for name in dir(np) if name[0] != "_"})
    return SimpleNamespace(xp=not_numpy, kernel=lambda *args: ccl_kernel(*args, support))


BACKENDS = {
    "tcp, ucx": SimpleNamespace(xp=np, kernel=lambda op, dtype, *_: host_kernel(op, dtype)),
    "nccl from sm90; rccl on gfx950": gpu("nccl", "sm9.0"),
    "rccl on gfx942": gpu("rccl", "gfx942"),
    "nccl below sm90; rccl on other GPUs": gpu("nccl", "sm8.0"),
}


def cell(backend, op, dtype):
    operation = ParsedOp(op, 2 if op == "premul_sum" else None)
    try:
        plan = choose_reduction(backend, "", operation, dtype, 4, emulate=True)
    except UnsupportedOpError:
        return "refused"
    return {NativeReduction: "native", ExchangeReduction: "on request"}.get(type(plan), "emulated")


def test_bytes_declared_to_be_of_the_other_order_reach_no_kernel():
    swapped = np.dtype("float32").newbyteorder()
    assert {cell(backend, "sum", swapped) for backend in BACKENDS.values()} == {"refused"}


def rows_of(backend, types):
    rows = {}
    for dtype in types:
        name = dtype.type.__name__ if dtype in LONG_DOUBLES else dtype.name
        rows.setdefault(tuple(cell(backend, op, dtype) for op in OPERATIONS), []).append(name)
    return [f"| {', '.join(names)} | {' | '.join(cells)} |" for cells, names in rows.items()]


def tables():
    host, *gpus = BACKENDS.items()
    others = [dtype for dtype in NUMBER_TYPES if dtype not in FP8]
    assert len({tuple(rows_of(backend, others)) for _, backend in gpus}) == 1
    sections = [(*host, NUMBER_TYPES), ("nccl, rccl", gpus[0][1], others)]
    sections += [(f"fp8: {title}", backend, FP8) for title, backend in gpus]
    head = [f"| type | {' | '.join(OPERATIONS)} |", "|" + " --- |" * (len(OPERATIONS) + 1)]
    return "\n\n".join(
        "\n".join([f"### {title}", "", *head, *rows_of(backend, dtypes)])
        for title, backend, dtypes in sections
    )


@pytest.mark.skipif(not LONG_DOUBLES, reason="the table lists long doubles, which this CPU lacks")
def test_the_documented_table_is_what_the_backends_do():
    assert tables() + "\n" in PAGE.read_text(encoding="utf-8")
    assert rows_of(gpu("rccl", "gfx950"), FP8) == rows_of(gpu("nccl", "sm9.0"), FP8)
    assert rows_of(gpu("rccl", "gfx1100"), FP8) == rows_of(gpu("nccl", "sm8.9"), FP8)


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_tables_round_as_ml_dtypes_does_but_saturate(dtype):
    codes = np.arange(256, dtype=np.uint8)
    exact = np.sort(fp8.widen(np, codes, dtype))
    exact = exact[np.isfinite(exact)]
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
    np.testing.assert_array_equal(fp8.narrow(np, values, dtype), values.astype(dtype).view("u1"))
    beyond = fp8.narrow(np, np.float32([1e30, -1e30, np.nan]), dtype)
    limit = float(float_limits(dtype).max)
    np.testing.assert_array_equal(fp8.widen(np, beyond, dtype), [limit, -limit, np.nan])


if __name__ == "__main__":
    print(tables())
