"""Runs the code of a page in docs/recipes, in a test or in a server that a test starts."""

import shlex
from types import ModuleType
from unittest import mock

from pyguard import Guard
from tests.project.test_docs import ROOT, examples


def blocks(page, language):
    return examples(ROOT / f"docs/recipes/{page}.md", language)


def commands(page):
    """The arguments of each ``pyguard`` command that the page shows."""
    lines = [line for block in blocks(page, "console") for line in block.splitlines()]
    return [shlex.split(line.partition("pyguard ")[2]) for line in lines]


def load(page, *, count=1, yours=None, **settings):
    """Return the page's first ``count`` examples as a module.

    ``yours`` has the functions that the page leaves to its reader. ``settings`` replace those of
    its guards, which are listed in the module's ``guards``.
    """

    def make_guard(*arguments, **given):
        module.guards.append(Guard(*arguments, **given | settings))
        return module.guards[-1]

    module = ModuleType("recipe")
    vars(module).update(yours or {}, guards=[], __file__=__file__)
    with mock.patch("pyguard.Guard", make_guard):
        for block in blocks(page, "python")[:count]:
            exec(block, vars(module))
    return module
