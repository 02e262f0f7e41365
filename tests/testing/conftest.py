"""Runs a user's suite in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

SERVICE = """
from pyguard import Guard
from pyguard.testing import FakeClock

guard = Guard("shop", max_keys=1000)
sms = guard.limiter("sms", "2/day")
faked = Guard("shop", max_keys=10, clock=FakeClock()).limiter("sms", "2/day")

def spend(limiter):
    return sum(limiter.allow() for _ in range(5))

def check_fresh():
    assert guard.stats()["limiters"]["sms"] == {"served": 0, "refused": 0}
    assert (spend(sms), spend(faked)) == (2, 2)
    held.append(guard.breaker("engine", concurrency=1).permit())
    guard.breaker("engine").force("open")

held = []
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "service.py").write_text(SERVICE)
    (scratch := tmp_path / "scratch").mkdir()

    def run(command, *, passes=True, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        done = subprocess.run(
            [sys.executable, *command.split()],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(scratch)},
            capture_output=True,
            text=True,
        )
        assert (done.returncode == 0) == passes, done.stdout + done.stderr
        assert not list(scratch.glob("pyguard*"))
        return done.stdout + done.stderr

    return run
