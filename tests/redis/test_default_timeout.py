"""The default ``redis_timeout``, on each kind of server.

A busy machine can miss 100 ms. So a test that expects Redis's answer allows a miss only if the
host has counted a timeout or an outage.
"""

import asyncio

import pytest

from tests.redis.hosts import connect, state, wait_for_redis
from tests.support.waiting import wait_until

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

    def misses():
        return [state(each)[what] for each in (first, second) for what in ("timeouts", "outages")]

    for number in range(5):
        wait_for_redis(first, second)
        before = misses()
        verdicts = [check(each.limiter(f"l{number}", "1/day")).allowed for each in (first, second)]
        assert verdicts == [True, False] or misses() != before


@pytest.mark.parametrize("kind", ["redis_server", "redis_sentinels", "redis_cluster"])
def test_healthy_server_decides(request, join, check, kind):
    assert_fleet_is_exact(request.getfixturevalue(kind).url, join, check)


def test_server_with_20_ms_latency_decides(redis_proxy, join, check):
    redis_proxy.delay = 0.02
    assert_fleet_is_exact(redis_proxy.url, join, check)


def test_frozen_server_is_an_outage_and_is_used_again(redis_server, join, check):
    guard = join(redis_server.url, "host")
    redis_server.freeze()
    limiter = guard.limiter("frozen", "3/day")
    assert [check(limiter).allowed for _ in range(5)] == [True] * 3 + [False] * 2
    wait_until(lambda: state(guard)["in_outage"])
    timeouts = state(guard)["timeouts"]
    assert not check(limiter).allowed
    assert state(guard)["timeouts"] == timeouts > 0
    redis_server.thaw()
    assert_fleet_is_exact(redis_server.url, join, check)
    wait_for_redis(guard)
    assert state(guard)["outages"] >= 1
