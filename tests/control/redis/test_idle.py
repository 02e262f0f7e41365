"""A host calls Redis only while it has a reason to, and Redis never holds up its start."""

import time

import pytest

from pyguard import Guard, Rule
from pyguard._control import first_sync, sync_loop
from pyguard._control.redis import store
from pyguard._runtime import activity
from tests.control.fleet.hosts import RULES, calls, connected, control_of, rule_names
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until


@pytest.fixture
def polls(fleet, monkeypatch):
    """The calls that the sync loops of this process try. A host is soon idle, once it is made."""
    made, run, make = [], store.Client.run, fleet.host

    def host(**options):
        guard = make(**options)  # if it could be idle, this might never see it connected
        monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
        return guard

    monkeypatch.setattr(fleet, "host", host)
    monkeypatch.setattr(store.Client, "run", lambda *given: made.append(1) or run(*given))
    return made


def await_rest(guard):
    wait_until(lambda: not connected(guard))


def test_idle_host_stops_calling_and_catches_up_at_its_next_request(fleet, polls):
    guard = fleet.host()
    await_rest(guard)
    count = len(polls)
    fleet.write("rules", b'{"format": 1, "rules": [{"name": "r", "path": "/r", "rate": "0/day"}]}')
    time.sleep(0.5)  # ten polls, if it were not idle
    assert (len(polls), rule_names(guard)) == (count, [])
    WSGIClient(guard).get("/")
    wait_until(lambda: rule_names(guard) == ["r"])


def test_idle_host_sends_a_change(fleet, polls):
    await_rest(guard := fleet.host())
    assert guard.publish(RULES.format("new"))
    await_rest(guard)


def test_idle_host_with_published_rules_checks_that_redis_still_has_them(
    fleet, redis_server, polls, monkeypatch
):
    monkeypatch.setattr(sync_loop, "_CHECK_IN", 0.2)
    guard = fleet.host()
    assert guard.publish(RULES.format("new"))
    await_rest(guard)
    [key] = redis_server.client.keys("*:live")
    redis_server.client.flushall()
    wait_until(lambda: redis_server.client.hexists(key, "rules"))


def test_host_polls_for_as_long_as_it_votes(fleet, polls, clock):
    calls((guard := fleet.host()).breaker("engine"), 20, fail=True)
    wait_until(lambda: len(polls) > 60)
    assert len(fleet.children("votes")) == 1
    clock.advance(15)
    await_rest(guard)
    assert fleet.children("votes") == []


def test_host_that_only_watches_a_forced_breaker_sees_its_release(fleet, polls):
    engine = (guard := fleet.host()).breaker("engine")
    assert engine.force("open")
    wait_until(lambda: len(polls) > 120)
    fleet.delete("overrides/engine")
    wait_until(lambda: engine.state == "closed")
    await_rest(guard)


def test_host_keeps_trying_to_send_a_change(fleet, redis_proxy, polls):
    redis_proxy.cut()
    assert not fleet.host(hosts=redis_proxy.url, wait=False).breaker("engine").force("open")
    wait_until(lambda: len(polls) > 60)
    redis_proxy.restore()
    wait_until(lambda: fleet.children("overrides"))


def test_job_on_an_idle_host_obeys_what_the_host_has_missed(fleet, polls, monkeypatch):
    monkeypatch.setattr(first_sync, "_LONGEST", 20 * 10**9)
    (service := fleet.host(name="a")).breaker("engine")
    await_rest(service)
    fleet.write("overrides/engine", b'{"format": 1, "state": "open"}')
    with Guard("test", **fleet.options("a")) as job:
        assert calls(job.breaker("engine"), 1) == 0


def test_first_sync_ends_as_soon_as_redis_refuses_to_connect(fleet, redis_server, monkeypatch):
    monkeypatch.setattr(first_sync, "_LONGEST", 3600 * 10**9)
    redis_server.stop()
    guard = fleet.host(wait=False)
    assert calls(guard.breaker("engine"), 1) == 1
    assert control_of(guard).unavailable


def test_request_waits_for_the_first_sync_no_longer_than_for_redis(fleet, redis_proxy, monkeypatch):
    monkeypatch.setattr(first_sync, "_LONGEST", 3600 * 10**9)
    redis_proxy.stall()
    guard = fleet.host(
        Rule("r", breaker=True), wait=False, hosts=redis_proxy.url, redis_timeout=0.1
    )
    assert guard._parts.attachment.first_sync._longest_for_request == 100_000_000
    assert WSGIClient(guard).get("/").status == 200
