"""Pins the public names and signatures. Lines may be added to public_api.txt, never changed.

``python -m tests.test_public_api`` prints the present ones.
"""

import importlib
import inspect
import re
from pathlib import Path

import click

import ccl_session
from ccl_session.cli import main
from ccl_session.session.client.launcher import JobLauncher

MODULES = ["", ".graph", ".ml", ".compat.raft", ".compat.cugraph", ".testing"]


def call_form(function):
    """Without annotations, which may be sharpened."""
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def members(name, cls):
    for attribute in sorted({*dir(cls), *vars(cls)}):
        owner = next((base for base in cls.__mro__ if attribute in vars(base)), object)
        if not attribute.startswith("_") and owner.__module__.startswith("ccl_session"):
            value = getattr(cls, attribute)
            if not attribute.endswith("_request"):  # scikit-learn generates these
                yield f"{name}.{attribute}" + (call_form(value) if inspect.isroutine(value) else "")


def attributes(name, cls):
    """Those that an instance gets when it is made."""
    for base in cls.__mro__:
        if base.__module__.startswith("ccl_session") and "__init__" in vars(base):
            assigned = re.findall(
                r"self\.([a-z]\w*)(?:: [^=]+)? = ", inspect.getsource(base.__init__)
            )
            yield from (f"{name}().{attribute}" for attribute in sorted(set(assigned)))


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"ccl_session{suffix}")
        for short in sorted(module.__all__):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isclass(value):
                takes_arguments = hasattr(value, "fit") or short in ("Comms", "PerRank")
                yield name + (call_form(value.__init__) if takes_arguments else "")
                yield from members(name, value)
                yield from () if hasattr(value, "fit") else attributes(name, value)
            else:
                yield name + (call_form(value) if inspect.isroutine(value) else "")
    yield from members("ccl_session.Comms.options()", JobLauncher)
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            words = (
                parameter.opts if isinstance(parameter, click.Option) else [parameter.name.upper()]
            )
            yield f"ccl-session {name} {' '.join(words)}"


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_the_reference_names_all_of_the_core():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    names = [line.partition("(")[0].split(".") for line in surface() if line.startswith("ccl_")]
    assert [name for name in names if name[1] in ccl_session.__all__ and name[-1] not in page] == []


if __name__ == "__main__":
    print("\n".join(surface()))
