"""The conformance suite on the RCCL path."""

import pytest

from ccl_session import selftest
from ccl_session.collectives.dtypes import FP8

SOME_TYPES = ["bool", "int16", "float32", "complex64", "float8_e4m3fn"]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gfx942", {"communicators": ["world", "row"]}),
        ("gfx950", {"communicators": ["col"], "dtypes": FP8}),
        ("gfx942", {"communicators": ["world", "row"], "dtypes": SOME_TYPES, "nonblocking": True}),
    ],
    ids=["gfx942", "gfx950", "non-blocking"],
)
def test_conformance(rig, architecture, options):
    rig.equip("rccl", architecture)
    for outcome in selftest.run(rig.start("rccl"), all_roots=False, **options):
        assert outcome.failures == []
        assert outcome.verified > 0
        assert outcome.refused > 0
