"""A bucket whose count or burst changes keeps the tokens used, on a host and in Redis."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import Guard, RateLimited, Rule
from pyguard.testing import FakeClock
from tests.native.ratelimit.model import UsedTokens
from tests.support.clients import WSGIClient
from tests.support.redis import RedisServer

DAY = 86400


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["host", "redis"])
def make(request, make_guard, server):
    """Redis has a clock of its own, so these rates refill next to nothing during a test."""
    server.client.flushall()
    options = {"redis": server.url, "redis_timeout": 20} if request.param == "redis" else {}
    return lambda *rules: make_guard(*rules, **options)


def drain(*limiters):
    """How many they admit, taking turns until all refuse."""
    total = 0
    while (admitted := sum(limiter.allow() for limiter in limiters)) and total < 3000:
        total += admitted
    return total


def test_customer_who_upgrades_has_the_rest_of_the_new_plan(make):
    plans = {"ann": "10/day"}
    client = WSGIClient(make(Rule("plan", rate=lambda _: plans["ann"])))
    assert client.statuses(10) == [200] * 10
    plans["ann"] = "1000/day"
    assert client.statuses(992) == [200] * 990 + [429] * 2


def test_refused_key_has_its_new_tokens_at_once(make):
    guard = make()
    assert drain(guard.limiter("plan", "10/day")) == 10
    assert drain(guard.limiter("plan", "30/day")) == 20


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("tight", [("100/day", 2), ("2/day", None), ("1000/day", 7)])
def test_two_settings_at_once_admit_no_more_than_the_looser(make, tight, first):
    guard = make()
    limiters = [guard.limiter("l", "100/day"), guard.limiter("l", *tight)]
    assert drain(limiters[first], limiters[1 - first]) == 100


def test_small_burst_does_not_take_the_debt_of_a_large_one_for_junk(make):
    guard = make()
    small, large = (guard.limiter("l", "100/month", burst) for burst in (2, None))
    assert small.allow()
    assert large.allow(cost=99)
    assert not small.allow()
    assert large.peek().remaining == 0


def test_two_bursts_do_not_refill_each_other_over_time(make_guard, clock):
    guard, admitted = make_guard(), 0
    limiters = [guard.limiter("l", "100/minute", burst) for burst in (None, 2)]
    for _ in range(5000):
        admitted += sum(limiter.allow() for limiter in limiters)
        clock.advance("1ms")
    assert admitted == 108


def test_downgrade_is_told_to_wait_for_the_old_plan_to_drain(make):
    guard = make()
    assert guard.limiter("plan", "1000/day").allow(cost=1000)
    for _ in range(2):  # a refusal changes nothing
        decision = guard.limiter("plan", "10/day").check()
        assert decision.remaining == 0
        assert decision.retry_after == pytest.approx(DAY * 991 / 1000, abs=60)
        assert decision.reset_after == pytest.approx(DAY, abs=60)


def test_downgrade_locks_nobody_out_for_over_a_period(make_guard, clock):
    guard = make_guard()
    assert guard.limiter("plan", "1000000000/day").allow(cost=10**9)
    small = guard.limiter("plan", "1/day")
    clock.advance(DAY - 1)
    assert not small.allow()
    clock.advance(1)
    assert small.allow()


def test_waiter_does_not_turn_the_old_plans_tokens_into_a_long_debt(make_guard, clock):
    guard = make_guard()
    assert guard.limiter("plan", "1000/second").allow(cost=1000)
    with pytest.raises(RateLimited):
        guard.limiter("plan", "10/second").acquire(wait="2s")
    clock.advance(1)
    assert drain(guard.limiter("plan", "10/second")) == 10


def test_refund_and_reset_count_in_tokens_too(make):
    guard = make()
    large, small = guard.limiter("plan", "1000/day"), guard.limiter("plan", "10/day")
    assert large.allow(cost=500)
    small.refund(cost=10)
    assert large.peek().remaining == 510
    assert small.peek().reset_after == pytest.approx(DAY * 0.49, abs=60)
    small.reset()
    assert large.peek().remaining == 1000


def test_each_customer_may_have_a_count_of_their_own(make_guard):
    guard = make_guard()
    for count in range(1, 401):
        assert guard.limiter("plan", f"{count}/day").allow(count, cost=count)
    upgraded = guard.limiter("plan", "1000/day")
    assert [upgraded.peek(count).remaining for count in range(1, 401)] == [*range(999, 599, -1)]


def test_more_counts_than_a_limit_can_tell_apart_are_each_still_exact(make_guard):
    guard = make_guard()
    for count in range(3, 700):
        assert drain(guard.limiter("plan", f"{count}/day", burst=3)) == 3
        guard.limiter("plan", f"{count}/day", burst=3).reset()
        limiter = guard.limiter("plan", f"{count}/day")
        assert [limiter.allow(count, cost=count), limiter.allow(count)] == [True, False]


def test_codes_of_unused_counts_are_reused(make_guard, clock):
    guard = make_guard()
    for count in range(100, 700):
        assert guard.limiter("plan", f"{count}/day").allow(count)
    clock.advance(2 * DAY)
    assert drain(guard.limiter("plan", "10/day")) == 10
    assert guard.limiter("plan", "1000/day").peek().remaining == 990


def test_new_max_keys_keeps_the_tokens_used(make_guard, state_dir):
    with make_guard(state_dir=state_dir) as guard:
        assert drain(guard.limiter("plan", "10/day")) == 10
    guard = make_guard(state_dir=state_dir, max_keys=5000)
    assert guard.limiter("plan", "1000/day").peek().remaining == 990


# Counts that divide a minute, so that the model's fractions are whole nanoseconds.
settings = st.tuples(st.sampled_from([1, 2, 3, 10, 75, 1000, 60000]), st.integers(1, 50))
steps = st.tuples(settings, st.sampled_from([-2, 1, 1, 1, 5, 40]), st.sampled_from([0, 0, 1, 60]))


@given(st.lists(steps, max_size=30))
def test_any_settings_in_any_order_follow_the_model(steps):
    clock, model = FakeClock(), UsedTokens(60)
    with Guard("model", clock=clock, max_keys=10) as guard:
        for (count, burst), cost, seconds in steps:
            limiter = guard.limiter("l", f"{count}/minute", burst)
            if cost < 0:
                limiter.refund(cost=1)
                model.give(1)
            elif abs(model.used + cost - burst) > 1e-3 or model.used.denominator == 1:
                decision = limiter.check(cost=cost)
                assert decision.allowed == model.take(cost, count, burst)
                if not decision and cost <= burst:
                    wait = model.time_until_used(burst - cost)
                    assert decision.retry_after == pytest.approx(wait, abs=1e-3)
            found = limiter.peek()
            assert found.reset_after == pytest.approx(model.time_until_used(0), abs=1e-3)
            left = max(0, burst - model.used)
            assert math.floor(max(0, left - 1e-3)) <= found.remaining <= left
            clock.advance(seconds)
            model.advance(seconds)
