"""Windows, bans and charges on a network that delays and loses calls as the test says."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyguard._native.ratelimit.reservation import OPERATIONS, Terms
from pyguard._native.shm.records import Record
from pyguard.config.calendars import read_zone
from pyguard.config.rates import parse_rates
from pyguard.limiter import Limiter
from tests.redis.test_debits import Network, cut_off

pytestmark = pytest.mark.servers

DAY = 86400


def host(network, rate, hosts=1, window="calendar", ban=0, on_outage="local", exact=True):
    store = network.host(rate, hosts)._store
    rates = parse_rates(rate, "limit", None, read_zone("limit", window, None, None))
    terms = Terms(rates, on_outage, exact, ban * 10**9)
    record = Record(store.attachment, "rule", "limit")
    return Limiter(record, store, (), None, locate=lambda key, rate: (terms, 1))


STEPS = st.tuples(
    st.integers(0, 1),
    st.sampled_from(["allow", "charge", "peek", "answered", "not run", "cut off", "write back"]),
    st.integers(1, 40),
    st.booleans(),
)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("on_outage", ["local", "share", "deny"])
def test_window_counts_each_admitted_token_once(server, on_outage, exact):
    @settings(max_examples=25)
    @given(st.lists(STEPS, min_size=5, max_size=25))
    def run(steps):
        network, used = Network(server.client), 0
        hosts = [host(network, "5000/month", 2, on_outage=on_outage, exact=exact) for _ in "ab"]
        for index, step, cost, network.is_slow in steps:
            if not network.is_slow:
                network.catch_up()
            if step in ("allow", "charge", "peek"):
                used += cost * bool(getattr(hosts[index], step)("", cost) and step != "peek")
            elif step == "cut off":
                cut_off(hosts[index])
            elif step == "write back":
                network.write_back(hosts[index])
            elif network.waiting:
                network.deliver(step)
        network.catch_up()
        network.write_back(*hosts)
        assert host(network, "5000/month").peek().remaining == 5000 - used

    run()


@pytest.mark.parametrize("fate", ["not run", "lost", "reply lost"])
def test_ban_reaches_other_hosts_though_its_call_fails(server, fate):
    network = Network(server.client)
    first, second = (host(network, "1/minute", ban=DAY) for _ in "ab")
    assert [first.allow(), first.allow()] == [True, False]
    network.is_slow = True
    network.write_back(first)
    network.deliver(fate)
    network.catch_up()
    network.advance(600)
    network.write_back(first)
    assert second.peek().retry_after > DAY / 2
    assert first.peek().retry_after > DAY / 2


@pytest.mark.parametrize("window", ["rolling", "calendar"])
def test_charge_in_an_outage_reports_what_is_left_of_the_hosts_share(server, window):
    limiter = cut_off(host(Network(server.client), "100/day", 2, window, on_outage="share"))
    assert limiter.charge(cost=30).remaining == limiter.peek().remaining == 20


@pytest.mark.parametrize(("on_outage", "left"), [("local", 60), ("share", 30)])
@pytest.mark.parametrize("window", ["rolling", "calendar"])
def test_refund_in_an_outage_undoes_what_the_outage_took(server, window, on_outage, left):
    network = Network(server.client)
    limiter = host(network, "100/day", 2, window, on_outage=on_outage)
    assert limiter.allow(cost=40)
    for take, cost in ((cut_off(limiter).allow, 10), (limiter.charge, 150)):
        assert take(cost=cost)
        limiter.refund(cost=cost)
        assert limiter.peek().remaining == left
    network.write_back(limiter)
    assert host(network, "100/day", window=window).peek().remaining == 60


def test_caller_that_reads_its_reply_late_waits_only_until_the_boundary(server):
    network = Network(server.client)
    limiter = host(network, "1/hour")
    assert limiter.allow()
    boundary = limiter._store.attachment.now() + 3600 * 10**9
    reservation = limiter._start(OPERATIONS["take"], "", 1, ..., 3600 * 10**9)
    limiter._store.call(reservation.script_call)
    network.advance(600)
    reservation.settle()
    assert (reservation.tries_again, reservation.due) == (True, boundary)
