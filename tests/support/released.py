"""Runs the last release, which ``make test`` builds, beside this checkout.

with ReleasedWorker() as old:
    old.run("guard = Guard('shop'); sms = guard.limiter('sms', '2/day')")
    assert old.eval("sms.allow()")
"""

import ast
import os
import select
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.servers import PATIENCE

RELEASED = Path(sys.prefix, "released")  # holds its package, and its checkout under "source"

_LOOP = """
import os, sys, traceback
import pyguard
from pyguard import *

assert pyguard.__file__.startswith(os.environ["PYTHONPATH"]), pyguard.__file__
replies, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    mode, code = eval(line)
    try:
        reply = eval(compile(code, "<released>", mode)), None
    except Exception:
        reply = None, traceback.format_exc()
    print(ascii(reply), file=replies, flush=True)
"""


class ReleasedWorker:
    """A process that has imported the release's public names, and runs the code that it is sent."""

    def __init__(self, env=None):
        assert (RELEASED / "pyguard").is_dir(), "the release is not built: run `make test`"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _LOOP],
            env=os.environ | {"PYTHONPATH": str(RELEASED)} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, statements):
        self._call("exec", textwrap.dedent(statements))

    def eval(self, expression):
        """Its value, which must be a literal."""
        return self._call("eval", expression)

    def _call(self, mode, code):
        print(ascii((mode, code)), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the worker hangs"
        value, error = ast.literal_eval(self.process.stdout.readline())
        assert error is None, error
        return value

    def kill(self):
        with self.process:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


@pytest.fixture
def released(state_dir):
    """A worker of the release, with the test's default state directory."""
    with ReleasedWorker() as worker:
        yield worker
