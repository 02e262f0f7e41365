"""From samples to the host's scale, and from that to adaptive rules."""

import math
from itertools import cycle

import pytest

from pyguard import Overload, Rule
from pyguard._native.overload.scaling import write_load
from pyguard._overload.scaler import Scaler
from tests.redis.hosts import connect, state
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until

OFF = Overload(None)


@pytest.fixture
def by_hand(monkeypatch):
    """No worker is elected, so the test alone sets the scale."""
    monkeypatch.setattr("pyguard._runtime.background.Background.start", lambda self: None)


def hold(guard, capacity, refill):
    write_load(guard._parts.attachment.host, capacity, refill, 0, 0)


@pytest.fixture
def scales(make_guard, clock, by_hand):
    """The scale after each second of samples, which come four a second."""
    guard = make_guard(overload=OFF)

    def run(sampler, seconds):
        scaler, found = Scaler(guard._parts.attachment, OFF, sampler, lambda: True), []
        for _ in range(4 * seconds):
            clock.advance(0.25)
            scaler.tick()
            found.append(guard.scale)
        return found[3::4]

    return run


@pytest.mark.parametrize(
    "samples",
    [
        [(0, 0)],
        [(math.nan, math.nan)],
        [(-1, -math.inf)],
        [None],
        [(None, None)],
        ["junk"],
        [("high", "high")],
        *([(0, 0)] * before + [(1, 1)] + [(0, 0)] * 20 for before in range(5)),
    ],
)
def test_odd_samples_and_lone_spikes_shed_nothing(scales, samples):
    assert scales(cycle(samples).__next__, 5) == [1] * 5


def test_sampler_that_raises_is_logged_once_and_sheds_nothing(scales, caplog):
    assert scales(lambda: 1 / 0, 3) == [1] * 3
    assert caplog.text.count("sampler raised ZeroDivisionError") == 1


def test_scale_falls_each_second_and_the_next_worker_carries_on(scales):
    assert scales(lambda: (0.9, 0), 2) == pytest.approx([0.8, 0.64])
    assert scales(lambda: (0.9, 0), 20)[::19] == pytest.approx([0.512, 0.1])
    recovery = scales(lambda: (0.3, 0), 30)
    assert recovery == sorted(recovery)
    assert recovery[5] < 0.5
    assert recovery[-1] == 1


def test_guard_follows_its_own_sampler(make_guard, caplog):
    guard = make_guard(overload=Overload(None, sampler=lambda: (0.9, 0.25)), clock=None)
    wait_until(lambda: guard.scale < 0.8)
    found = guard.stats()["overload"]
    assert (found["cpu"], found["memory"]) == (0.9, 0.25)
    assert "scaled down" not in caplog.text
    guard.publish('[[rules]]\nname = "a"\nrate = "1/second"\nadaptive = true')
    wait_until(lambda: "adaptive rules are scaled down" in caplog.text)


@pytest.mark.usefixtures("by_hand")
class TestScaledRules:
    def test_refusal_is_a_503_that_costs_no_quota(self, serve):
        client = serve(Rule("a", rate="10/day", adaptive=True), overload=OFF)
        hold(client.guard, 0.3, 0.3)
        assert client.statuses(20) == [200] * 3 + [503] * 17
        assert int(client.get().headers["Retry-After"]) <= 60
        hold(client.guard, 1, 1)
        assert client.statuses(8) == [200] * 7 + [429]

    @pytest.mark.parametrize(("capacity", "at_once"), [(0.5, 50), (1, 100)], ids=["cpu", "memory"])
    def test_capacity_and_refill_are_scaled(self, serve, clock, capacity, at_once):
        client = serve(Rule("a", rate="100/second", adaptive=True), overload=OFF)
        hold(client.guard, capacity, 0.5)
        assert client.statuses(110).count(200) == at_once
        clock.advance(0.4)
        assert client.statuses(50).count(200) == 20

    def test_client_over_its_own_quota_gets_its_429(self, serve):
        client = serve(Rule("a", rate="3/day", adaptive=True), overload=OFF)
        hold(client.guard, 1, 0.94)
        assert client.statuses(5) == [200] * 3 + [429] * 2

    def test_other_rules_and_shadows_are_not_refused(self, serve):
        shadow = Rule("s", rate="10/day", adaptive=True, shadow=True)
        client = serve(Rule("a", rate="10/day"), shadow, overload=OFF)
        hold(client.guard, 0.1, 0.1)
        assert client.statuses(11) == [200] * 10 + [429]

    def test_another_rules_refusal_spends_none_of_the_scaled_bucket(self, serve):
        closed = Rule("closed", path="/closed", rate="0/day")
        client = serve(Rule("a", rate="10/day", adaptive=True), closed, overload=OFF)
        hold(client.guard, 0.2, 0.2)
        assert client.statuses(5, "/closed") + client.statuses(3) == [429] * 5 + [200, 200, 503]

    @pytest.mark.parametrize("rate", ["2/second", "5/365 days", "1000000/second; 5/day"])
    def test_smallest_scale_still_admits_one_for_each_client(self, serve, rate):
        client = serve(Rule("a", rate=rate, adaptive=True), overload=OFF)
        hold(client.guard, 0.001, 0.001)
        assert client.statuses(2) == [200, 503]
        assert client.get(peer="203.0.113.2").status == 200

    @pytest.mark.parametrize(("key", "scaled"), [("global", 10), ("ip", 20)])
    def test_in_a_fleet_only_the_loaded_host_is_scaled(
        self, make_guard, redis_server, tmp_path, key, scaled
    ):
        rule = Rule("a", rate="40/day", key=key, adaptive=True)
        options = {"overload": OFF, "redis": redis_server.url, "redis_timeout": 20, "clock": None}
        loaded, idle = (make_guard(rule, state_dir=tmp_path / name, **options) for name in "ab")
        connect(loaded, idle)
        wait_until(lambda: state(loaded)["hosts"] == 2)
        hold(loaded, 0.5, 0.5)
        assert WSGIClient(loaded).statuses(30) == [200] * scaled + [503] * (30 - scaled)
        assert WSGIClient(idle).statuses(40) == [200] * (40 - scaled) + [429] * scaled
