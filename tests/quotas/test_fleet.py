"""Windows, bans and charges across hosts."""

from datetime import datetime

import pytest

from pyguard import Rule
from pyguard.testing import FakeClock
from tests.redis.hosts import has_debits, short_timeout, state, wait_for_redis
from tests.support.clients import PEER, WSGIClient
from tests.support.waiting import wait_until

pytestmark = pytest.mark.servers

LOGIN = {"rate": "2/hour", "ban": "1d"}


def monthly(guard, **settings):
    return guard.limiter("quota", "10/month", window="calendar", **settings)


def ban_keys(server):
    return [key for key in server.bucket_keys("login") if b":login:0:" in key]


def wait_for_debits(*hosts):
    wait_until(lambda: not any(map(has_debits, hosts)))


def begin_outage(server, *hosts):
    server.proxy.cut()
    for host in hosts:
        wait_until(lambda h=host: h.limiter("probe", "1/day").peek() and state(h)["in_outage"])


def end_outage(server, *hosts):
    server.proxy.restore()
    wait_for_redis(*hosts)
    wait_for_debits(*hosts)


def test_hosts_whose_clocks_differ_fill_each_month_exactly_once(server, join):
    clocks = [FakeClock(datetime(2027, 1, 31, 23, 59, second)) for second in (50, 54, 57)]
    hosts = [monthly(join(server, clock=clock)) for clock in clocks]
    assert hosts[0].allow("ann", 4)
    admitted = []
    for _ in range(15):
        admitted.append(sum(host.allow("ann") for host in hosts))
        for clock in clocks:
            clock.advance(1)
    # January ends at the 3rd, 6th and 10th second of the three hosts.
    assert admitted == [3, 3, 0, 1, 1, 1, 2, 2, 2, 1, 0, 0, 0, 0, 0]
    assert [server.client.get(key) for key in server.bucket_keys("quota")] == [b"10.0000"] * 2


def test_window_is_kept_for_an_hour_after_its_end(server, join):
    monthly(join(server, clock=FakeClock(datetime(2027, 1, 31)))).allow("ann", 2.5)
    [key] = server.bucket_keys("quota")
    assert server.client.get(key) == b"2.5000"
    assert 24.5 * 3600 < server.client.ttl(key) <= 25 * 3600


def test_host_whose_month_ends_sooner_does_not_cut_it_short_for_others(server, join):
    for zone in "America/Los_Angeles", "Asia/Tokyo":
        monthly(join(server, clock=FakeClock(datetime(2027, 1, 31))), timezone=zone).allow("ann")
    [key] = server.bucket_keys("quota")
    assert server.client.ttl(key) > 32 * 3600


@pytest.mark.parametrize("junk", ["", "x", "-1.0000", "9" * 30 + ".0000", "1 2 3 4", "ban"])
def test_junk_in_redis_locks_nobody_out(server, join, junk):
    rule = Rule("login", window="calendar", **LOGIN)
    WSGIClient(host := join(server, rule)).statuses(3)
    wait_for_debits(host)
    keys = server.bucket_keys("login")
    assert len(keys) == 2
    server.client.mset(dict.fromkeys(keys, junk))
    assert WSGIClient(join(server, rule)).statuses(3) == [200, 200, 429]


def test_inexact_quota_is_written_back_whole(server, join):
    hosts = [join(server) for _ in "ab"]
    for host in hosts:
        limiter = host.limiter("quota", "1000/month", window="calendar", exact=False)
        assert all(limiter.allow(key, 1.5) for key in [*range(50)] * 4)
        limiter.charge(0, 10)
    wait_for_debits(*hosts)
    assert [limiter.peek(key).remaining for key in (0, 49)] == [968, 988]


def test_what_an_outage_admits_is_counted_in_its_own_window(redis_server, join):
    clock = FakeClock(datetime(2027, 1, 31, 23, 59))
    host = join(redis_server.proxy, clock=clock)
    assert monthly(host).allow("ann", 3)
    begin_outage(redis_server, host)
    assert sum(monthly(host).allow("ann") for _ in range(20)) == 7
    clock.advance(60)
    monthly(host).charge("ann", 4)
    clock.advance(30)
    end_outage(redis_server, host)
    used = sorted(map(redis_server.client.get, redis_server.bucket_keys("quota")))
    assert used == [b"10.0000", b"4.0000"]


def test_charge_with_a_late_reply_lands_once(redis_server, join):
    host = join(redis_server.proxy)
    redis_server.proxy.stall()
    with short_timeout(host):
        assert monthly(host).charge("ann", 4).remaining == 6
    redis_server.proxy.release()
    wait_until(lambda: redis_server.bucket_keys("quota"))
    end_outage(redis_server, host)
    assert monthly(join(redis_server)).peek("ann").remaining == 6


@pytest.mark.parametrize("deployment", ["server", "redis_cluster"])
def test_ban_holds_on_every_host_until_a_reset(request, join, deployment):
    server = request.getfixturevalue(deployment)
    rule = Rule("login", **LOGIN)
    first, second = (WSGIClient(join(server, rule, clock=None)) for _ in "ab")
    assert first.statuses(3) == [200, 200, 429]
    wait_for_debits(first.guard)
    first.guard.buckets("login").refund(PEER, 2)
    assert 86_000 < int(second.get().headers["Retry-After"]) <= 86_400
    assert second.guard.stats()["refusals"]["login"]["causes"]["ban"] == 1
    second.guard.buckets("login").reset(PEER)
    wait_until(lambda: first.get().status == 200)


def test_ban_adds_no_call_to_a_request(server, join):
    calls = []
    for settings in {}, {"ban": "1h"}:
        client = WSGIClient(join(server, Rule("login", rate="100/day", **settings)))
        before = state(client.guard)["calls"]
        assert client.statuses(20) == [200] * 20
        calls.append(state(client.guard)["calls"] - before)
    assert calls == [20, 20]


def test_banned_client_is_refused_from_memory(server, join):
    client = WSGIClient(join(server, Rule("login", **LOGIN)))
    client.statuses(4)
    wait_for_debits(client.guard)
    before = state(client.guard)["calls"]
    assert client.statuses(100) == [429] * 100
    assert state(client.guard)["calls"] - before <= 1


@pytest.mark.parametrize(
    "settings", [{"rate": "1000000/second"}, {"rate": "1000000/day", "exact": False}], ids=str
)
def test_host_that_never_waits_for_redis_learns_of_a_ban(server, join, settings):
    rule = Rule("login", ban="1h", **settings)
    client = WSGIClient(join(server, rule, clock=None))
    wait_until(
        lambda: client.statuses(50) and client.guard.stats()["rules"]["login"]["served"] > 500
    )
    assert not ban_keys(server)
    other = join(server, rule, clock=None)
    assert not other.buckets("login").allow(PEER, 10**7)
    wait_until(lambda: 429 in client.statuses(50))
    assert client.guard.stats()["refusals"]["login"]["causes"]["ban"]


def test_ban_from_an_outage_spreads_afterwards_and_lengthens_none(redis_server, join):
    rule = Rule("login", **LOGIN)
    cut_off, other = (WSGIClient(join(each, rule)) for each in (redis_server.proxy, redis_server))
    begin_outage(redis_server, cut_off.guard)
    other.statuses(3)
    [earlier] = wait_until(lambda: ban_keys(redis_server))
    redis_server.client.expire(earlier, 1000)
    for peer in PEER, "203.0.113.2":
        assert cut_off.statuses(3, peer=peer) == [200, 200, 429]
    end_outage(redis_server, cut_off.guard)
    assert redis_server.client.ttl(earlier) <= 1000
    assert int(other.get(peer="203.0.113.2").headers["Retry-After"]) > 86_000
