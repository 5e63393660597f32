"""Without a C compiler, the build says so in one line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("command", [["make", "demo"], [sys.executable, "setup.py", "build_ext"]])
def test_a_missing_compiler_is_named(command):
    environment = {"PATH": os.environ["PATH"], "CC": "nonesuch-cc"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert 'needs a C compiler, and "nonesuch-cc" was not found' in line
