"""Admitted decisions through one Redis on loopback, beside limits (fixed window) on the same."""

import itertools

import limits
import pytest

from benchmarks.report import Row, at_least, at_most

ROWS = [
    Row("Redis, a busy key, against limits", "busy", "limits busy", at_least(300)),
    Row("Redis calls for a busy key's requests", "busy calls", target=at_most(1), unit="%"),
    Row("Redis, a new key each time, against limits", "new 1", "limits new 1", at_least(1), "us"),
    Row(
        "Redis, a new key and three rules, against limits",
        "new 3",
        "limits new 3",
        at_least(2),
        "us",
    ),
]

NEVER_REACHED = "3600000000/hour"
RATES = ["10/minute", "100/hour", "1000/day"]


@pytest.fixture
def guard(make_guard, redis_server):
    """An outage would flatter it, so a slow answer is waited for."""
    guard = make_guard(redis=redis_server.url, redis_timeout=10)
    yield guard
    assert guard.stats()["redis"]["outages"] == 0
    assert [each["refused"] for each in guard.stats()["limiters"].values()] == [0]


@pytest.fixture
def peer(redis_server):
    storage = limits.storage.storage_from_string(redis_server.url)
    return limits.strategies.FixedWindowRateLimiter(storage)


def new_keys():
    return map(str, itertools.count())


def test_pyguard_busy_key(time_statement, guard, figures):
    limiter = guard.limiter("bench", NEVER_REACHED)
    time_statement("busy", "limiter.allow('key')", limiter=limiter)
    stats = guard.stats()
    figures["busy calls"] = stats["redis"]["calls"] / stats["limiters"]["bench"]["served"]


def test_limits_busy_key(time_statement, peer):
    rate = limits.parse(NEVER_REACHED)
    time_statement("limits busy", "peer.hit(rate, 'key')", peer=peer, rate=rate)
    assert peer.hit(rate, "key")


@pytest.mark.parametrize("rules", [1, 3])
def test_pyguard_new_key(time_statement, guard, rules):
    """Each rate has a bucket, and they are charged together as a request's rules are."""
    limiter = guard.limiter("bench", "; ".join(RATES[:rules]))
    time_statement(f"new {rules}", "limiter.allow(next(keys))", limiter=limiter, keys=new_keys())
    assert guard.stats()["redis"]["calls"] == guard.stats()["limiters"]["bench"]["served"]


@pytest.mark.parametrize("rules", [1, 3])
def test_limits_new_key(time_statement, peer, rules):
    rates = {f"rate{n}": limits.parse(text) for n, text in enumerate(RATES[:rules])}
    statement = "key = next(keys); " + " and ".join(f"peer.hit({name}, key)" for name in rates)
    time_statement(f"limits new {rules}", statement, peer=peer, keys=new_keys(), **rates)
    assert peer.get_window_stats(rates["rate0"], "0").remaining == 9
