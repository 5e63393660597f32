"""Sphinx configuration for ``make docs``.

The source directory is the repository's root, so the relative links between the README, the manual
and the source files work both on the site and in the repository.
"""

import inspect
import re
from pathlib import Path

from ccl_session import __version__

project = "ccl_session"
release = __version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "docs/reference/*.rst"]
templates_path = [str(Path(__file__).with_name("_templates"))]
myst_heading_anchors = 4

default_role = "py:obj"
autodoc_typehints = "none"  # The docstrings give the types.
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_extra_path = ["_root"]
html_show_copyright = False
html_copy_source = False


def add_navigation(app, docname, source):
    """List the pages in the sidebar in the order of the README's table."""
    if docname == root_doc:
        table = source[0].partition("\n## Documentation\n")[2]
        pages = dict.fromkeys(re.findall(r"\]\(([\w/-]+)\.md\)", table))
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```", ""])


def unlink_folders(app, docname, source):
    """Keep only the text of a link to a folder, for which the site has no page."""
    page = Path(app.env.doc2path(docname))

    def replace(link):
        return link[1] if (page.parent / link[2]).is_dir() else link[0]

    source[0] = re.sub(r"\[([^\]]+)\]\(([\w./-]+)\)", replace, source[0])


def skip_foreign_members(app, what, name, member, skip, options):
    """Leave out what a class inherits from scikit-learn or from Python's own types."""
    member = getattr(member, "fget", member)
    if inspect.isroutine(member) or inspect.isdatadescriptor(member):
        module = getattr(member, "__module__", None) or ""
        if what != "module" and not module.startswith(project):
            return True
    return None


def hide_private_constructors(app, what, name, value, options, signature, annotation):
    """Show a class's signature only if it documents its parameters, so that users may call it."""
    is_documented = "Parameters\n---" in (inspect.getdoc(value) or "")
    return ("", None) if signature and inspect.isclass(value) and not is_documented else None


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("source-read", unlink_folders)
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("autodoc-process-signature", hide_private_constructors, priority=0)
