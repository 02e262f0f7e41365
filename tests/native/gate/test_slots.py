"""Concurrency caps and route breakers: what a request holds while it runs."""

import pytest

from pyguard import BreakerOpen, Overloaded, RateLimited, Rule

OTHER = "198.51.100.2"
BREAKER = {"min_calls": 4, "probes": 1, "successes": 1, "ignore": KeyError}


def attempt(client, outcome, target="/"):
    try:
        return client.get(target, outcome=outcome).status
    except Exception as error:
        if error is not outcome:
            raise
        return None


def test_concurrency_is_the_rules_whoever_asks(serve):
    client = serve(Rule("two", concurrency=2))
    first, _ = client.start().admitted(), client.start().admitted()
    refused = client.get(peer=OTHER)
    assert (refused.status, "Retry-After" in refused.headers) == (503, True)
    first.finish()
    assert client.get(peer=OTHER).status == 200


def test_concurrency_per_key_leaves_room_for_others(serve):
    client = serve(Rule("a", concurrency=2, concurrency_per_key=1))
    client.start().admitted()
    assert client.get().status == 429
    client.start(peer=OTHER).admitted()
    assert client.get(peer="192.0.2.1").status == 503


def test_request_with_two_readings_of_its_key_takes_one_slot_of_the_rule(serve):
    client = serve(Rule("a", key="query:k", concurrency=2, concurrency_per_key=1))
    client.start("/?k=a&k=b").admitted()
    assert [client.get(f"/?k={key}").status for key in "abc"] == [429, 429, 200]


@pytest.mark.parametrize("outcome", [200, 404, 500, OSError(), Overloaded()], ids=repr)
def test_slot_returns_exactly_once(serve, outcome):
    client = serve(Rule("two", concurrency=2))
    client.start().admitted()
    attempt(client, outcome)
    client.start().admitted()
    assert client.get().status == 503


@pytest.mark.parametrize("outcome", [500, 503, OSError()], ids=repr)
def test_breaker_opens_its_route_only_then_probes_and_closes(serve, clock, outcome):
    client = serve(Rule("a", path="/a", breaker=BREAKER))
    for _ in range(4):
        attempt(client, outcome, "/a")
    refused = client.get("/a")
    assert (refused.status, client.get("/b").status) == (503, 200)
    assert int(refused.headers["Retry-After"]) >= 5
    clock.advance(5)
    probe = client.start("/a").admitted()
    assert client.get("/a").status == 503
    probe.finish()
    assert client.guard.breaker("a").state == "closed"


@pytest.mark.parametrize("outcome", [400, 429, KeyError(), RateLimited(), BreakerOpen()], ids=repr)
def test_clients_errors_and_refusals_neither_open_nor_close_a_breaker(serve, clock, outcome):
    client = serve(Rule("a", breaker=BREAKER))
    for _ in range(20):
        attempt(client, outcome)
    assert client.statuses(5, outcome=500) == [500] * 4 + [503]
    clock.advance(5)
    attempt(client, outcome)
    assert client.guard.breaker("a").state == "half_open"
    assert client.get().status == 200


def test_probe_that_is_interrupted_while_its_error_is_judged_comes_back(serve, clock):
    class Interrupt(BaseException):
        pass

    def interrupt(error):
        raise Interrupt

    client = serve(Rule("a", concurrency=1, breaker=BREAKER | {"ignore": interrupt}))
    client.statuses(4, outcome=500)
    clock.advance(5)
    with pytest.raises(Interrupt) as kept:  # its traceback may keep the permit alive
        client.get(outcome=OSError())
    assert client.get().status == 200, kept


@pytest.mark.parametrize(
    "later", [{"rate": "1/day"}, {"concurrency": 1}, {"breaker": {"concurrency": 1}}]
)
def test_probe_that_a_later_rule_refuses_comes_back(serve, clock, later):
    client = serve(Rule("a", path="/a/*", breaker=BREAKER), Rule("b", path="/<x>/b", **later))
    client.start("/x/b").admitted()
    client.statuses(4, "/a", outcome=500)
    clock.advance(5)
    assert 200 not in client.statuses(3, "/a/b")
    assert client.guard.breaker("a").state == "half_open"
    assert client.get("/a").status == 200


def test_open_breaker_comes_before_the_rate_and_costs_no_token(serve, clock):
    client = serve(Rule("a", rate="5/day", breaker=BREAKER))
    assert client.statuses(9, outcome=500) == [500] * 4 + [503] * 5
    clock.advance(5)
    assert client.statuses(2, outcome=500) == [500, 503]


def test_hung_requests_open_a_breaker_with_slow(serve, clock):
    client = serve(Rule("a", breaker=BREAKER | {"slow": 1}))
    for _ in range(4):
        client.start().admitted()
    clock.advance(1)
    assert client.get().status == 503


def test_breaker_is_off_by_default_and_in_shadow_refuses_nothing(serve):
    client = serve(Rule("a", rate="99/day"), Rule("b", breaker=BREAKER, shadow=True))
    assert client.statuses(30, outcome=500) == [500] * 30
    assert client.guard.breaker("b").state == "open"
