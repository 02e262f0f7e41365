"""An adapter loads no framework that the app does not use."""

import subprocess
import sys

import pytest

FRAMEWORKS = {"django", "fastapi", "flask", "starlette"}
SCRIPT = """
import sys
import pyguard.middleware{module}
from pyguard import Guard
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware

guard = Guard("imports", enabled=False)
WSGIMiddleware(print, guard), ASGIMiddleware(print, guard)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("module", "expected"),
    [("", set()), (".flask", {"flask"}), (".django", {"django"}), (".fastapi", {"starlette"})],
)
def test_adapter_imports_only_its_own_framework(module, expected):
    command = [sys.executable, "-c", SCRIPT.format(module=module)]
    assert FRAMEWORKS & {*subprocess.check_output(command, text=True).split()} == expected
