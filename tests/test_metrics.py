import logging
import re
import time
from contextlib import suppress

import flask
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from pyguard import Overload, RateLimited, Refused, Rule
from pyguard.cli.exporter import Exporter
from pyguard.metrics import GuardCollector
from pyguard.middleware.flask import FlaskGuard
from tests.support.clients import ASGIClient, WSGIClient
from tests.support.servers import ROOT
from tests.support.waiting import wait_until


def registry_of(*guards):
    registry = CollectorRegistry()
    registry.register(GuardCollector(*guards))
    return registry


def value(guard, metric, **labels):
    return registry_of(guard).get_sample_value(f"pyguard_{metric}", {"guard": guard.name} | labels)


@pytest.fixture(params=[WSGIClient, ASGIClient])
def make_client(request, make_guard):
    def make(*rules, **options):
        client = request.param(make_guard(*rules, **options))
        request.addfinalizer(client.close)
        return client

    return make


def test_each_request_is_counted_once_in_all_and_once_by_each_rule(make_client, caplog):
    caplog.set_level(logging.DEBUG, "pyguard")
    client = make_client(
        Rule("all", rate="100/day", max_wait=1),
        Rule("few", path="/few", rate="1/day"),
        exempt=["/up"],
        trusted_proxies=1,
    )
    assert client.get(headers={"X-Request-Start": f"t={time.time():.3f}"}).status == 200
    assert client.get("/few", headers={"X-Request-Start": f"t={time.time() - 9:.3f}"}).status == 503
    client.get("/up")
    assert client.get(outcome=RateLimited()).status == 429
    caplog.clear()
    assert client.statuses(3, "/few") == [200, 429, 429]
    stats = client.guard.stats()
    assert stats["requests"] == {
        **{"served": 3, "refused": 2, "shed": 1, "exempt": 1, "refused_by_view": 1}
    }
    outcomes = "served", "refused", "refused_elsewhere", "shed"
    for rule, expected in ("all", [3, 0, 2, 1]), ("few", [1, 2, 0, 1]):
        found = [
            value(client.guard, "rule_decisions_total", rule=rule, outcome=o) for o in outcomes
        ]
        assert found == expected
    assert value(client.guard, "rule_view_refusals_total", rule="all") == 1
    assert value(client.guard, "queue_age_seconds_bucket", le="+Inf") >= 2
    assert 8 < value(client.guard, "queue_age_seconds_sum") < 60
    assert caplog.messages == []


def test_refusal_that_a_framework_answers_is_counted(make_guard):
    guard, app = make_guard(Rule("all", rate="9/day")), flask.Flask("app")
    app.get("/")(lambda: repr(guard.limiter("sms", "1/day").acquire()))
    FlaskGuard(guard).init_app(app)
    assert [app.test_client().get("/").status_code for _ in range(3)] == [200, 429, 429]
    assert value(guard, "view_refusals_total") == 2


def test_refusals_are_counted_by_cause(make_client, redis_server):
    redis_server.stop()
    client = make_client(
        Rule("rate", path="/rate", rate="0/day"),
        Rule("slot", path="/slot", concurrency=1),
        Rule("breaker", path="/breaker", breaker=True),
        Rule("outage", path="/outage", rate="9/day", on_outage="deny"),
        redis=redis_server.url,
    )
    guard = client.guard
    guard.breaker("breaker").force("open")
    client.start("/slot").admitted()
    for cause in "rate", "slot", "breaker", "outage":
        client.get(f"/{cause}")
        causes = guard.stats()["refusals"][cause]["causes"]
        assert {name: count for name, count in causes.items() if count} == {cause: 1}
    assert value(guard, "slots_in_use", kind="rule", name="slot") == 1
    assert value(guard, "breaker_calls_total", breaker="breaker", outcome="refused") == 1
    assert (value(guard, "redis_up"), value(guard, "redis_outages_total")) == (0, 1)


def test_breakers_and_names_of_other_workers_are_shown(make_guard, state_dir, clock):
    scraped = make_guard(state_dir=state_dir)
    other = make_guard(Rule("new", rate="1/day"), state_dir=state_dir)
    WSGIClient(other).statuses(3)
    engine = other.breaker("engine", min_calls=1, concurrency=3)
    for _ in range(3):
        with suppress(Refused), engine.permit() as permit:
            permit.fail()
        assert value(scraped, "breaker_state", breaker="engine", state="open") == 1
        clock.advance(5)
    assert value(scraped, "breaker_state", breaker="engine", state="half_open") == 1
    assert value(scraped, "breaker_transitions_total", breaker="engine", to="open") == 3
    assert value(scraped, "slots_limit", kind="breaker", name="engine") == 3
    assert value(scraped, "rule_decisions_total", rule="new", outcome="refused") == 2


@pytest.mark.parametrize(("max_keys", "error"), [(10_000, 0), (2_000_000, 0.1)])
def test_keys_count_until_they_refill(make_guard, clock, max_keys, error):
    guard = make_guard(max_keys=max_keys)
    assert all(map(guard.limiter("l", "1/minute").allow, range(5000)))
    assert value(guard, "keys") == pytest.approx(5000, rel=error)
    clock.advance(60)
    assert value(guard, "keys") == 0


def test_follower_says_so(make_guard, shared_zookeeper, tmp_path):
    options = {"zookeeper": shared_zookeeper.hosts, "name": "followers", "clock": None}
    voter, follower = (make_guard(state_dir=tmp_path / each, **options) for each in "ab")
    engine, _ = (g.breaker("e", min_calls=1, quorum=1, recovery="1h") for g in (voter, follower))
    with engine.permit() as permit:
        permit.fail()
    wait_until(lambda: follower.stats()["breakers"]["e"]["why"] == "following", 60)
    assert voter.stats()["breakers"]["e"]["why"] == "failures"
    assert (value(follower, "breaker_votes", breaker="e"), value(follower, "zookeeper_up")) == (
        1,
        1,
    )


def test_guards_share_families_and_the_manual_names_just_those(
    make_guard, redis_server, shared_zookeeper
):
    servers = {"redis": redis_server.url, "zookeeper": shared_zookeeper.hosts}
    guards = make_guard(name="a"), make_guard(name="b", overload=Overload(1), **servers)
    text = generate_latest(registry_of(*guards)).decode()
    names = re.findall(r"^# TYPE (\w+)", text, re.MULTILINE)
    assert len(names) == len(set(names))
    assert text.count("\npyguard_keys{") == 2
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    named = {name.removesuffix("_bucket") for name in re.findall(r"pyguard_\w+", manual)}
    assert named == {*names, "pyguard_up"}


def test_reset_zeroes_every_count(make_guard):
    client = WSGIClient(make_guard(Rule("r", rate="1/day"), Rule("all", breaker=True)))
    before = client.guard.stats()
    client.statuses(2)
    client.guard.breaker("all").force("open")
    client.guard.reset()
    assert client.guard.stats() == before


def test_each_metric_can_be_asked_for_by_name(make_guard, redis_server, shared_zookeeper):
    servers = {"redis": redis_server.url, "zookeeper": shared_zookeeper.hosts}
    guard = make_guard(Rule("r", rate="9/day", breaker=True), overload=Overload(1), **servers)
    registry = registry_of(guard)
    names = {sample.name for family in registry.collect() for sample in family.samples}
    assert len(names) > 20
    for name in names:
        [family] = registry.restricted_registry([name]).collect()
        assert {sample.name for sample in family.samples} == {name}


def test_exporter_can_be_asked_for_its_own_metric(make_guard):
    registry = CollectorRegistry()
    registry.register(Exporter(make_guard().stats))
    assert b"\npyguard_up 1.0" in generate_latest(registry.restricted_registry(["pyguard_up"]))


def test_client_that_leaves_while_it_waits_is_counted(make_guard):
    client = ASGIClient(guard := make_guard(Rule("one", concurrency=1, wait="1m"), clock=None))
    client.start().admitted()
    waiting = client.start()
    wait_until(lambda: value(guard, "waiters", rule="one"))
    waiting.answer.cancel()
    wait_until(lambda: not value(guard, "waiters", rule="one"))
    client.close()
    assert value(guard, "requests_total", outcome="abandoned") == guard.stats()["abandoned"] == 1


def test_refusal_from_the_view_of_an_exempt_request_is_counted(make_client):
    client = make_client(exempt=["/up"])
    assert client.get("/up", outcome=RateLimited()).status == 429
    assert value(client.guard, "view_refusals_total") == 1
