"""The default ``redis_timeout``, on each kind of server.

A busy machine can miss 100 ms. So a test that expects Redis's answer allows a miss only if the
call took that long, or if the host had already counted an outage.
"""

import asyncio
import time

import pytest

from tests.redis.hosts import connect, record_sleeps, state, wait_for_redis

DEFAULT = 0.1
CALLS = {
    "sync": lambda limiter: limiter.check(),
    "async": lambda limiter: asyncio.run(limiter.check_async()),
}


@pytest.fixture
def join(make_guard, tmp_path):
    def join(url, name):
        guard = make_guard(redis=url, state_dir=tmp_path / name, clock=None)
        connect(guard)
        return guard

    return join


@pytest.fixture(params=CALLS.values(), ids=CALLS)
def check(request):
    return request.param


def assert_fleet_is_exact(url, join, check):
    """The second host knows nothing of the bucket, so only Redis's answer can refuse it."""
    first, second = join(url, "first"), join(url, "second")
    for number in range(5):
        wait_for_redis(first, second)
        outages, began = [state(each)["outages"] for each in (first, second)], time.monotonic()
        verdicts = [check(each.limiter(f"l{number}", "1/day")).allowed for each in (first, second)]
        took = time.monotonic() - began
        has_missed = took >= DEFAULT or outages != [state(g)["outages"] for g in (first, second)]
        assert verdicts == [True, False] or has_missed


@pytest.mark.parametrize("kind", ["redis_server", "redis_sentinels", "redis_cluster"])
def test_healthy_server_decides(request, join, check, kind):
    assert_fleet_is_exact(request.getfixturevalue(kind).url, join, check)


def test_server_with_20_ms_latency_decides(redis_proxy, join, check):
    redis_proxy.delay = 0.02
    assert_fleet_is_exact(redis_proxy.url, join, check)


def test_frozen_server_is_given_the_default_once_and_is_used_again(
    redis_server, join, check, monkeypatch
):
    guard = join(redis_server.url, "host")
    sleeps = record_sleeps(guard, monkeypatch)
    redis_server.freeze()
    limiter = guard.limiter("frozen", "3/day")
    assert [check(limiter).allowed for _ in range(5)] == [True] * 3 + [False] * 2
    assert len(sleeps) <= 2  # a timer may fire a little early
    assert all(seconds <= DEFAULT for seconds in sleeps)
    redis_server.thaw()
    assert_fleet_is_exact(redis_server.url, join, check)
    wait_for_redis(guard)
    assert state(guard)["outages"] >= 1
