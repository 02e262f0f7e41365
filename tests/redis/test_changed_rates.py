"""A changed count on a cluster, in an outage, under leases and for those who wait."""

import pytest

from pyguard import RateLimited, Rule
from tests.native.ratelimit.test_changed_rates import DAY, drain
from tests.redis.hosts import make_host
from tests.support.clients import WSGIClient

__all__ = ["make_host"]


def test_cluster_keeps_the_tokens_of_each_rate(make_host, redis_cluster):
    plans = ["4/hour; 10/day; 99/month"]
    rule = Rule("plan", rate=lambda _: plans[-1])
    assert WSGIClient(make_host(redis_cluster.url, rule)).statuses(4) == [200] * 4
    for plan, left in [("3/hour; 50/day; 98/month", 0), ("40/hour; 11/day; 97/month", 7)]:
        plans.append(plan)
        client = WSGIClient(make_host(redis_cluster.url, rule))
        assert client.statuses(left + 1) == [200] * left + [429]
    assert drain(make_host(redis_cluster.url).limiter("l", "2/hour; 9/day")) == 2
    limiter = make_host(redis_cluster.url).limiter("l", "5/hour; 8/day")
    assert drain(limiter) == 3
    limiter.reset()
    assert drain(limiter) == 5


def test_reset_fills_a_bucket_that_a_far_larger_count_drained(make_host, redis_server):
    assert make_host(redis_server.url).limiter("l", "10000000/month").allow(cost=10**7)
    limiter = make_host(redis_server.url).limiter("l", "10/month")
    limiter.reset()
    assert drain(limiter) == 10


def test_fallback_starts_from_the_tokens_that_another_count_used(make_host, redis_server):
    assert make_host(redis_server.url).limiter("l", "100/day").allow("k", cost=60)
    guard = make_host(redis_server.url)
    small, large = guard.limiter("l", "10/day"), guard.limiter("l", "70/day")
    assert not small.allow("k")
    redis_server.stop()
    assert small.check("k").retry_after == pytest.approx(DAY * 0.51, abs=60)
    assert sum(large.allow("k") for _ in range(20)) == 10


def test_leases_of_two_counts_admit_no_more_than_the_looser(make_host, redis_server):
    limiters = [
        make_host(redis_server.url).limiter("l", f"{count}/second", burst=count * 600)
        for count in (100, 200)
    ]
    start = redis_server.client.time()[0]
    assert limiters[1].allow(cost=119_000)
    admitted = sum(limiter.allow() for _ in range(3000) for limiter in limiters)
    assert 0 < admitted <= 1000 + 200 * (redis_server.client.time()[0] + 2 - start)


def test_waiter_is_refused_with_the_old_counts_time(make_host, redis_server):
    assert make_host(redis_server.url).limiter("l", "1000/day").allow(cost=1000)
    with pytest.raises(RateLimited) as refusal:
        make_host(redis_server.url).limiter("l", "10/day").acquire(wait="1m")
    assert refusal.value.retry_after == pytest.approx(DAY * 0.991, abs=60)
