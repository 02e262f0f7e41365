"""The compiled lease logic and the script, for a fleet on a simulated clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation.demand import (
    arrivals,
    bursts,
    even,
    exactly_served,
    overshoot,
    shifting,
    skewed,
)
from benchmarks.simulation.fleet import SECOND, Fleet
from tests.support.redis import RedisServer

BOUND = 0.25 + 1e-9


@pytest.fixture(scope="module")
def simulate():
    def run(hosts, rate, requests, burst=None, round_trip=0.001, max_delay=0):
        fleet = Fleet(server.client, hosts, f"{rate}/second", burst, round_trip)
        fleet.run(requests, max_delay)
        fleet.overshoot = overshoot(fleet.served, rate, burst or rate)
        assert fleet.overshoot <= BOUND
        tokens = sum(cost for _, cost in fleet.served)
        fleet.used = tokens / exactly_served(requests, rate, burst or rate)
        return fleet

    with RedisServer() as server:
        yield run


def test_overshoot_is_that_of_the_worst_span():
    served = [(0, 10), (5 * SECOND, 10), (5 * SECOND + SECOND // 2, 8), (9 * SECOND, 1)]
    assert overshoot(served, rate=10, burst=10) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("per_second", "burst", "costs"),
    [
        (15000, None, [1]),
        (15000, 5, [1]),
        (5500, 500, [1]),
        (3000, 50, [5]),
        (3000, None, [1, 3, 10]),
        (300, None, [100]),
    ],
)
def test_saturated_key_uses_its_rate(simulate, per_second, burst, costs):
    assert simulate(3, 5000, arrivals(per_second, 10, even(3), costs), burst).used > 0.98


@pytest.mark.parametrize(
    ("hosts", "spread", "least"), [(10, skewed, 0.95), (10, shifting, 0.9), (100, even, 0.97)]
)
def test_larger_fleet_uses_most_of_its_rate(simulate, hosts, spread, least):
    assert simulate(hosts, 2000, arrivals(4000, 10, spread(hosts))).used > least


@pytest.mark.parametrize(("hosts", "burst", "cost"), [(3, None, 1), (3, 50, 5), (10, None, 1)])
@pytest.mark.parametrize("seed", [1, "paced"])
def test_busy_hosts_do_not_starve_a_quiet_one(simulate, hosts, burst, cost, seed):
    if seed == "paced":
        quiet = bursts(1, 0.01, 0, 10, lambda *_: hosts - 1, cost)
    else:
        quiet = arrivals(100, 10, lambda *_: hosts - 1, [cost], seed)
    busy = arrivals(15000, 10, even(hosts - 1), [cost])
    fleet = simulate(hosts, 5000 * cost, sorted(busy + quiet), burst)
    assert fleet.refused[hosts - 1] / fleet.asked[hosts - 1] < 0.04
    assert fleet.used > 0.98


@pytest.mark.parametrize(("burst", "cost"), [(200, 1), (20, 1), (200, 5)])
@pytest.mark.parametrize("lasting", [0.01, 0.1, 0.5, 1], ids="lasting {:.0%}".format)
@pytest.mark.parametrize("hosts", ["spread", "in turn", "one"])
def test_client_at_four_fifths_of_its_limit_is_not_refused(simulate, burst, cost, lasting, hosts):
    """It sends half its bucket at a time; when that lasts until the next, it is steady."""
    every = burst / 2 / 160
    pick = {"spread": even(10), "in turn": shifting(10, every), "one": even(1)}[hosts]
    requests = bursts(burst // 2, every, every * lasting, 5, pick, cost)
    assert not simulate(10, 200 * cost, requests, burst * cost).refused


@pytest.mark.parametrize("spread", [even, shifting])
def test_client_at_random_times_is_not_refused(simulate, spread):
    assert not simulate(10, 200, arrivals(160, 20, spread(10))).refused


@pytest.mark.parametrize(
    ("hosts", "rate", "per_second"), [(1, 10**6, 10000), (3, 5000, 4000), (3, 5000, 15000)]
)
def test_busy_key_costs_one_call_for_a_hundred_requests(simulate, hosts, rate, per_second):
    requests = arrivals(per_second, 10, even(hosts))
    assert simulate(hosts, rate, requests).calls < len(requests) / 100


@pytest.mark.parametrize("rate", [1, 10, 99, 200])
@pytest.mark.parametrize("round_trip", [0.001, 0.02])
def test_abusive_client_costs_each_host_a_call_for_a_token(simulate, rate, round_trip):
    fleet = simulate(3, rate, arrivals(3000, 10, even(3)), 1, round_trip)
    before_the_first_refusal = 2 * 3000 * round_trip
    assert fleet.calls <= 3 * 1.2 * (len(fleet.served) + 10) + before_the_first_refusal


def test_refused_key_costs_one_call_a_second(simulate):
    requests = [(0, 0, 1000), *((at + 5000, 0, 100) for at, _, _ in arrivals(500, 10, even(1)))]
    fleet = simulate(1, 1, requests, burst=1000)
    assert fleet.calls == 17  # the grant, the first refusal, and one in each 0.7 s of the rest


def test_rate_under_a_hundred_is_exact(simulate):
    requests = arrivals(1000, 5, shifting(3, 0.3))
    fleet = simulate(3, 99, requests, round_trip=0)
    assert (fleet.used, fleet.overshoot) == (1, 0)


@pytest.mark.parametrize(("pause", "waits"), [(50_000, 0), (250_000, 1)])
def test_leased_tokens_expire(simulate, pause, waits):
    busy = arrivals(5000, 1, even(1))
    later = [*busy, (busy[-1][0] + pause, 0, 1)]
    assert simulate(1, 10**6, later).waits - simulate(1, 10**6, busy).waits == waits


phases = st.tuples(
    st.integers(0, 3),  # the host, or 3 for all
    st.integers(1, 300),  # requests
    st.sampled_from([0, 10, 200, 1000, 5000]),  # microseconds between them
    st.sampled_from([1, 1, 1, 2, 7, 0.5]),  # their cost
    st.sampled_from([0, 0, 50_000, 150_000, 240_000, 260_000, SECOND]),  # the pause after
)


@settings(max_examples=60)
@given(
    st.sampled_from([100, 333, 1000, 5000]),
    st.sampled_from([7, 20, 100, 1000]),
    st.sampled_from([0, 0.001, 0.02, 0.06]),
    st.sampled_from([0, 0, 0.05, 2]),
    st.lists(phases, min_size=3, max_size=10),
)
def test_bound_is_never_passed(simulate, rate, burst, round_trip, max_delay, phases):
    at, requests = 0, []
    for host, count, gap, cost, pause in phases:
        requests += [(at + i * gap, i % 3 if host == 3 else host, cost) for i in range(count)]
        at += count * gap + pause
    assert simulate(3, rate, requests, burst, round_trip, max_delay).overshoot <= BOUND
