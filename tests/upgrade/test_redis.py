"""The last release's buckets in Redis, taken over after its hosts and beside them."""

import pytest

from tests.redis.hosts import has_debits
from tests.support.waiting import wait_until
from tests.upgrade.test_host import take_turns


@pytest.fixture
def old(released, redis_server, tmp_path):
    options = {"redis": redis_server.url, "redis_timeout": 20, "state_dir": str(tmp_path / "old")}
    released.run(f"guard = Guard('test', max_keys=1000, **{options!r})")
    return released


@pytest.fixture
def guard(make_guard, redis_server):
    return make_guard(redis=redis_server.url, redis_timeout=20, clock=None)


def test_quota_is_taken_over_and_keeps_its_tokens_from_then_on(old, guard):
    assert old.eval('guard.limiter("sms", "7/month").allow("ann", cost=4)')
    old.kill()
    assert guard.limiter("sms", "7/month").check("ann").remaining == 2
    assert guard.limiter("sms", "100/month").peek("ann").remaining == 95


@pytest.mark.parametrize("first", [0, 1], ids=["old-first", "new-first"])
@pytest.mark.parametrize("rate", ["300/day", "301/day", "40/hour; 300/day"])
def test_both_releases_spend_one_bucket(old, guard, rate, first):
    takers = [
        lambda: old.eval(f"guard.limiter('l', {rate!r}).allow()"),
        guard.limiter("l", rate).allow,
    ]
    assert take_turns(takers[first], takers[1 - first]) == int(rate.partition("/")[0])


@pytest.mark.parametrize("bursts", [(None, 2), (2, None)])
def test_releases_with_different_bursts_do_not_refill_each_other(old, guard, bursts):
    takers = [
        lambda: old.eval(f"guard.limiter('l', '100/day', {bursts[0]}).check().allowed"),
        guard.limiter("l", "100/day", bursts[1]).allow,
    ]
    assert take_turns(*takers) == 100
    assert old.eval(f"guard.limiter('l', '100/day', {bursts[0]}).peek().remaining") == 0


@pytest.mark.parametrize("bursts", [(100, 2), (2, 100)])
def test_bursts_that_take_weeks_to_fill_do_not_refill_each_other(old, guard, bursts):
    def take_as_old():
        old.run(f"limiter = guard.limiter('l', '100/month', {bursts[0]})")
        # A refund of nothing reaches Redis even while the host remembers a refusal.
        return old.eval("limiter.refund(cost=0) or limiter.allow()")

    assert 50 <= take_turns(take_as_old, guard.limiter("l", "100/month", bursts[1]).allow) <= 100


@pytest.mark.parametrize("count", [20, 2000], ids=["a day's debt", "less"])
def test_release_refuses_a_bucket_in_debt_until_it_is_repaid(old, guard, count):
    limiter = guard.limiter("l", f"{count}/day", 200, exact=False)
    assert limiter.allow("first")
    assert old.eval(f"guard.limiter('l', '{count}/day', 200).allow(cost=200)")
    assert limiter.allow(cost=20)  # this host has never seen the key
    wait_until(lambda: not has_debits(guard))
    old.run("guard.reset()")
    wait = old.eval(f"guard.limiter('l', '{count}/day', 200).check().retry_after")
    assert wait == pytest.approx(21 * 86400 / count, abs=120)


def test_release_reads_the_longest_value_that_is_written(old, guard):
    rate, burst = "100000000000000 per 3650 days", 10**14
    assert guard.limiter("l", rate, burst).allow(cost=burst)
    left = old.eval(f"guard.limiter('l', {rate!r}, {burst}).peek().remaining")
    assert left < burst // 10**5
