"""Pins the public names and signatures. A call that has worked must keep working.

So public_api.txt may gain lines, and a line may gain arguments with defaults. A default changes
only if the calls that succeeded with the old one give the same results with the new one.

``python -m tests.test_public_api`` prints the present ones.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click

from ccl_session.cli import main
from ccl_session.session.client.launcher import JobLauncher

MODULES = [
    "",
    ".graph",
    ".ml",
    ".compat.raft",
    ".compat.cugraph",
    ".compat.cuml",
    ".compat.xgboost",
    ".testing",
    ".torch",
]
#: Classes that are in no ``__all__``, but whose instances a public method returns.
RETURNED_CLASSES = {f"{cls.__module__}.{cls.__name__}": cls for cls in [JobLauncher]}


def call_form(function):
    """Without annotations, which may be sharpened."""
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def exports():
    """The full name and the value of everything in a public module's ``__all__``."""
    for suffix in MODULES:
        module = importlib.import_module(f"ccl_session{suffix}")
        for short in sorted(module.__all__):
            yield f"{module.__name__}.{short}", getattr(module, short)


def has_public_constructor(cls):
    """Users make these themselves, and only receive the instances of the other classes."""
    return hasattr(cls, "fit") or cls.__name__ in ("Comms", "PerRank")


def own_members(cls):
    """The public names of a class, without those from scikit-learn or Python's own types."""
    for attribute in sorted({*dir(cls), *vars(cls)}):
        owner = next((base for base in cls.__mro__ if attribute in vars(base)), object)
        is_generated = attribute.endswith("_request")  # by scikit-learn
        is_ours = owner.__module__.startswith("ccl_session") and not is_generated
        if is_ours and not attribute.startswith("_"):
            yield attribute


def members(name, cls):
    for attribute in own_members(cls):
        value = getattr(cls, attribute)
        yield f"{name}.{attribute}" + (call_form(value) if inspect.isroutine(value) else "")


def instance_attributes(cls):
    """The public names that ``__init__`` assigns."""
    for base in cls.__mro__:
        if dataclasses.is_dataclass(base):  # whose __init__ has no source
            yield from sorted(f.name for f in dataclasses.fields(base) if f.name[0] != "_")
        elif base.__module__.startswith("ccl_session") and "__init__" in vars(base):
            assigned = re.findall(
                r"self\.([a-z]\w*)(?:: [^=]+)? = ", inspect.getsource(base.__init__)
            )
            yield from sorted(set(assigned))


def surface():
    for name, value in exports():
        if inspect.isclass(value):
            yield name + (call_form(value.__init__) if has_public_constructor(value) else "")
            yield from members(name, value)
            if not hasattr(value, "fit"):
                yield from (f"{name}().{attribute}" for attribute in instance_attributes(value))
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


if __name__ == "__main__":
    print("\n".join(surface()))
