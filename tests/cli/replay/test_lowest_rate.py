"""The lowest rate is checked against the gate: it spares the clients, and one less does not."""

import random
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyguard import Guard, Rule
from pyguard.cli.replay.demand import RollingDemand
from pyguard.testing import FakeClock
from tests.cli.replay.logs import ANN, as_json, combined, rule

GAPS = st.sampled_from([0, 0, 0.001, 0.25, 1, 2, 5, 7.5, 20, 30, 60, 200])
TRAFFIC = st.lists(st.tuples(GAPS, st.integers(1, 5)), min_size=1, max_size=60)
SHAPES = st.sampled_from(
    [
        {"rate": "1/minute"},
        {"rate": "1/7.5s"},
        {"rate": "1/minute", "burst": 3},
        {"rate": "1/second; 1/minute; 1/hour"},
        {"rate": "1/minute", "window": "calendar"},
        {"rate": "1/second; 1/minute", "window": "calendar", "timezone": "Asia/Kolkata"},
        {"rate": "1/minute", "ban": "1m"},
    ]
)


def each_one_lower(rate):
    rates = rate.split("; ")
    for at, text in enumerate(rates):
        count, period = text.split("/")
        yield "; ".join([*rates[:at], f"{int(count) - 1}/{period}", *rates[at + 1 :]])


@settings(max_examples=settings().max_examples // 2)
@given(TRAFFIC, SHAPES, st.sampled_from([1, 1, 2, 0.3, 0]), st.sampled_from([100, 80, 50]))
def test_lowest_rate_spares_the_clients_and_one_less_does_not(replay, traffic, shape, cost, spare):
    now, lines = 0, []
    for gap, client in traffic:
        lines.append(as_json(now := now + gap, f"10.0.0.{client}"))

    def result(**changes):
        rules = rule(**shape | changes, cost=cost)
        return replay(rules, lines, options=["--spare", spare])["rules"]["r"]

    def spares(rate):
        its = result(rate=rate)
        return 100 * (its["clients"] - its["clients_refused"]) >= spare * its["clients"]

    if (lowest := result()["lowest_rate"]["rate"]) is None:
        assert "burst" in shape
        assert not spares("1000/millisecond")
    else:
        assert spares(lowest)
        assert not any(map(spares, each_one_lower(lowest)))


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=200), st.sampled_from([None, 4]))
def test_demand_is_the_least_count_that_the_gate_admits(gaps, burst):
    demand, now = RollingDemand(10 * 10**9, 1, burst), 0
    gaps = [gap + bool(burst) for gap in gaps]
    state = demand.start(gaps[0] * 1000)
    for number, gap in enumerate(gaps, 1):
        demand.add(state, now := now + gap * 1000, number)

    def admits(count):
        clock = FakeClock()
        with closing(Guard("g", [Rule("r", rate=f"{count}/10s", burst=burst)], clock=clock,
                           max_keys=1)) as guard:  # fmt: skip
            buckets = guard.buckets("r")
            return all(clock.advance(f"{gap}ms") or buckets.allow(ANN) for gap in gaps)

    assert admits(state[0])
    assert not admits(state[0] - 1)


def test_state_of_a_busy_client_stays_small():
    demand, chance, now, longest = RollingDemand(3600 * 10**9, 1, None), random.Random(1), 0, 0
    state = demand.start(0)
    for number in range(1, 30_000):
        demand.add(state, now, number)
        now, longest = now + round(chance.expovariate(1e-6)), max(longest, len(state))
    assert longest < 50


@pytest.mark.parametrize(("others", "rate"), [(997, "9/minute"), (998, "4/minute")])
def test_one_client_in_a_thousand_may_be_refused(replay, others, rate):
    lines = [combined(client=f"10.0.{n // 250}.{n % 250}") for n in range(others)]
    lines += [combined()] * 9 + [combined(client="10.9.9.9")] * 4
    assert replay(rule(), lines)["rules"]["r"]["lowest_rate"]["rate"] == rate


def test_burst_that_no_rate_makes_up_for_is_named(run):
    result = run(rule(burst=2), [combined()] * 3)
    assert "none with burst 2" in result.out
    assert "whole seconds" in result.out


def test_rule_that_matches_nothing_has_no_lowest_rate(replay):
    its = replay(rule(path="/a"), [combined()])["rules"]["r"]
    assert (its["requests"], its["lowest_rate"]) == (0, None)


@pytest.mark.parametrize(("count", "lowest"), [(1021, 1021), (1031, 1032), (1200, 1200)])
def test_lowest_rate_allows_for_the_gates_rounding(replay, count, lowest):
    """These requests take every token. The gate cannot divide a minute by 1,031 exactly."""
    lines = [combined(0)] * count + [combined(60)] * count
    results = [
        replay(rule(rate=f"{it}/minute"), lines)["rules"]["r"] for it in (lowest, lowest - 1)
    ]
    assert [its["refused"] > 0 for its in results] == [False, True]
    assert results[0]["lowest_rate"]["rate"] == f"{lowest}/minute"
