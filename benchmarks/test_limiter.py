"""One admitted decision for one key, in each library's in-memory store."""

from datetime import timedelta

import floodgate
import limits
import token_bucket

from benchmarks.report import Row, at_least

ROWS = [
    Row("allow(), against token-bucket", "allow", "token-bucket", at_least(7)),
    Row("allow(), against floodgate-rs", "allow", "floodgate-rs", at_least(2)),
    Row("allow(), against limits", "allow", "limits"),
    Row("check(), against limits", "check", "limits"),
]

KEY = "203.0.113.7"
PER_HOUR = 3_600_000_000  # never reached


def test_pyguard_allow(time_statement, make_guard):
    limiter = make_guard().limiter("bench", f"{PER_HOUR}/hour")
    time_statement("allow", "limiter.allow(key)", limiter=limiter, key=KEY)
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


def test_limits(time_statement):
    limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())
    rate = limits.parse(f"{PER_HOUR}/hour")
    time_statement("limits", "limiter.hit(rate, key)", limiter=limiter, rate=rate, key=KEY)
    assert limiter.hit(rate, KEY)
