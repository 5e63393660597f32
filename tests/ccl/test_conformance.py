"""The conformance suite on the RCCL path."""

import pytest

from ccl_session import selftest
from ccl_session.collectives.dtypes import FP8


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gfx942", {"communicators": ["world", "row"]}),
        ("gfx950", {"communicators": ["col"], "dtypes": FP8}),
    ],
    ids=["gfx942", "gfx950"],
)
def test_conformance(rig, architecture, options):
    rig.equip("rccl", architecture)
    for outcome in selftest.run(rig.start("rccl"), all_roots=False, **options):
        assert outcome.failures == []
        assert outcome.verified > 0
        assert outcome.refused > 0
