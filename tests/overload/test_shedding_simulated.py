"""Throughput under overload, and restraint without it."""

import heapq
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pyguard import Overload, Rule
from tests.overload.simulation import (
    CAPACITY,
    HOPS,
    MAX_WAIT,
    UNGUARDED,
    Call,
    EventLoop,
    Prefork,
    clients,
    good_rate,
    poisson,
    share,
)

LANES = [
    Rule("realtime", path="/realtime", priority="high"),
    Rule("full", path="/full", concurrency=1, priority="low"),
]
LENGTHS = {
    "50 ms": lambda _: 0.05,
    "100 ms": lambda _: 0.1,
    "mixed": lambda draw: 0.6 if draw < 0.03 else 0.1 if draw < 0.2 else 0.02,
}


@pytest.mark.parametrize("times", [1.3, 3, 10])
@pytest.mark.parametrize("kind", CAPACITY)
def test_new_host_is_good_within_two_seconds(simulate, kind, times):
    results = simulate(kind, poisson(times * CAPACITY[kind], 0, 8, clients(1)))
    least = 0.7 if (kind, times) == ("loop with layers", 10) else 0.9  # refusals take its time
    assert good_rate(results, 2, 8) >= least * CAPACITY[kind]


def waits_without_a_guard(calls, workers):
    free = [0] * workers
    for call in sorted(calls):
        began = max(call.came, heapq.heappop(free))
        heapq.heappush(free, began + call.seconds)
        yield began - call.came


@pytest.mark.parametrize("senders", [1, 40])
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("kind", ["counted", "plain loop"])
def test_healthy_service_sheds_no_more_than_would_wait_too_long(simulate, kind, lengths, senders):
    rng, workers = random.Random(0), 1 if kind in HOPS else 4
    rate = 0.7 * workers * 1000 / sum(LENGTHS[lengths](draw / 1000) for draw in range(1000))
    calls = poisson(rate, 0, 1500 / rate, clients(senders))
    calls = [call._replace(seconds=LENGTHS[lengths](rng.random())) for call in calls]
    too_long = share(list(waits_without_a_guard(calls, workers)), lambda wait: wait > MAX_WAIT)
    assert share(simulate(kind, calls), lambda result: not result.is_served) <= too_long + 0.002


@pytest.mark.parametrize("kind", CAPACITY)
def test_request_that_waits_a_little_behind_a_long_one_is_served(simulate, kind):
    workers, (client,) = 1 if kind in HOPS else 4, clients(1)
    calls = [Call(1, client, 0.6)] * workers + [Call(1.45, client)]
    if kind in HOPS:  # a loop cannot tell when in a long turn it came, and takes the middle
        calls = [Call(1, client, 0.45), Call(1.3, client)]
    assert all(result.is_served for result in simulate(kind, calls))


@pytest.mark.parametrize("kind", ["counted", "uncounted", "plain loop"])
def test_burst_after_a_quiet_hour_loses_nothing(simulate, kind):
    size, (client,) = round(CAPACITY[kind] * MAX_WAIT), clients(1)
    results = simulate(kind, [Call(0, client)] + [Call(3600, client)] * size)
    assert all(result.is_served for result in results)


@pytest.mark.parametrize("can_count", [True, False])
def test_requests_that_never_reach_the_guard_leave_no_queue_behind(make_guard, clock, can_count):
    guard = make_guard(overload=Overload(MAX_WAIT, sampler=lambda: (0, 0)))
    server, (client,) = Prefork(clock, [guard], can_count), clients(1)
    page = [Call(1, client), *[Call(1.01, client, path=UNGUARDED)] * 4]
    server.at(10, server.backlog.append, Call(10, client))  # two come before the worker wakes
    assert [result.is_served for result in server.run([*page, Call(10, client)])] == [True] * 3


def test_clients_that_ask_again_at_once_are_not_shed_for_a_short_queue(make_guard, clock):
    guard = make_guard(overload=Overload(MAX_WAIT, sampler=lambda: (0, 0)))
    calls = [Call(0, *clients(1), seconds=0.001, calls_left=40, pause=0)] * 100
    results = EventLoop(clock, guard, (1, 0, 0)).run(calls)
    assert [result.is_served for result in results] == [True] * 4100


@pytest.mark.parametrize("kind", CAPACITY)
def test_shedding_ends_with_the_overload(simulate, kind):
    senders, capacity = clients(1), CAPACITY[kind]
    steady = [Call(5 + 2 * each / capacity, *senders) for each in range(capacity)]
    results = simulate(kind, poisson(10 * capacity, 0, 4, senders) + steady)
    assert all(result.is_good for result in results if result.call.came >= 5)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kind=st.sampled_from(list(CAPACITY)),
    calls=st.lists(st.tuples(st.floats(0, 3), st.integers(0, 3), st.floats(0, 1)), max_size=60),
)
def test_no_history_gets_a_request_to_an_idle_server_shed(simulate, clock, kind, calls):
    senders = clients(5)
    history = [Call(came, senders[who], seconds) for came, who, seconds in calls]
    last = Call(3.5 + sum(call.seconds for call in history), senders[4])
    results = simulate(kind, [*history, last])
    assert len(results) == len(calls) + 1
    assert results[-1].is_served


def good_shares(simulate, rules, rates):
    senders, calls = clients(1), []
    for path, rate in rates.items():
        calls += poisson(rate, 0, 10, senders, path=path, seconds=0.25 if path == "/full" else 0.05)
    results = simulate("counted", calls, *rules)
    return {path: share([each for each in results if each.call.path == path]) for path in rates}


@pytest.mark.parametrize("flood", [8, 80, 800])
def test_full_scans_do_not_slow_realtime_scans(simulate, flood):
    shares = good_shares(simulate, LANES, {"/realtime": 40, "/full": flood})
    assert shares["/realtime"] >= 0.99
    assert shares["/full"] * flood > 2  # of the four a second that their slot can do


def test_without_lanes_they_do(simulate):
    assert good_shares(simulate, [], {"/realtime": 40, "/full": 800})["/realtime"] < 0.5


def test_low_priority_is_shed_first_and_high_priority_last(simulate):
    rules = [LANES[0], Rule("full", path="/full", priority="low")]
    shares = good_shares(simulate, rules, {"/realtime": 40, "/other": 80, "/full": 40})
    assert shares["/realtime"] > 0.95
    assert 0.3 < shares["/other"] < 0.7
    assert shares["/full"] < 0.1
