"""A flood of new keys under another rule erases no quota and no ban."""

import pytest

from pyguard import Rule

KEY = {"key": "header:Key"}
FLOODS = {
    "short": {"rate": "1/minute"},
    "long": {"rate": "1/year"},
    "several": {"rate": "1/minute; 1/hour; 1/day"},
    "calendar": {"rate": "1/month", "window": "calendar"},
    "bans": {"rate": "1/minute", "ban": "1d"},
    "strikes": {"rate": "1/hour", "ban": "1d", "ban_after": 3},
}


@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
def test_flood_erases_no_quota_and_no_ban(make_guard, flood):
    guard = make_guard(
        Rule("flood", **flood, **KEY),
        Rule("plan", rate="1000/month", window="calendar", **KEY),
        Rule("rolling", rate="1000/month", **KEY),
        Rule("login", rate="1/second", ban="10m", **KEY),
        max_keys=2000,
    )
    flooded, login = guard.buckets("flood"), guard.buckets("login")
    quotas = [guard.buckets("plan"), guard.buckets("rolling")]
    for customer in range(100):  # half of them arrive when the table is full
        for quota in quotas:
            quota.acquire(customer)
        login.allow(customer, 2)
        for key in range(customer * 200, customer * 200 + 200 * (customer >= 40)):
            assert [flooded.allow(key), flooded.allow(key)] == [True, False]
    assert guard.stats()["keys"]["evictions"] > 5000
    for customer in range(100):
        assert [quota.peek(customer).remaining for quota in quotas] == [999, 999]
        assert login.peek(customer).retry_after == 600


def test_flood_under_the_same_rule_erases_the_least_used_first(make_guard):
    quota = make_guard().limiter("plan", "1000/month", window="calendar")
    assert all(quota.allow(customer, 2) for customer in range(100))
    assert all(quota.allow(f"invented {key}") for key in range(20_000))
    assert {quota.peek(customer).remaining for customer in range(100)} == {998}


def test_windows_that_have_ended_make_room(make_guard, clock):
    guard = make_guard()
    quota = guard.limiter("plan", "9/minute", window="calendar")
    for _ in range(20):
        assert all(quota.allow(customer) for customer in range(300))
        clock.advance(60)
    assert guard.stats()["keys"] == {"in_use": 300, "evictions": 0, "max_keys": 1000}


@pytest.mark.parametrize("unit", ["minutes", "days"])
def test_flood_under_several_rates_spares_quotas_of_a_fifth_of_the_table(make_guard, unit):
    guard = make_guard(max_keys=2000)
    quota = guard.limiter("plan", "1000/month", window="calendar")
    flooded = guard.limiter("flood", "; ".join(f"1 per {n} {unit}" for n in range(1, 9)))
    assert all(map(quota.allow, range(600)))
    assert all(map(flooded.allow, range(1000)))
    # A new key finds a quota in all 16 of its places once in 10 ** 11 times.
    assert {quota.peek(customer).remaining for customer in range(600)} == {999}
