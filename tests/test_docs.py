"""Runs the Python blocks of the README and the docs, page by page, and checks their links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client

from tests.conftest import local_cluster

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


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


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"docs/{page.name}" not in prose(ROOT / "README.md")] == []
