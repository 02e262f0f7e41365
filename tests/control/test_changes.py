"""What a published table changes, and what it leaves as the code has it."""

import pickle
import threading
from contextlib import suppress

import flask
import pytest

from pyguard import ConfigError, RateLimited, Rule
from pyguard.middleware.flask import FlaskGuard
from tests.control.test_publish import fail, rule, served
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until

LOGIN = {"path": "/login", "key": "header:X-User", "rate": "5/day"}


def table(name, *lines):
    return "\n".join(["[[rules]]", f'name = "{name}"', *lines, ""])


def allowed(limiter, key="k"):
    return sum(limiter.allow(key) for _ in range(20))


def site(guard, rate="5/day", **settings):
    """Says how many of 20 requests are served. Only /search has a limit."""
    app, extension = flask.Flask("app"), FlaskGuard(guard)
    app.add_url_rule("/search", "search", extension.limit(rate, **settings)(lambda: "ok"))
    app.add_url_rule("/free", "free", lambda: "ok")
    extension.init_app(app)
    get = app.test_client().get
    return lambda path, **more: [get(path, **more).status_code for _ in range(20)].count(200)


def test_limiters_name_in_another_case_makes_no_rule_for_every_path(make_guard):
    guard = make_guard()
    guard.limiter("sms", "5/day")
    with pytest.raises(ConfigError, match='did you mean "sms"'):
        guard.publish(rule("SMS", "2/day"))
    assert guard.publish(rule("SMS", "2/day", more='path = "/sms"'))


def test_rule_keeps_its_path_and_key(make_guard):
    guard = make_guard(Rule("login", **LOGIN))
    guard.publish(rule("login", "2/day"))
    assert served(guard, "/other") == 20
    assert [served(guard, "/login", headers={"X-User": user}) for user in "ab"] == [2, 2]


@pytest.mark.parametrize("limit", [{"rate": "0/day"}, {"concurrency": "auto", "rate": "0/day"}])
def test_shadow_alone_stops_a_rule_refusing(make_guard, limit):
    guard = make_guard(Rule("login", path="/login", **limit))
    guard.publish(table("login", "shadow = true"))
    assert served(guard, "/login") == guard.stats()["rules"]["login"]["shadow"] == 20


FULL = {
    **{"path": "/a", "methods": "POST", "when": bool, "rate": "9/day", "burst": 3, "key": str},
    **{"cost": id, "charge_when": bool, "concurrency": 4, "wait": 1, "queue": 2, "shadow": True},
    **{"breaker": {"min_calls": 3, "slow": 1}, "priority": "low", "on_outage": "deny"},
}
WITH_RATE = {"rate", "burst", "key", "cost", "charge_when", "on_outage"}


@pytest.mark.parametrize("setting", FULL)
def test_false_clears_a_setting_and_those_that_served_only_it(make_guard, setting):
    guard = make_guard(Rule("a", **FULL))
    guard.publish(table("a", f"{setting} = false"))
    gone = {"rate": WITH_RATE, "wait": {"wait", "queue"}}.get(setting, {setting})
    assert guard.rules == (Rule("a", **{k: v for k, v in FULL.items() if k not in gone}),)


def test_deploy_changes_what_was_not_published(make_guard):
    make_guard(Rule("login", **LOGIN)).publish(rule("login", "2/day"))
    moved = make_guard(Rule("login", **LOGIN | {"path": "/signin"}))
    assert moved.rules == (Rule("login", **LOGIN | {"path": "/signin", "rate": "2/day"}),)


def test_change_to_a_rule_that_a_deploy_has_removed_does_nothing(make_guard):
    make_guard(Rule("login", **LOGIN)).publish(rule("login", "2/day") + rule("new", "9/day"))
    assert make_guard().rules == (Rule("new", rate="9/day"),)


def test_script_without_the_rules_changes_them_and_adds_none(make_guard):
    worker, script = make_guard(Rule("login", **LOGIN)), make_guard()
    script.publish(table("login", "burst = 2"))
    assert (worker.rules, script.rules) == ((Rule("login", **LOGIN, burst=2),), ())


def test_misspelt_name_gets_a_suggestion(make_guard):
    with pytest.raises(ConfigError, match=r'limits nothing.*did you mean "login"'):
        make_guard(Rule("login", **LOGIN)).publish(table("logn", "shadow = true"))


def opens_after(breaker):
    failures = 0
    while breaker.state == "closed":
        fail(breaker)
        failures += 1
    return failures


@pytest.mark.parametrize("named_first", [True, False])
@pytest.mark.parametrize(
    ("lines", "failures", "limit"),
    [("recovery = 9", 3, 2), ("min_calls = 4", 4, 2), ("concurrency = false", 3, None)],
)
def test_breaker_keeps_what_is_omitted(make_guard, named_first, lines, failures, limit):
    guard = make_guard()
    if named_first:
        guard.breaker("b", min_calls=3, concurrency=2)
    guard.publish(f"[breakers.b]\n{lines}")
    assert opens_after(guard.breaker("b", min_calls=3, concurrency=2)) == failures
    assert guard.stats()["slots"]["breakers"].get("b", {}).get("limit") == limit


@pytest.mark.parametrize("line", ['rate = "99/day"', "breaker = true", "breaker = { probes = 1 }"])
def test_route_breaker_keeps_what_is_omitted(make_guard, line):
    client = WSGIClient(make_guard(Rule("a", breaker={"min_calls": 2})))
    client.guard.publish(table("a", line))
    assert client.statuses(3, outcome=500) == [500, 500, 503]


def test_view_limit_keeps_what_is_omitted(make_guard):
    guard = make_guard()
    count = site(guard, name="search", key="header:X-User")
    guard.publish(rule("search", "2/day"))
    assert [count("/search", headers={"X-User": user}) for user in "ab"] == [2, 2]
    guard.publish(table("search", "shadow = true"))
    assert count("/search", headers={"X-User": "a"}) == 20


@pytest.mark.parametrize("publisher", ["with the view", "without it"])
def test_view_limit_is_no_rule_where_the_view_is_missing(make_guard, publisher):
    web, other = make_guard(), make_guard()
    count = site(web, name="search")
    (web if publisher == "with the view" else other).publish(rule("search", "2/day"))
    assert (served(other), other.rules, make_guard().rules) == (20, (), ())
    assert (count("/search"), count("/free")) == (2, 20)


def test_view_registered_later_takes_its_table_from_every_worker(make_guard):
    web, other = make_guard(), make_guard()
    other.publish(rule("search", "2/day"))
    count = site(web, name="search")
    assert (count("/search"), count("/free"), served(other)) == (2, 20, 20)


def test_table_that_does_not_suit_a_view_registered_later_is_ignored(make_guard, caplog):
    guard = make_guard()
    guard.publish(rule("search", "1/hour; 2/day"))
    count = site(guard, name="search", burst=3)
    assert (count("/search"), count("/free")) == (3, 20)
    assert "published settings are ignored" in caplog.text


@pytest.mark.parametrize("named_first", [True, False])
def test_limiter_takes_a_published_rate_and_no_rule_is_made(make_guard, named_first):
    worker, other = make_guard(), make_guard()
    sms = named_first and worker.limiter("sms", "5/day")
    other.publish(rule("sms", "2/day"))
    sms = sms or worker.limiter("sms", "5/day")
    assert (allowed(sms), served(worker), served(other)) == (2, 20, 20)
    other.publish(None)
    assert allowed(sms, "another") == 5


def test_every_call_of_a_limiter_applies_a_change_from_another_process(make_guard, workers):
    sms = make_guard().limiter("sms", "5/day", burst=3)
    for burst, call in enumerate([sms.peek, sms.check, sms.acquire], 10):
        workers.run(lambda burst=burst: make_guard().publish(table("sms", f"burst = {burst}")))
        assert call(burst, 0).remaining == burst
    workers.run(lambda: make_guard().publish(rule("sms", "1/hour; 9/day", "burst = false")))
    assert allowed(sms) == 1


def test_waiting_call_keeps_the_rates_that_it_began_with(make_guard):
    guard = make_guard(clock=None)
    sms = guard.limiter("sms", "2/second", burst=1)

    def wait():
        with suppress(RateLimited):
            decisions.append(sms.acquire(wait=9))

    decisions = [sms.check()]
    (thread := threading.Thread(target=wait)).start()
    wait_until(lambda: guard.stats()["limiters"]["sms"]["served"] == 2)
    guard.publish(rule("sms", "0/hour; 0/day", "burst = false"))
    assert not sms.allow()
    thread.join()
    assert list(map(bool, decisions)) == [True, True]


@pytest.mark.parametrize("line", ["shadow = true", 'key = "ip"', "rate = false", "burst = 0"])
def test_limiter_refuses_what_it_cannot_take(make_guard, line):
    guard = make_guard()
    guard.limiter("sms", "5/day")
    with pytest.raises(ConfigError, match='limiter "sms"'):
        guard.publish(table("sms", line))


def test_table_that_does_not_suit_a_limiter_named_later_is_ignored(make_guard, caplog):
    guard = make_guard()
    guard.publish(rule("late", more='key = "global"'))
    assert (allowed(guard.limiter("late", "5/day")), served(guard)) == (5, 20)
    assert 'published settings are ignored: limiter "late"' in caplog.text


def test_rule_has_its_name_before_a_limiter(make_guard):
    guard = make_guard(Rule("a", path="/a", rate="9/day"))
    limiters = guard.limiter("a", "5/day"), guard.limiter("b", "5/day")
    guard.publish(rule("a") + rule("b", more='path = "/b"'))
    assert [served(guard, path) for path in ("/a", "/b", "/c")] == [1, 1, 20]
    assert list(map(allowed, limiters)) == [5, 5]


def test_decision_can_be_pickled(make_guard):
    sms = make_guard().limiter("sms", "1/day")
    for decision in sms.check(), sms.check(), sms.check(cost=2):
        assert repr(pickle.loads(pickle.dumps(decision))) == repr(decision)
