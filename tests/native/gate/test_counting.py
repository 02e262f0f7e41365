"""What a request costs, and what a refused one does not."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import pytest

from pyguard import RateLimited, Rule


def broken(_):
    raise KeyError("secret")


def test_rules_have_separate_buckets(serve):
    client = serve(Rule("a", path="/a", rate="1/day"), Rule("b", path="/b", rate="1/day"))
    assert client.statuses(2, "/a") + client.statuses(2, "/b") == [200, 429] * 2


def test_fifty_threads_get_exactly_the_limit(serve):
    client, barrier = serve(Rule("ten", rate="10/minute")), threading.Barrier(50)

    def ask(_):
        barrier.wait()
        return client.get().status

    with ThreadPoolExecutor(50) as pool:
        assert sorted(pool.map(ask, range(50))) == [200] * 10 + [429] * 40


def test_refused_request_spends_no_token_of_its_other_rates(serve):
    client = serve(Rule("a", rate="2/minute; 5/day"))
    assert client.statuses(5) == [200, 200, 429, 429, 429]
    assert '"a-86400s";a=3;' in client.get().headers["RateLimit"]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("blocker", "status"),
    [
        ({"rate": "1/day"}, 429),
        ({"rate": "1/day", "wait": 1}, 429),
        ({"concurrency": 1}, 503),
        ({"concurrency_per_key": 1}, 429),
        ({"concurrency": 1, "wait": 1, "queue": 0}, 503),
        ({"breaker": {"concurrency": 1}}, 503),
    ],
)
def test_refused_request_keeps_nothing_of_other_rules(serve, blocker, status, step):
    other = Rule("other", rate="3/day", concurrency=2, breaker={"concurrency": 2})
    client = serve(*[other, Rule("blocker", path="/b", **blocker)][::step])
    client.start("/b").admitted()
    assert client.statuses(5, "/b") == [status] * 5
    assert client.statuses(3) == [200, 200, 429]
    assert client.guard.stats()["rules"]["blocker"] == {"served": 1, "refused": 5, "shadow": 0}


def test_many_rules_all_apply(serve):
    client = serve(*[Rule(f"r{n}", rate=f"{60 - n}/day; 99/hour") for n in range(59)])
    assert client.statuses(3) == [200, 200, 429]


def test_there_is_no_window_boundary_to_burst_across(serve, clock):
    client = serve(Rule("ten", rate="10/minute"))
    clock.advance(59)
    assert client.statuses(10) == [200] * 10
    clock.advance(2)
    assert client.statuses(10) == [429] * 10


def test_burst_is_the_size_of_the_bucket(serve, clock):
    client = serve(Rule("a", rate="60/minute", burst=2))
    for _ in range(2):
        assert client.statuses(3) == [200, 200, 429]
        clock.advance(3600)


def test_flood_of_new_keys_frees_no_heavy_user_and_locks_out_no_newcomer(serve):
    client = serve(Rule("a", rate="3/day"), max_keys=100)
    assert client.statuses(4) == [200, 200, 200, 429]
    assert {client.get(peer=f"10.0.{n // 256}.{n % 256}").status for n in range(1000)} == {200}
    assert client.get().status == 429
    assert client.guard.stats()["keys"]["evictions"] > 0


def test_new_rate_applies_at_once_and_keeps_the_tokens_used(serve):
    client = serve(Rule("plan", rate=lambda request: f"{request.path[1:]}/minute"))
    assert client.statuses(50, "/100") == [200] * 50
    assert client.statuses(4, "/53") == [200] * 3 + [429]
    assert client.statuses(48, "/100") == [200] * 47 + [429]


def test_rate_of_none_is_unlimited_but_keeps_the_rules_slots(serve):
    client = serve(Rule("plan", rate=lambda request: None, concurrency=1))
    assert client.statuses(3) == [200] * 3
    client.start().admitted()
    assert client.get().status == 503


@pytest.mark.parametrize("rate", [broken, lambda r: "1/minuet", lambda r: 1, lambda r: []])
def test_broken_rate_is_logged_once_and_skips_only_its_rule(serve, caplog, rate):
    assert serve(Rule("plan", rate=rate), Rule("b", rate="2/day")).statuses(3) == [200, 200, 429]
    assert ['rule "plan": rate' in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("cost", "served"), [(2, 2), (0.5, 8), (0, 10), (5, 0), (lambda r: 3, 1), (lambda r: 1e308, 0)]
)
def test_cost(serve, cost, served):
    assert serve(Rule("a", rate="4/day", cost=cost)).statuses(10).count(200) == served


@pytest.mark.parametrize("cost", [Decimal("2.5"), lambda r: Decimal("2.5"), Fraction(5, 2)])
def test_cost_may_be_any_kind_of_number(serve, cost):
    assert serve(Rule("a", rate="5/day", cost=cost)).statuses(3) == [200, 200, 429]


@pytest.mark.parametrize("rate", [0, "0", lambda r: 0, lambda r: "0"])
def test_bare_zero_refuses_all(serve, rate):
    assert serve(Rule("a", rate=rate)).statuses(2) == [429, 429]


@pytest.mark.parametrize(
    "cost", [broken, *[lambda r, junk=junk: junk for junk in (-1, float("nan"), None, "2")]]
)
def test_broken_cost_is_logged_and_counts_as_one(serve, caplog, cost):
    assert serve(Rule("a", rate="2/day", cost=cost)).statuses(3) == [200, 200, 429]
    assert ['rule "a": cost' in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("status", [401, 500])
def test_charge_stays_whatever_the_view_answers(serve, status):
    assert serve(Rule("a", rate="2/day")).statuses(3, outcome=status) == [status, status, 429]


def test_charge_when_refunds_only_its_own_rule(serve):
    login = Rule("login", rate="2/day", key="header:K", charge_when=lambda status: status == 401)
    client = serve(login, Rule("all", rate="8/day"))
    assert client.statuses(5) + client.statuses(3, outcome=401) == [200] * 5 + [401, 401, 429]
    assert client.statuses(2, headers={"K": "a"}) == [200, 429]


def test_charge_is_held_while_the_view_runs(serve):
    client = serve(Rule("login", rate="1/day", charge_when=lambda status: False))
    call = client.start().admitted()
    assert [client.get().status, call.finish().status, client.get().status] == [429, 200, 200]


def test_charge_when_is_told_the_status_of_an_error_or_a_refusal(serve):
    told = []
    client = serve(Rule("a", rate="1/day", charge_when=told.append))
    with pytest.raises(KeyError):
        client.get(outcome=KeyError())
    client.get(outcome=RateLimited())
    assert told == [500, 429]


def test_broken_charge_when_keeps_the_charge_and_frees_the_slot(serve):
    client = serve(Rule("a", rate="2/day", concurrency=1, charge_when=broken))
    assert client.statuses(3) == [200, 200, 429]


@pytest.mark.parametrize(
    "limit",
    [
        {"rate": "1/day"},
        {"rate": "1/day", "wait": "1h"},
        {"concurrency": 1},
        {"concurrency_per_key": 1, "wait": "1h"},
        {"breaker": {"concurrency": 1}},
    ],
)
def test_shadow_rule_counts_but_neither_refuses_nor_shows(serve, limit):
    client = serve(Rule("trial", shadow=True, **limit), Rule("real", rate="3/day"))
    client.start().admitted()
    assert "trial" not in client.get().headers["RateLimit"]
    assert client.statuses(2) == [200, 429]
    assert client.guard.stats()["rules"]["trial"] == {"served": 1, "refused": 0, "shadow": 2}


def test_guards_on_a_fake_clock_start_fresh(serve):
    for _ in range(2):
        assert serve(Rule("a", rate="2/day")).statuses(3) == [200, 200, 429]
