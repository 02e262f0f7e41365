"""The compiled packages import only downwards. import-linter cannot see their cimports."""

import re

import pytest

from tests.support.servers import ROOT

# Packages on one level do not import each other.
LEVELS = ["base", "shm", "ratelimit", "redis breaker http", "overload", "gate", "adapters"]
LEVEL = {package: number for number, level in enumerate(LEVELS) for package in level.split()}
IMPORT = r"(?m)^ *(?:from ([\w.]+) c?import|c?import ([\w.]+))"
OUTSIDE = r"pyguard\b(?!\._native)|\.\.\.|(redis|kazoo|werkzeug|django|fastapi|flask|starlette)\b"


def imports(package):
    """Pairs of a file's name and a module that it imports."""
    return [
        (path.name, module or plain)
        for path in (ROOT / "_native" / package).iterdir()
        if path.suffix in (".py", ".pyi", ".pyx", ".pxd")
        for module, plain in re.findall(IMPORT, path.read_text(encoding="utf-8"))
    ]


def test_every_compiled_package_has_a_level():
    assert {path.parent.name for path in ROOT.glob("_native/*/__init__.py")} == LEVEL.keys()


@pytest.mark.parametrize("package", LEVEL)
def test_compiled_package_imports_only_from_below(package):
    found = imports(package)
    assert found
    for file, module in found:
        assert not re.match(OUTSIDE, module), f"{file} imports {module}"
        if other := re.match(r"(?:\.\.|pyguard\._native\.)(\w+)", module):
            assert other[1] == package or LEVEL[other[1]] < LEVEL[package], f"{file}: {module}"
