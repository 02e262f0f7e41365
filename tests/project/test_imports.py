"""Imports point from middleware/ to pyguard/ to _native/, inside functions too."""

import re

import pytest

from tests.support.servers import ROOT

IMPORT = r"(?m)^ *(?:from ([\w.]+) c?import \(?\s*(\w+)|c?import ([\w.]+))"
FRAMEWORKS = "django|fastapi|flask|starlette"


def imports(folder):
    """Each as the file's name and a dotted path."""
    return [
        (path.name, plain or f"{module}.{name}")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".pyi", ".pyx", ".pxd")
        for module, name, plain in re.findall(IMPORT, path.read_text(encoding="utf-8"))
    ]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("_native", rf"\.\.\.|pyguard\b(?!\._native)|(redis|kazoo|werkzeug|{FRAMEWORKS})\b"),
        ("pyguard", rf"\.|(pyguard\.middleware|{FRAMEWORKS})\b"),
    ],
)
def test_layer_imports_nothing_from_above(folder, forbidden):
    found = imports(folder)
    assert len(found) > 100
    assert [each for each in found if re.match(forbidden, each[1])] == []
