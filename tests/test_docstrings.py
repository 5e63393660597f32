"""Validates the docstrings of the public API with numpydoc, and runs their examples.

An example may use two names without defining them: ``client``, a Dask client with four local
workers, and ``comms``, a live 2x2 session on them with the tcp backend.
"""

import doctest
import importlib
import inspect
import os

import pytest
from distributed import Client
from numpydoc.docscrape import get_doc_object
from numpydoc.validate import validate

from ccl_session import Comms
from tests.conftest import local_cluster
from tests.test_public_api import (
    MODULES,
    RETURNED_CLASSES,
    exports,
    has_public_constructor,
    own_members,
)

#: The checks that demand an extended summary, See Also and Examples in every docstring.
OPTIONAL_SECTIONS = {"ES01", "SA01", "EX01"}
UNDOCUMENTED_PARAMETERS = "PR01"

MAIN_ENTRY_POINTS = [
    "Comms",
    "Comms.run",
    "Comms.submit",
    "Comms.distribute",
    "Communicator.allreduce",
    "graph.Graph.from_edges",
    "graph.pagerank",
    "graph.bfs",
    "graph.louvain",
    "ml.KMeans",
    "ml.PCA",
    "ml.LogisticRegression",
    "ml.matmul",
]


def public_objects():
    """Every public function, class, method and property by name. A shared method counts once."""
    names = {}
    for name, value in [*exports(), *RETURNED_CLASSES.items()]:
        members = own_members(value) if inspect.isclass(value) else ()
        found = {name: value} | {f"{name}.{member}": getattr(value, member) for member in members}
        for full_name, member in found.items():
            # pytest wraps a fixture, and scikit-learn wraps ``transform``.
            member = inspect.unwrap(getattr(member, "__func__", member))
            if callable(member) or inspect.isdatadescriptor(member):
                names.setdefault(member, full_name)
    return {name: member for member, name in names.items()}


def examples_in(value):
    return doctest.DocTestParser().get_examples(value.__doc__ or "")


OBJECTS = public_objects()
PUBLIC_MODULES = {
    m.__name__: m for m in (importlib.import_module(f"ccl_session{s}") for s in MODULES)
}
WITH_EXAMPLES = {name: v for name, v in (PUBLIC_MODULES | OBJECTS).items() if examples_in(v)}


@pytest.mark.parametrize("name", OBJECTS)
def test_the_docstring_is_valid(name):
    value, ignored = OBJECTS[name], set(OPTIONAL_SECTIONS)
    if inspect.isclass(value) and not has_public_constructor(value):
        ignored.add(UNDOCUMENTED_PARAMETERS)
    errors = validate(get_doc_object(value))["errors"]
    assert [f"{code}: {message}" for code, message in errors if code not in ignored] == []


@pytest.mark.parametrize("name", MAIN_ENTRY_POINTS)
def test_a_main_entry_point_has_an_example_that_runs(name):
    examples = examples_in(OBJECTS[f"ccl_session.{name}"])
    assert any(example.want and not example.options.get(doctest.SKIP) for example in examples)


@pytest.fixture(scope="module")
def four_workers():
    with local_cluster(4) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.examples
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_give_their_output(name, four_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    four_workers.run(os.chdir, tmp_path)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    # Each docstring gets a new session, which its examples are free to resize or destroy.
    with Comms(four_workers, backend="tcp", prows=2, n_workers=4, timeout=60) as comms:
        # Functions of ``__main__`` are pickled by value, so those of an example reach the workers.
        names = {"__name__": "__main__", "client": four_workers, "comms": comms}
        test = doctest.DocTest(examples_in(WITH_EXAMPLES[name]), names, name, None, None, None)
        results = runner.run(test, out=report.append)
    assert not results.failed, "".join(report)
