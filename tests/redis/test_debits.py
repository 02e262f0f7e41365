"""What a host admits without Redis, on a simulated clock and a network that the test controls."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation.fleet import SECOND, TimedScript, make_host
from pyguard._native.shm.records import Record
from pyguard.config.rates import parse_rates
from pyguard.limiter import Limiter
from pyguard.testing import FakeClock
from tests.support.redis import RedisServer

TABLE = 16384  # debits that a host has room for


class Network:
    """Calls are answered at once, unless ``is_slow``: then they wait for ``deliver``."""

    def __init__(self, client):
        self.is_slow = False
        self.waiting = []
        self.calls = 0
        self._script, self._clock, self._now = TimedScript(client), FakeClock(), 0

    def host(self, rate, hosts=1, **options):
        limiter = make_host(self._clock, rate, None, self._send, hosts, **options)
        limiter._store.connect()
        return limiter

    def advance(self, seconds):
        self._now += int(seconds * SECOND)
        self._clock.advance(seconds)

    def used(self, rate, key=""):
        """The tokens that Redis has debited, debt included."""
        self.is_slow = False
        count, seconds = rate.split("/")[0], {"hour": 3600, "minute": 60}[rate.split("/")[1]]
        return round(self.host(rate).peek(key).reset_after * int(count) / seconds, 2)

    def write_back(self, *limiters):
        for limiter in limiters:
            limiter._store.disconnected = False
            for backlog in (False, True):
                for script_call in limiter._store.batches.take(backlog=backlog):
                    self._send(limiter._store, script_call)

    def deliver(self, fate="answered"):
        store, script_call = self.waiting.pop(0)
        if fate in ("answered", "reply lost"):
            [reply] = self._script.run([(self._now, script_call)])
        if fate == "answered":
            assert store.answer(script_call, 0, script_call.size, reply)
        else:
            store.fail(script_call, 0, script_call.size, may_have_run=fate != "not run")

    def catch_up(self):
        self.is_slow = False
        while self.waiting:
            self.deliver()

    def _send(self, store, script_call):
        self.calls += 1
        self.waiting.append((store, script_call))
        if not self.is_slow:
            self.catch_up()


@pytest.fixture(scope="module")
def client():
    with RedisServer() as server:
        yield server.client


@pytest.fixture
def network(client):
    return Network(client)


def cut_off(limiter):
    limiter._store.disconnected = True
    return limiter


def admitted(limiter, count, key=""):
    return sum(limiter.allow(key) for _ in range(count))


def test_outage_lends_tokens_and_does_not_give_them(network):
    host = cut_off(network.host("10/hour"))
    assert admitted(host, 7) == 7
    network.write_back(host)
    assert admitted(network.host("10/hour"), 10) == 3


def test_keys_next_call_carries_its_debit(network):
    host, other = cut_off(network.host("10/hour")), network.host("10/hour")
    assert (admitted(host, 6), admitted(other, 3)) == (6, 3)
    host._store.disconnected = False
    assert admitted(host, 4) == 1
    network.write_back(host)
    assert network.used("10/hour") == 10


def test_what_the_hosts_bucket_has_refilled_is_not_written_back(network):
    host = cut_off(network.host("10/hour"))
    for _ in range(5):
        assert admitted(host, 20) == 10
        network.advance(3600)
    assert admitted(host, 8) == 8
    network.advance(3 * 360)
    network.write_back(host)
    assert network.used("10/hour") == 5


def test_refill_is_not_counted_both_by_the_host_and_by_redis(network):
    host = network.host("10/hour")
    assert admitted(host, 10) == 10
    cut_off(host)
    network.advance(1800)
    assert admitted(host, 10) == 5
    network.write_back(host)
    assert network.used("10/hour") == 10


def test_many_hosts_leave_at_most_one_burst_of_debt(network):
    hosts = [cut_off(network.host("10/hour")) for _ in range(5)]
    assert sum(admitted(host, 20) for host in hosts) == 50
    network.write_back(*hosts)
    assert network.used("10/hour") == 20


def test_shares_of_a_long_outage_add_up_to_one_bucket(network):
    hosts = [cut_off(network.host("100/hour", hosts=4, on_outage="share")) for _ in range(4)]
    for _ in range(6):
        network.advance(3600)
        assert sum(admitted(host, 40) for host in hosts) == 100
    network.write_back(*hosts)
    assert network.used("100/hour") == 100


@pytest.mark.parametrize(("fate", "used"), [("not run", 4), ("reply lost", 4), ("lost", 0)])
def test_batch_is_sent_again_only_if_it_certainly_did_not_run(network, fate, used):
    host = cut_off(network.host("10/hour"))
    assert admitted(host, 4) == 4
    network.is_slow = True
    network.write_back(host)
    network.deliver(fate)
    network.is_slow = False
    network.write_back(host)
    assert network.used("10/hour") == used


def test_refund_in_an_outage_is_not_written_back(network):
    host = cut_off(network.host("10/hour"))
    assert admitted(host, 4, "refunded") + admitted(host, 4, "reset") == 8
    host.refund("refunded")
    host.reset("reset")
    network.write_back(host)
    assert [network.used("10/hour", key) for key in ("refunded", "reset")] == [3, 0]


def test_any_worker_sends_a_debit_whose_limit_it_has_never_seen(network):
    host = cut_off(network.host("10/hour"))
    store = host._store
    for name in ("é:{tag}", "n" * 200):
        record = Record(store.attachment, "limiter", name)
        assert Limiter(record, store, parse_rates("7/day", name, None), None).allow("key")
    [script_call] = store.batches.take(backlog=True)
    prefixes = {script_call.key(i).rsplit(b":", 1)[0] for i in range(script_call.size)}
    quoted = (b"%C3%A9%3A%7Btag%7D", b"n" * 200)
    assert prefixes == {b"simulation:limiter:%b:86400000000" % name for name in quoted}


def test_debits_of_one_bucket_under_two_counts_both_land(network):
    host = cut_off(network.host("10/hour"))
    looser = Limiter(host._record, host._store, parse_rates("20/hour", "limit", None), None)
    assert admitted(host, 2) + admitted(looser, 3) == 5
    network.write_back(host, host)
    assert network.host("20/hour").peek().remaining == 15


def test_batch_names_no_bucket_twice_wherever_its_round_of_the_table_begins(network):
    host = cut_off(network.host("10/hour", max_keys=10_000))
    looser = Limiter(host._record, host._store, parse_rates("20/hour", "limit", None), None)
    assert all(host.allow(key) for key in range(400))
    next(host._store.batches.take(backlog=True))  # the next round begins where this one stopped
    for _ in range(2):
        assert all(host.allow(key) and looser.allow(key) for key in range(1000, 1020))
        for call in host._store.batches.take(backlog=True):
            assert len({call.key(i) for i in range(call.size)}) == call.size


def test_flood_of_keys_in_an_outage_keeps_the_debits_that_matter(network):
    store = cut_off(network.host("10/hour", max_keys=200_000))._store
    logins, api = (
        Limiter(
            Record(store.attachment, "limiter", name), store, parse_rates(rate, name, None), None
        )
        for name, rate in [("login", "5/hour"), ("api", "1000/minute")]
    )
    assert all(logins.allow(user) for user in range(1000))
    assert all(api.allow(key) for key in range(100_000))
    calls = list(store.batches.take(backlog=True))
    keys = [call.key(i) for call in calls for i in range(call.size)]
    assert len(keys) <= TABLE
    assert sum(b":login:" in key for key in keys) == 1000


@pytest.mark.parametrize("fate", ["answered", "not run", "reply lost"])
def test_request_that_timed_out_is_debited_once(network, fate):
    host, network.is_slow = network.host("10/hour"), True
    assert host.allow()
    network.deliver(fate)
    network.is_slow = False
    network.write_back(host)
    assert network.used("10/hour") == 1


def test_late_grant_is_refunded_if_the_request_was_refused(network):
    host, network.is_slow = network.host("10/hour", on_outage="deny"), True
    assert admitted(host, 3) == 0
    cut_off(host)  # by then, it is an outage
    network.catch_up()
    assert network.used("10/hour") == 0


def test_late_refusal_corrects_the_host_and_is_repaid(network):
    assert admitted(network.host("10/hour"), 10) == 10
    host, network.is_slow = network.host("10/hour"), True
    assert host.allow()
    network.deliver()
    assert admitted(host, 5) == 0
    network.is_slow = False
    network.write_back(host)
    assert network.used("10/hour") == 11


def test_inexact_host_is_at_most_a_tenth_of_the_burst_ahead(network):
    host = network.host("100/hour", exact=False, on_outage="deny")
    network.is_slow = True  # so a request that asks is refused
    assert (admitted(host, 10), network.calls) == (10, 0)
    network.write_back(host)
    assert not host.allow()
    network.catch_up()
    calls = network.calls
    assert (admitted(host, 10), network.calls) == (10, calls)


def test_inexact_host_asks_once_the_bucket_is_half_empty(network):
    host, asked = network.host("100/hour", exact=False), []
    for _ in range(100):
        calls = network.calls
        assert host.allow()
        asked.append(network.calls > calls)
        network.write_back(host)
    assert asked == [False] * 50 + [True] * 50
    assert not host.allow()


@pytest.mark.parametrize(("rate", "cost"), [("9/hour", 1), ("9/hour", 0.1), ("100/hour", 11)])
def test_small_burst_or_large_cost_always_asks(network, rate, cost):
    assert network.host(rate, exact=False).allow(cost=cost)
    assert network.calls == 1


def test_what_a_fleet_admits_ahead_is_repaid_in_full(network):
    hosts = [network.host("100/hour", exact=False) for _ in range(30)]
    assert sum(admitted(host, 10) for host in hosts) == 300
    network.write_back(*hosts)
    assert network.used("100/hour") == 300
    network.advance(2 * 3600)
    assert sum(admitted(host, 10) for host in hosts[-5:]) == 0


def test_refund_does_not_overtake_its_debit(network):
    host = network.host("100/hour", exact=False)
    assert admitted(host, 3) == 3
    host.refund()
    network.write_back(host)
    assert network.used("100/hour") == 2


def test_refund_that_only_one_shard_answers_is_made_once(network):
    def answer_first_key(script_call):
        first_key = SimpleNamespace(size=1, pack=script_call.pack)
        [reply] = network._script.run([(0, first_key)])
        assert host._store.answer(script_call, 0, 1, reply)
        host._store.fail(script_call, 1, 1, may_have_run=False)

    host = network.host("10/minute; 100/hour")
    assert admitted(host, 5) == 5
    host._store.call = answer_first_key
    host.refund()
    assert sorted(network.used(rate) for rate in ("10/minute", "100/hour")) == [4, 5]


def test_prompt_debits_are_not_lost_to_a_quick_refill(network):
    """Each host stays under the rate by itself, so its own bucket is always full."""
    hosts = [network.host("600/minute", exact=False) for _ in range(3)]
    served = 0
    for _ in range(1500):
        served += sum(host.allow() for host in hosts)
        network.advance(0.125)
        network.write_back(*hosts)
    assert served == pytest.approx(600 + 10 * 1500 * 0.125, abs=5)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.booleans(), st.booleans())
def test_every_admitted_token_lands_once_unless_its_call_is_lost(client, seed, exact, loses):
    network, chance = Network(client), random.Random(seed)
    hosts = [network.host("400/hour", exact=exact) for _ in range(3)]
    fates = ["answered"] * 3 + ["not run", "reply lost", *["lost"] * loses]
    served = 0
    for _ in range(120):
        host, step = chance.choice(hosts), chance.random()
        if step < 0.5:
            cost = chance.choice([1, 1, 2, 5])
            served += cost * host.allow(cost=cost)
        elif step < 0.75 and network.waiting:
            network.deliver(chance.choice(fates))
        elif step < 0.85:
            network.write_back(host)
        elif step < 0.92:
            cut_off(host)
        else:
            network.is_slow = not network.is_slow
    network.catch_up()
    network.write_back(*hosts)
    used = network.used("400/hour")
    assert used <= served if loses else used == served
