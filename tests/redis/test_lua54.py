"""The scripts under Lua 5.4, which Dragonfly has."""

import itertools

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pyguard import ConfigError, Rule
from tests.redis.fleet import assert_spent
from tests.redis.hosts import make_host, served, state
from tests.support.clients import WSGIClient
from tests.support.lua54 import lua54
from tests.support.waiting import wait_until

__all__ = ["make_host"]

pytestmark = pytest.mark.servers

_keys = itertools.count()


@pytest.fixture(scope="module")
def shared():
    with lua54() as server:
        yield server


@pytest.fixture
def server(shared):
    shared.client.flushall()
    shared.errors.clear()
    yield shared
    assert shared.errors == []


def test_hosts_share_buckets_and_are_counted(server, make_host):
    hosts = [make_host(server.url, Rule("a", rate="7/day"), Rule("b", rate="3/day")) for _ in "ab"]
    assert served(*hosts) == 3
    assert [WSGIClient(host).get().status for host in hosts * 2] == [200, 200, 200, 429]
    wait_until(lambda: state(hosts[0])["hosts"] == 2)
    assert_spent([server], hosts, a=3, b=3)


def test_leases_and_batches_of_debits(server, make_host):
    host = make_host(server.url)
    busy, inexact = host.limiter("busy", "1237/second"), host.limiter("l", "70/day", exact=False)
    wait_until(lambda: not all(busy.allow() for _ in range(3000)))
    assert all(inexact.allow(key, 1.5) for key in [*range(300)] * 2)
    assert_spent([server], [host], l=900)
    assert state(host)["outages"] == 0


RATES = st.tuples(
    st.sampled_from([1, 3, 7, 97, 9999, 10**6 + 3, 10**9]),
    st.sampled_from([0.7, 60, 86400, 86400 * 365]),
)
STEPS = st.tuples(
    st.sampled_from(["allow", "peek", "refund", "reset"]),
    RATES,
    st.sampled_from([0.1, 1, 2.7, 1e6]),
)


def test_any_operation_under_changing_rates_runs(server, make_host):
    host = make_host(server.url)

    @settings(max_examples=100)
    @given(st.lists(STEPS, min_size=2, max_size=6), RATES, st.sampled_from([None, 1, 1000]))
    def run(steps, first, burst):
        key = next(_keys)
        for operation, (count, _), cost in steps:
            try:
                limiter = host.limiter("l", (count, first[1]), burst)
            except ConfigError:
                assume(False)
            getattr(limiter, operation)(*(key, cost)[: 1 if operation == "reset" else 2])
        assert server.errors == []

    run()
    assert state(host)["outages"] == 0


NUMBERS = st.one_of(st.integers(0, 10**7), st.integers(1, 24).map(lambda digits: 10**digits - 1))


def test_junk_and_values_of_the_last_release_are_read(server, make_host):
    host = make_host(server.url)
    limiter = host.limiter("l", "7/day")
    assert limiter.allow()
    [key] = server.client.keys("*:limiter:l:*")
    now = server.client.time()[0] * 10**6

    @settings(max_examples=300)
    @given(st.one_of(st.just(now), NUMBERS), NUMBERS, NUMBERS, NUMBERS)
    def run(at, debt, rest, span):
        for operation in (limiter.peek, limiter.refund, limiter.reset, limiter.allow):
            server.client.set(key, f"{at} {debt} {rest} {span}")
            operation()
        assert server.errors == []

    run()
    server.client.delete(key)
    server.client.rpush(key, "junk")
    assert limiter.peek().remaining == 7
    assert state(host)["outages"] == 0
