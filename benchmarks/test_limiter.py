"""One admitted decision for one key, in each library's in-memory store."""

import itertools
import subprocess
import sys
from datetime import timedelta

import floodgate
import limits
import pytest
import token_bucket

from benchmarks.report import Row, at_least, at_most

ROWS = [
    Row("allow(), against token-bucket", "allow", "token-bucket", at_least(10)),
    Row("allow(), against floodgate-rs", "allow", "floodgate-rs", at_least(3)),
    Row("allow(), against limits", "allow", "limits"),
    Row("An empty compiled method, against allow()", "empty", "allow", at_most(4)),
    Row(
        "allow() of 100,000 keys, against floodgate-rs",
        "allow, many",
        "floodgate-rs, many",
        at_least(1.5),
    ),
    Row(
        "The same, while their tokens are in use",
        "allow, in use",
        "floodgate-rs, in use",
        at_least(1.5),
    ),
    Row("A refusing allow(), against floodgate-rs", "refuse", "floodgate-rs, refuse"),
    Row("check(), against limits", "check", "limits"),
]

KEY = "203.0.113.7"
PER_HOUR = 3_600_000_000  # never reached
# A bucket that is full again when its key returns has given up its entry, and needs a new one.
MANY = pytest.mark.parametrize(("name", "per_hour"), [("many", PER_HOUR), ("in use", 1000)])
EMPTY = """
# cython: binding=False
cdef class Empty:
    def allow(self, key="", cost=1):
        return True
"""


def many_keys():
    return itertools.cycle([f"device-{number}" for number in range(100_000)])


def test_pyguard_allow(time_statement, make_guard):
    limiter = make_guard().limiter("bench", f"{PER_HOUR}/hour")
    time_statement("allow", "limiter.allow(key)", limiter=limiter, key=KEY)
    assert limiter.allow(KEY)


@MANY
def test_pyguard_many_keys(time_statement, make_guard, name, per_hour):
    limiter, keys = make_guard().limiter("bench", f"{per_hour}/hour"), many_keys()
    assert all(map(limiter.allow, itertools.islice(keys, 100_000)))
    time_statement(f"allow, {name}", "limiter.allow(next(keys))", limiter=limiter, keys=keys)
    assert limiter.allow(next(keys))


def test_pyguard_refusal(time_statement, make_guard):
    limiter = make_guard().limiter("bench", "1/hour")
    time_statement("refuse", "limiter.allow(key)", limiter=limiter, key=KEY)
    assert not limiter.allow(KEY)


def test_empty_method(time_statement, tmp_path, monkeypatch):
    (tmp_path / "empty.pyx").write_text(EMPTY)
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", "-3", "empty.pyx"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path)
    limiter = __import__("empty").Empty()
    time_statement("empty", "limiter.allow(key)", limiter=limiter, key=KEY)
    assert limiter.allow(KEY)


def test_pyguard_check(time_statement, make_guard):
    limiter = make_guard().limiter("bench", f"{PER_HOUR}/hour")
    time_statement("check", "limiter.check(key)", limiter=limiter, key=KEY)
    assert limiter.check(KEY)


def test_token_bucket(time_statement):
    limiter = token_bucket.Limiter(PER_HOUR / 3600, PER_HOUR, token_bucket.MemoryStorage())
    time_statement("token-bucket", "limiter.consume(key)", limiter=limiter, key=KEY)
    assert limiter.consume(KEY)


def test_floodgate(time_statement):
    limiter = floodgate.FixedMapping(PER_HOUR, timedelta(hours=1))
    time_statement("floodgate-rs", "limiter.trigger(key)", limiter=limiter, key=KEY)
    assert limiter.trigger(KEY) is None


@MANY
def test_floodgate_many_keys(time_statement, name, per_hour):
    limiter, keys = floodgate.FixedMapping(per_hour, timedelta(hours=1)), many_keys()
    assert not any(map(limiter.trigger, itertools.islice(keys, 100_000)))
    statement = "limiter.trigger(next(keys))"
    time_statement(f"floodgate-rs, {name}", statement, limiter=limiter, keys=keys)
    assert limiter.trigger(next(keys)) is None


def test_floodgate_refusal(time_statement):
    limiter = floodgate.FixedMapping(1, timedelta(hours=1))
    time_statement("floodgate-rs, refuse", "limiter.trigger(key)", limiter=limiter, key=KEY)
    assert limiter.trigger(KEY) is not None


def test_limits(time_statement):
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())
    rate = limits.parse(f"{PER_HOUR}/hour")
    time_statement("limits", "limiter.hit(rate, key)", limiter=limiter, rate=rate, key=KEY)
    assert limiter.hit(rate, KEY)
