"""Runs the Python blocks of the README and the manual, and checks the links and the reference."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client
from numpydoc.docscrape import NumpyDocString

from tests.conftest import local_cluster
from tests.test_public_api import RETURNED_CLASSES, exports, instance_attributes, own_members

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
GENERATED = "_build", "reference"


def blocks(page):
    """All but those after the comment ``<!-- not run -->``."""
    found = re.findall(r"(<!-- not run -->\n)?```python\n(.*?)```", page.read_text("utf-8"), re.S)
    return [code for skipped, code in found if not skipped]


@pytest.fixture(scope="module")
def four_workers():
    with local_cluster(4) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.examples
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples(page, four_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    four_workers.run(os.chdir, tmp_path)
    names = {"client": four_workers, "__name__": "__main__"}
    for code in blocks(page):
        exec(compile(code, str(page), "exec"), names)
    if "comms" in names:
        names["comms"].destroy()


@pytest.mark.examples
def test_the_readme_example_is_a_whole_program(tmp_path):
    (code,) = blocks(ROOT / "README.md")
    (tmp_path / "example.py").write_text(code)
    output = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    assert "[1, 1, 5, 5]" in output


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"docs/{page.name}" not in prose(ROOT / "README.md")] == []


@pytest.mark.examples
def test_the_reference_has_every_public_name(tmp_path):
    from sphinx.util.inventory import InventoryFile

    # Sphinx writes the reference's sources beside the manual, so it gets a copy. Links out of the
    # copy then break, which is harmless: `make docs` is what fails on warnings.
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns(*GENERATED))
    shutil.copy(ROOT / "README.md", tmp_path)
    build = [sys.executable, "-m", "sphinx", "-q", "-c", tmp_path / "docs", tmp_path]
    subprocess.run([*build, tmp_path / "site"], cwd=ROOT, check=True)
    inventory = InventoryFile.loads((tmp_path / "site" / "objects.inv").read_bytes(), uri="").data
    found = {name for kind, names in inventory.items() if kind.startswith("py:") for name in names}

    expected = set()
    for name, value in [*exports(), *RETURNED_CLASSES.items()]:
        expected.add(name)
        if inspect.isclass(value):
            # A class's page also shows what its docstring lists, though the index does not.
            sections = NumpyDocString(inspect.getdoc(value))
            entries = sections["Parameters"] + sections["Attributes"]
            listed = {word for entry in entries for word in entry.name.split(", ")}
            members = {*own_members(value), *instance_attributes(value)} - listed
            expected |= {f"{name}.{member}" for member in members}
    assert sorted(expected - found) == []
