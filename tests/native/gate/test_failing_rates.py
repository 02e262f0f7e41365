"""A ``rate`` callable that fails does not lift its limit."""

import pytest

from pyguard import Rule
from tests.support.clients import WSGIClient


@pytest.fixture
def plans():
    return {"free": "2/day", "paid": "5/day; 100/month", "banned": "0/day", "ours": None}


@pytest.fixture
def start(make_guard, plans, state_dir):
    def rate(request):
        return plans[request.headers["X-Api-Key"]]

    def start(**settings):
        rule = Rule("plan", rate=rate, key="header:X-Api-Key", **settings)
        return make_guard(rule, state_dir=state_dir)

    return start


def served(guard, key, requests=8):
    client, headers = WSGIClient(guard), {"X-Api-Key": key} if key else {}
    return [client.get("/", headers=headers).status for _ in range(requests)].count(200)


@pytest.mark.parametrize(("key", "left"), [("free", 1), ("paid", 4), ("banned", 0), ("ours", 8)])
def test_key_goes_on_with_its_last_rate_in_any_worker(start, plans, key, left):
    guard = start()
    for each in plans:
        served(guard, each, 1)
    plans.clear()
    assert served(start(), key) == left


def test_last_rate_is_the_latest(start, plans):
    guard = start()
    served(guard, "free", 1)
    plans["free"] = "4/day"
    served(guard, "free", 1)
    plans.clear()
    assert served(guard, "free") == 2


@pytest.mark.parametrize("order", [1, -1])
def test_request_without_the_header_gets_the_lowest_rate_but_zero(start, plans, order):
    guard = start()
    for each in list(plans)[::order]:
        served(guard, each, 1)
    assert served(start(), None) == 2


def test_lowest_rate_costs_the_keys_own_bucket_nothing(start, plans):
    guard = start()
    served(guard, "free", 1)
    assert served(guard, "new") == 2
    plans["new"] = "5/day"
    assert served(guard, "new") == 5


def test_unusable_rate_is_a_failure_too(start, plans):
    guard = start()
    served(guard, "free", 1)
    plans["free"] = "lots"
    assert served(guard, "free") == 1


def test_with_no_rate_known_the_rules_slots_still_hold(start):
    client = WSGIClient(start(concurrency=1))
    assert client.statuses(3) == [200] * 3
    call = client.start()
    assert call.admitted()
    assert client.statuses(1) == [503]
    call.finish()


def test_rules_do_not_lend_each_other_a_rate(make_guard):
    guard = make_guard(
        Rule("works", path="/a", rate=lambda _: "1/day"), Rule("fails", rate=lambda _: 1 / 0)
    )
    assert WSGIClient(guard).get("/a").status == 200
    assert WSGIClient(guard).statuses(3) == [200] * 3


def test_rate_from_before_a_burst_was_given_is_not_used(start, plans):
    served(start(), "paid", 1)
    plans.clear()
    assert served(start(burst=1), "paid") == 8


def test_more_plans_than_the_host_can_keep_leave_the_lowest_rate(start, plans):
    guard = start()
    served(guard, "free", 1)
    for number in range(3, 8000):
        plans[str(number)] = f"{number}/day"
        served(guard, str(number), 1)
    assert served(guard, None) == 2


@pytest.mark.parametrize("setting", ["rate", "key", "cost", "when", "charge_when"])
def test_errors_of_each_callable_are_counted(make_guard, setting):
    guard = make_guard(Rule("r", **{"rate": "9/day", setting: lambda _: 1 / 0}))
    assert WSGIClient(guard).statuses(3) == [200] * 3
    assert guard.stats()["refusals"]["r"]["errors"] == 3
