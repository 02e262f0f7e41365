"""The site's API reference is whole, and a broken link fails its build."""

import ast
import importlib
import inspect
import re
import subprocess
import sys

import pytest
from sphinx.util.inventory import InventoryFile

import pyguard
from tests.project.test_docs import PAGES, ROOT, examples

SOURCES = {"pyguard": ROOT / "pyguard", "pyguard.middleware": ROOT / "middleware"}
# Only our adapters and Django use these.
NOT_FOR_USERS = {
    *("Request.raw", "Request.has_deposit", "RouteLimit.of", "WSGIMiddleware.app"),
    *(f"GuardMiddleware.{name}" for name in ("get_response", "process_exception", "process_view")),
}


def build(source, output, *options):
    command = [sys.executable, "-m", "sphinx", "-q", "-c", ROOT / "docs", *options, source, output]
    return subprocess.run(command, capture_output=True, text=True)


def exported():
    """Each name in a public module's ``__all__``, with that module."""
    for package, folder in SOURCES.items():
        for path in folder.rglob("*.py"):
            parts = [package, *path.relative_to(folder).with_suffix("").parts]
            module = ".".join(parts).removesuffix(".__init__")
            if "._" not in module and re.search(r"^__all__ =", path.read_text(), re.MULTILINE):
                yield from ((module, name) for name in importlib.import_module(module).__all__)


def imported_by_the_manual():
    for block in (block for page in PAGES for block in examples(page)):
        for node in ast.walk(ast.parse(block)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pyguard"):
                yield from ((node.module, each.name) for each in node.names)


def members(value):
    """A class's public methods and properties, but for those that another library's code calls."""
    bases = value.__mro__ if isinstance(value, type) else []
    foreign = [base for base in bases if not base.__module__.startswith("pyguard")]
    return {
        name
        for base in set(bases) - set(foreign)
        for name, member in vars(base).items()
        if (inspect.isroutine(member) or inspect.isdatadescriptor(member))
        and not name.startswith("_")
        and not any(hasattr(each, name) for each in foreign)
        and f"{value.__name__}.{name}" not in NOT_FOR_USERS
    }


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The folder of a site that has only the API's pages."""
    site = tmp_path_factory.mktemp("site")
    done = build(
        ROOT, site, "-Dinclude_patterns=docs/reference/api*", "-Droot_doc=docs/reference/api"
    )
    assert done.returncode == 0, done.stderr
    return site


def test_reference_has_every_public_name(reference):
    inventory = InventoryFile.loads((reference / "objects.inv").read_bytes(), uri="").data
    listed = {name for kind, names in inventory.items() if kind.startswith("py:") for name in names}
    wanted = set()
    for module, name in {*exported(), *imported_by_the_manual()}:
        value = getattr(importlib.import_module(module), name)
        module = "pyguard" if value is getattr(pyguard, name, None) else module
        wanted |= {f"{module}.{name}", *(f"{module}.{name}.{each}" for each in members(value))}
    assert {"pyguard.Limiter.allow", "pyguard.middleware.flask.FlaskGuard.limit"} < wanted
    assert not wanted - listed, sorted(wanted - listed)


def test_examples_in_docstrings_are_shown_as_code(reference):
    pages = "".join(page.read_text() for page in reference.glob("docs/reference/*.html"))
    assert pages.count("highlight-python") > 30
    assert re.findall("<blockquote>.*?</blockquote>", pages, re.DOTALL) == []


@pytest.mark.parametrize("link", ["gone.md", "other.md#gone", "#gone"])
def test_broken_link_fails_the_build(link, tmp_path):
    (docs := tmp_path / "source/docs").mkdir(parents=True)
    (docs / "other.md").write_text("# Other\n\n## Here\n")
    (docs / "index.md").write_text(
        f"# Index\n\n[good](other.md#here) [bad]({link})\n\n```{{toctree}}\nother\n```\n"
    )
    done = build(docs.parent, tmp_path / "site", "-W", "-bdummy")
    assert done.returncode == 1
    assert ["gone" in line for line in done.stderr.splitlines()] == [True]
