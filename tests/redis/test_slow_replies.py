"""A Redis that is far away or stalls, with the default ``redis_timeout``."""

import asyncio
import time

import pytest

from pyguard import Rule
from pyguard._redis.link import SILENT_SECONDS
from tests.redis.fleet import (
    admitted,
    assert_exact,
    assert_spent,
    decide,
    join,
    spent,
    take_turns,
    wait_until_answered,
)
from tests.redis.hosts import state
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until

__all__ = ["join"]

CALLS = {
    "sync": lambda limiter, key="": limiter.check(key),
    "async": lambda limiter, key="": asyncio.run(limiter.check_async(key)),
}


@pytest.fixture(params=CALLS.values(), ids=CALLS)
def check(request):
    return request.param


@pytest.fixture
def proxy(redis_proxy):
    redis_proxy.round_trip = 0.002
    return redis_proxy


@pytest.mark.parametrize("round_trip", [0.002, 0.02, 0.08])
def test_limit_is_exact_at_any_distance_within_the_timeout(redis_server, proxy, join, round_trip):
    proxy.round_trip = round_trip
    rules = Rule("hourly", rate="5/hour"), Rule("daily", rate="50/day", key="global")
    hosts = [join(proxy.url, *rules) for _ in range(2)]
    verdicts = take_turns(hosts, lambda host: WSGIClient(host).get().status == 200, 4)
    assert_exact(verdicts, 5)
    assert_spent([redis_server], hosts, hourly=admitted(verdicts), daily=admitted(verdicts))


@pytest.mark.parametrize("source", ["code", "published"])
def test_inexact_limit_does_not_wait_for_redis_and_tells_it_later(
    redis_server, proxy, join, source
):
    exact = source != "code"
    host = join(proxy.url, Rule("rule", rate="100/day", exact=exact, on_outage="deny"))
    limiter = host.limiter("limiter", "100/day", exact=exact, on_outage="deny")
    if source == "published":
        host.publish("".join(f'[[rules]]\nname="{n}"\nexact=false\n' for n in ("rule", "limiter")))
    timeouts = state(host)["timeouts"]
    proxy.stall()  # so a call would time out
    verdicts = take_turns([host], lambda _: WSGIClient(host).get().status == 200, 10)
    others = take_turns([host], lambda _: limiter.allow(), 10)
    proxy.release()
    assert state(host)["timeouts"] == timeouts
    assert all(each.is_admitted or each.has_missed for each in verdicts + others)
    assert_spent([redis_server], [host], rule=admitted(verdicts), limiter=admitted(others))


def test_inexact_hosts_pass_a_limit_by_at_most_a_tenth_of_its_burst_each(redis_server, proxy, join):
    proxy.round_trip = 0.005
    hosts = [join(proxy.url) for _ in range(3)]
    verdicts = take_turns(hosts, lambda host: host.limiter("l", "100/day", exact=False).allow(), 50)
    assert 100 <= admitted(verdicts) <= 130 + sum(each.has_missed for each in verdicts)
    assert_spent([redis_server], hosts, l=admitted(verdicts))


def test_stall_refuses_only_the_calls_that_time_out(redis_server, proxy, join, check):
    began, host = time.monotonic(), join(proxy.url)
    limiter, verdicts = host.limiter("strict", "100/day", on_outage="deny"), []
    for _ in range(2):
        proxy.stall()
        assert decide(host, lambda: check(limiter)) == (False, True)
        proxy.release()
        verdicts += take_turns([host], lambda _: check(limiter), 5)
    assert all(each.is_admitted or each.has_missed for each in verdicts)
    assert state(host)["outages"] == 0 or time.monotonic() - began >= SILENT_SECONDS
    # The refused calls reached Redis too, late, and were granted their tokens.
    assert_spent([redis_server], [host], strict=admitted(verdicts))


@pytest.mark.parametrize("held", ["hold_requests", "hold_replies"])
def test_call_that_times_out_is_decided_here_and_debited_once(
    redis_server, proxy, join, check, held
):
    host = join(proxy.url)
    limiter = host.limiter("loose", "100/day")
    setattr(proxy, held, True)
    assert [decide(host, lambda: check(limiter, "ann")) for _ in range(2)] == [(True, True)] * 2
    proxy.release()
    assert check(limiter, "ann")
    assert_spent([redis_server], [host], loose=3)


def test_stall_that_becomes_an_outage_debits_each_request_once(redis_server, proxy, join):
    host = join(proxy.url)
    loose, strict = (
        host.limiter("loose", "100/day"),
        host.limiter("strict", "9/day", on_outage="deny"),
    )
    proxy.stall()
    assert (loose.allow("ann"), strict.allow("ann")) == (True, False)
    wait_until(lambda: state(host)["in_outage"])
    assert (loose.allow("ann"), strict.allow("ann")) == (True, False)
    proxy.release()
    wait_until_answered(host)
    assert_spent([redis_server], [host], loose=2, strict=0)


def test_request_that_one_rule_refuses_in_a_stall_gets_all_its_tokens_back(
    redis_server, proxy, join
):
    rules = Rule("loose", rate="9/day"), Rule("strict", path="/s", rate="9/day", on_outage="deny")
    host = join(proxy.url, *rules)
    proxy.hold_replies = True
    assert WSGIClient(host).get("/s").status == 503
    wait_until(lambda: spent([redis_server], "strict") == 1 or state(host)["outages"])
    proxy.release()
    assert WSGIClient(host).get("/").status == 200
    assert_spent([redis_server], [host], loose=1, strict=0)


@pytest.mark.parametrize("stalled", [0, 4, 5, 7])
def test_stall_lends_three_hosts_one_login(redis_server, proxy, join, stalled):
    hosts, verdicts = [join(proxy.url) for _ in range(3)], []
    for number, host in enumerate(hosts * 5):
        if number == stalled:
            proxy.stall()
        verdicts.append(decide(host, lambda h=host: h.limiter("login", "5/hour").allow("ann")))
        proxy.release()
    assert_exact(verdicts, 5)
    assert_spent([redis_server], hosts, login=min(admitted(verdicts), 10))


def test_call_whose_reply_is_lost_is_not_sent_again(redis_server, proxy, join):
    host = join(proxy.url)
    limiter = host.limiter("loose", "100/day")
    proxy.drop_replies = True
    assert limiter.allow("ann")
    wait_until(lambda: spent([redis_server], "loose") or state(host)["outages"])
    proxy.cut()
    proxy.restore()
    wait_until_answered(host)
    assert_spent([redis_server], [host], loose=1)
