"""Interpreters that run the code they are sent, on this checkout or on the last release.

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

from tests.support.programs import Program
from tests.support.servers import TIMEOUT

RELEASED = Path(sys.prefix, "released")  # holds its package, and its checkout under "source"

_IMPORT_RELEASE = """
import os
import pyguard
from pyguard import *

assert pyguard.__file__.startswith(os.environ["PYTHONPATH"]), pyguard.__file__
"""

_LOOP = """
import sys, traceback
replies, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    mode, code = eval(line)
    try:
        reply = eval(compile(code, "<sent>", mode)), None
    except Exception:
        reply = None, traceback.format_exc()
    print(ascii(reply), file=replies, flush=True)
"""


class Interpreter(Program):
    """A fresh process that runs ``setup``, and then the code that it is sent."""

    def __init__(self, setup, *flags, **popen):
        self.process = subprocess.Popen(
            [sys.executable, *flags, "-c", setup + _LOOP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            **popen,
        )
        self.pid = self.process.pid

    def run(self, statements):
        self._call("exec", textwrap.dedent(statements))

    def eval(self, expression):
        """Its value, which must be a literal."""
        return self._call("eval", expression)

    def _call(self, mode, code):
        print(ascii((mode, code)), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "the worker hangs"
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read() if self.process.stderr else "the worker has died"
        value, error = ast.literal_eval(line)
        assert error is None, error
        return value

    def exit(self, timeout=TIMEOUT):
        """Let its script end. Returns what it wrote to stderr, if that is a pipe."""
        _, errors = self.process.communicate(timeout=timeout)
        assert self.process.returncode == 0, f"exit code {self.process.returncode}: {errors}"
        return errors

    def kill(self):
        with self.process:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class ReleasedWorker(Interpreter):
    """An interpreter that has imported the public names of the release."""

    def __init__(self, env=None):
        assert (RELEASED / "pyguard").is_dir(), "the release is not built: run `make test`"
        env = os.environ | {"PYTHONPATH": str(RELEASED)} | (env or {})
        super().__init__(_IMPORT_RELEASE, "-P", env=env)


@pytest.fixture
def released(state_dir):
    """A worker of the release, with the test's default state directory."""
    with ReleasedWorker() as worker:
        yield worker
