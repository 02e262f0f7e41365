"""Bans on one host."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import ConfigError, RateLimited, Rule
from tests.redis.hosts import has_debits
from tests.support.clients import PEER, WSGIClient
from tests.support.waiting import wait_until

PREFLIGHT = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}


def login(**settings):
    return Rule("login", **{"rate": "2/minute", "ban": "15m"} | settings)


@pytest.mark.parametrize(("outcome", "statuses"), [(200, [200, 200]), (401, [429, 429])])
def test_refusal_for_tokens_that_may_come_back_is_no_strike(serve, outcome, statuses):
    client = serve(login(charge_when=lambda status: status == 401))
    calls = [client.start().admitted() for _ in range(2)]
    assert [client.get().headers["Retry-After"] for _ in range(3)] == ["30"] * 3
    for call in calls:
        call.finish(outcome)
    assert client.statuses(2) == statuses
    assert client.guard.stats()["refusals"]["login"]["bans"] == (outcome == 401)


def test_refused_key_is_banned_and_then_starts_afresh(serve, clock):
    client = serve(login(ban_after=3))
    waits = [client.get().headers.get("Retry-After") for _ in range(6)]
    assert waits == [None, None, "30", "30", "900", "900"]
    assert client.get(peer="203.0.113.2").status == 200
    clock.advance(899)
    refused = client.get()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert refused.headers["RateLimit"].startswith('"login";a=0;w=1;')
    clock.advance(1)
    assert [client.get().headers.get("Retry-After") for _ in range(4)] == [None, None, "30", "30"]
    counts = client.guard.stats()["refusals"]["login"]
    assert (counts["causes"]["rate"], counts["causes"]["ban"], counts["bans"]) == (5, 2, 1)


def test_ban_begins_at_that_many_refusals_within_its_length(make_guard, clock):
    names = iter(range(10**6))
    settings = {"rate": "1/year", "key": "header:Key", "ban": 10.5}
    guard = make_guard(*(Rule(f"after {n}", ban_after=n, **settings) for n in (1, 2, 3, 5)))

    @given(st.sampled_from([1, 2, 3, 5]), st.lists(st.integers(0, 7), min_size=5, max_size=30))
    def run(after, gaps):
        buckets, key = guard.buckets(f"after {after}"), next(names)
        now, strikes, until = 0, [], 0
        buckets.acquire(key)
        for gap in gaps:
            clock.advance(gap)
            now += gap
            with pytest.raises(RateLimited) as caught:
                buckets.acquire(key)
            assert caught.value.cause == ("ban" if now < until else "rate")
            if now >= until:
                strikes = [*(each for each in strikes if now - each < 10.5), now]
            if len(strikes) == after:
                strikes, until = [], now + 10.5

    run()


def test_retry_after_covers_a_bucket_that_outlasts_the_ban(serve):
    client = serve(login(rate="1/day"))
    assert [client.get().headers.get("Retry-After") for _ in range(3)] == [None, "86400", "86400"]


def test_banned_request_spends_nothing_under_other_rules(serve, clock):
    client = serve(login(), Rule("all", rate="10/year"))
    client.statuses(3)
    clock.advance(600)
    assert client.statuses(20) == [429] * 20
    assert client.guard.buckets("all").peek(PEER).remaining == 8


def test_refusals_by_other_rules_or_for_slots_are_no_strikes(serve):
    client = serve(login(rate="50/minute", concurrency=1), Rule("tight", path="/a", rate="0/day"))
    held = client.start().admitted()
    assert client.statuses(3) + client.statuses(3, "/a") == [503] * 3 + [429] * 3
    held.finish()
    assert client.get().status == 200


def test_rule_that_could_have_waited_counts_no_strike(serve):
    client = serve(login(rate="1/minute", wait="2m"), Rule("tight", rate="1/hour"))
    assert client.statuses(3) == [200, 429, 429]
    assert client.guard.stats()["refusals"]["login"]["bans"] == 0


def test_refund_of_a_request_in_flight_does_not_shorten_a_ban(serve):
    client = serve(login(rate="1/minute", charge_when=lambda status: status == 401))
    held = client.start().admitted()
    assert not client.guard.buckets("login").allow(PEER)
    held.finish(200)
    assert client.get().headers["Retry-After"] == "900"


def test_ban_outlasts_a_calendar_window_a_plan_and_a_cost_of_nothing(serve, clock):
    rule = login(
        rate=lambda request: request.headers.get("Plan", "1/minute"),
        cost=lambda request: int(request.headers.get("Cost", 1)),
        window="calendar",
    )
    client = serve(rule)
    client.statuses(2)
    clock.advance(120)
    for headers in {}, {"Plan": "99/hour"}, {"Cost": "0"}:
        assert client.get(headers=headers).headers["Retry-After"] == "780"


def test_banned_value_cannot_hide_behind_a_second_one(serve, clock):
    client = serve(login(key="query:user"))
    client.statuses(3, "/?user=ann")
    clock.advance(120)
    assert [client.get(f"/?user={a}&user={b}").status for a, b in [("ann", "x"), ("x", "ann")]] == [
        429,
        429,
    ]


def test_forged_preflights_do_not_get_round_a_ban(serve, clock):
    client = serve(login(rate="5/minute"))
    client.statuses(6)
    clock.advance(120)
    assert client.statuses(4, method="OPTIONS", headers=PREFLIGHT) == [200, 429, 429, 429]


def test_shadow_rule_never_bans(serve):
    client = serve(login(shadow=True))
    assert client.statuses(5) == [200] * 5
    client.guard.publish('[[rules]]\nname = "login"\nshadow = false\nrate = "9/minute"')
    assert client.get().status == 200


def test_reset_lifts_a_ban_and_forgets_the_strikes(anywhere):
    client = WSGIClient(guard := anywhere(login(rate="2/day", ban="1d", ban_after=2)))
    buckets = guard.buckets("login")
    for _ in "ab":
        assert client.statuses(3) == [200, 200, 429]
        assert guard.stats()["refusals"]["login"]["bans"] == 0
        buckets.reset(PEER)
    client.statuses(4)
    wait_until(lambda: "redis" not in guard.stats() or not has_debits(guard))
    buckets.refund(PEER, 2)
    assert (buckets.peek(PEER).remaining, buckets.peek(PEER).retry_after > 80_000) == (0, True)
    buckets.reset(PEER)
    assert client.statuses(2) == [200, 200]


def test_guards_reset_lifts_every_ban(serve):
    client = serve(login())
    client.statuses(3)
    client.guard.reset()
    assert client.get().status == 200


def test_ban_can_be_published_changed_and_withdrawn(serve, clock):
    client = serve(Rule("login", rate="1/second"))
    client.guard.publish('[[rules]]\nname = "login"\nban = "1h"\nban_after = 2')
    client.statuses(3)
    clock.advance(60)
    client.guard.publish('[[rules]]\nname = "login"\nban = "1s"')
    assert client.get().headers["Retry-After"] == "3540"
    client.guard.publish(None)
    assert client.get().status == 200


def test_ban_can_be_switched_off_by_publishing(serve):
    client = serve(login(ban_after=2))
    client.guard.publish('[[rules]]\nname = "login"\nban = false')
    assert [client.get().headers.get("Retry-After") for _ in range(5)][2:] == ["30"] * 3


def test_hidden_rule_tells_only_retry_after(serve):
    client = serve(login(headers=False), Rule("api", path="/api", rate="9/day"))
    served, shown, refused = client.get(), client.get("/api"), client.get()
    assert not [
        name for name, _ in [*served.headers, *refused.headers] if "ratelimit" in name.lower()
    ]
    assert (shown.headers["RateLimit-Policy"], refused.headers["Retry-After"]) == (
        '"api";q=9;w=86400',
        "900",
    )
    assert b"login" not in refused.body


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key": "global"}, 'ban "15m": with key="global", one client would have everyone banned'),
        ({"ban": None, "ban_after": 3}, "ban_after 3: needs a ban"),
        ({"ban_after": 0}, "from 1 to 1,000"),
        ({"ban": "2 years"}, "must be from 0.1 to 31,536,000 seconds"),
        ({"rate": None, "concurrency": 1}, 'ban "15m": needs a rate'),
        ({"headers": "none"}, "must be True or False"),
    ],
)
def test_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        login(**settings)


def test_global_rule_can_be_published_beside_the_codes(serve):
    client = serve(login())
    client.guard.publish('[[rules]]\nname = "all"\nkey = "global"\nrate = "1/day"')
    assert client.statuses(2) == [200, 429]
