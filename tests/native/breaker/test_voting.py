"""The voting rule, on real breakers, with a relay in place of ZooKeeper."""

import random
from contextlib import ExitStack, contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import BreakerOpen, Guard
from pyguard.testing import FakeClock

MIN_CALLS = 8
RECOVERY = 5  # the default


class Host:
    def __init__(self, guard, settings):
        self.guard = guard
        self.control = guard._parts.publisher.control
        self.breaker = guard.breaker("engine", **{"min_calls": MIN_CALLS, **settings})
        self.place = self.control.breakers()["engine"]
        self.refused = 0

    @property
    def state(self):
        return self.breaker.state

    @property
    def is_voting(self):
        return self.control.is_voting(self.place, self.guard._parts.attachment.now())

    def call(self, *, fails=False, times=1):
        """How many of them were let through."""
        before = self.refused
        for _ in range(times):
            self.refused += 1
            with suppress(BreakerOpen), self.breaker.permit() as permit:
                self.refused -= 1
                if fails:
                    permit.fail()
        return times - (self.refused - before)


class Fleet(list):
    """A host that is left out of a ``send`` or a ``hear`` is late with it."""

    def __init__(self, stack, settings):
        self.clock = FakeClock()
        self.votes = set()
        self._stack, self._settings = stack, settings

    def join(self):
        guard = self._stack.enter_context(Guard("api", clock=self.clock, max_keys=1))
        self.append(Host(guard, self._settings))
        return self[-1]

    def kill(self, host):
        self.remove(host)
        self.votes.discard(host)

    def send(self, host):
        (self.votes.add if host.is_voting else self.votes.discard)(host)

    def hear(self, host):
        host.control.report_hosts(len(self))
        host.control.report_votes(host.place, len(self.votes - {host}))
        host.control.set_connected(True)
        return host.state

    def relay(self):
        for host in self:
            self.send(host)
        return [self.hear(host) for host in self]

    def trip(self, *numbers):
        for number in numbers:
            self[number].call(fails=True, times=MIN_CALLS)
        return self.relay()

    def run(self, seconds, fails=lambda host: False, busy=None):
        """Four calls a second on each busy host."""
        for _ in range(seconds * 4):
            self.clock.advance(0.25)
            for host in self if busy is None else busy:
                host.call(fails=fails(host))
            states = self.relay()
        return states


@contextmanager
def fleet_of(size, **settings):
    with ExitStack() as stack:
        fleet = Fleet(stack, settings)
        for _ in range(size):
            fleet.join()
        fleet.relay()
        yield fleet


@pytest.fixture
def fleet():
    with fleet_of(5) as fleet:
        yield fleet


def test_each_host_needs_less_evidence_than_the_first(fleet):
    made = []
    for host in fleet:
        made.append(host.call(fails=True, times=50))
        fleet.relay()
    assert made == [MIN_CALLS, MIN_CALLS // 2, MIN_CALLS // 2, 0, 0]
    assert fleet.votes == set(fleet[:3])


def test_alert_needs_failures_in_a_row(fleet):
    fleet.trip(0)
    for _ in range(5):
        fleet[1].call(times=MIN_CALLS)
        fleet[1].call(fails=True, times=MIN_CALLS // 2 - 1)
    assert (fleet[1].state, fleet[1].refused) == ("closed", 0)


@pytest.mark.parametrize(
    ("size", "quorum", "needed"),
    [(3, None, 2), (4, None, 3), (5, None, 3), (6, None, 4), (5, 1, 1), (5, 4, 4)],
)
def test_quorum_opens_the_rest(size, quorum, needed):
    with fleet_of(size, quorum=quorum) as fleet:
        assert fleet.trip(*range(needed - 1))[-1] == "closed"
        assert fleet.trip(needed - 1) == ["open"] * size


def test_one_of_two_hosts_is_no_quorum():
    with fleet_of(2) as fleet:
        assert fleet.trip(0) == ["open", "closed"]


def test_host_that_joins_follows(fleet):
    fleet.trip(0, 1, 2, 3)
    assert fleet.hear(fleet.join()) == "open"


def test_vote_lasts_through_failed_probes_and_goes_on_closing(fleet):
    fleet.trip(0)
    for _ in range(10 * RECOVERY):
        fleet.run(1, lambda _: True, busy=fleet[:1])
        assert fleet.votes == {fleet[0]}
    assert fleet.run(RECOVERY + 1) == ["closed"] * 5
    assert not fleet.votes


def test_vote_expires_with_no_new_failure_and_returns_with_one(fleet):
    fleet.trip(0)
    fleet.clock.advance(3 * RECOVERY - 0.001)
    assert fleet[0].is_voting
    fleet.clock.advance(0.001)
    assert not fleet[0].is_voting
    fleet[0].call(fails=True)
    assert fleet[0].is_voting


def test_follower_probes_as_soon_as_a_voter_dies(fleet):
    fleet.trip(0, 1, 2)
    fleet.kill(fleet[0])
    assert fleet.relay() == ["open", "open", "half_open", "half_open"]


def test_follower_probes_when_disconnected(fleet):
    fleet.trip(0, 1, 2)
    fleet[4].control.set_connected(False)
    assert fleet[4].state == "half_open"


def test_old_votes_are_no_alert_when_disconnected(fleet):
    fleet.trip(0)
    fleet[1].control.set_connected(False)
    assert fleet[1].call(fails=True, times=50) == MIN_CALLS


def test_follower_does_not_vote_even_when_its_probes_fail(fleet):
    fleet.trip(0, 1, 2)
    fleet.run(4 * RECOVERY, lambda _: True)
    assert fleet.votes == set(fleet[:3])
    assert "closed" not in fleet.relay()


def test_healthy_host_follows_a_failing_zone_once(fleet):
    fleet.trip(0, 1, 2)
    fleet.run(20 * RECOVERY, lambda host: host in fleet[:3])
    assert fleet.votes == set(fleet[:3])
    assert [(host.state, host.refused) for host in fleet[3:]] == [("closed", 4 * RECOVERY - 1)] * 2


def test_overruled_votes_count_again_in_the_next_outage(fleet):
    fleet.trip(0, 1, 2)
    fleet.run(2 * RECOVERY, lambda host: host in fleet[:3])
    assert fleet.run(RECOVERY + 1) == ["closed"] * 5
    assert fleet.trip(0, 1, 2) == ["open"] * 5


def test_forced_host_neither_votes_nor_follows(fleet):
    fleet.trip(0)
    fleet[0].breaker.force("open")
    fleet[4].breaker.force("closed")
    assert fleet.trip(1, 2, 3)[4] == "closed"
    assert fleet.votes == set(fleet[1:4])
    fleet[4].breaker.force(None)
    assert fleet.relay()[4] == "closed"


def test_one_failing_host_and_ordinary_errors_refuse_nothing_elsewhere():
    chance = random.Random(1)
    with ExitStack() as stack:
        fleet = Fleet(stack, {"min_calls": 20})
        sick, *others = [fleet.join() for _ in range(5)]
        fleet.run(600, lambda host: host is sick or chance.random() < 0.1)
        assert fleet.votes == {sick}
        assert [host.refused for host in others] == [0] * 4


histories = st.lists(
    st.tuples(
        st.sampled_from(["fail", "fail", "work", "wait", "send", "hear", "relay", "cut", "reboot"]),
        st.integers(0, 5),
        st.integers(1, 2 * MIN_CALLS),
    ),
    min_size=10,
    max_size=80,
)
sizes, quorums = st.integers(2, 6), st.none() | st.integers(1, 3)


def live_through(fleet, history, can_fail=lambda number: True):
    for event, number, amount in history:
        number %= len(fleet)
        host = fleet[number]
        match event:
            case "fail" | "work":
                host.call(fails=event == "fail" and can_fail(number), times=amount)
            case "wait":
                fleet.clock.advance(amount / 2)
            case "send":
                fleet.send(host)
            case "hear":
                fleet.hear(host)
            case "relay":
                fleet.relay()
            case "cut":  # its session expires
                fleet.votes.discard(host)
                host.control.set_connected(False)
            case "reboot":
                fleet.kill(host)
                fleet.join()
                fleet.insert(number, fleet.pop())


@given(sizes, quorums, histories)
def test_healthy_dependency_ends_closed_everywhere(size, quorum, history):
    with fleet_of(size, quorum=quorum) as fleet:
        live_through(fleet, history)
        fleet.relay()
        assert fleet.run(RECOVERY + 1) == ["closed"] * size
        assert not fleet.votes


@given(sizes, quorums, histories, st.sets(st.integers(0, 5)))
def test_idle_hosts_keep_nobody_open(size, quorum, history, idle):
    with fleet_of(size, quorum=quorum) as fleet:
        live_through(fleet, history)
        fleet.relay()
        busy = [host for number, host in enumerate(fleet) if number not in idle]
        fleet.run(RECOVERY + 1, busy=busy)
        refused = [host.refused for host in busy]
        assert "open" not in fleet.run(2 * RECOVERY, busy=busy)
        assert [host.refused for host in busy] == refused
        assert not fleet.votes


@given(sizes, quorums, histories, st.integers(1, 5))
def test_failing_hosts_keep_no_healthy_one_open(size, quorum, history, count):
    with fleet_of(size, quorum=quorum) as fleet:
        live_through(fleet, history)
        sick, healthy = fleet[: min(count, size - 1)], fleet[min(count, size - 1) :]
        fleet.run(4 * RECOVERY, sick.__contains__)
        refused = [host.refused for host in healthy]
        fleet.run(4 * RECOVERY, sick.__contains__)
        assert [host.refused for host in healthy] == refused


@given(sizes, histories)
def test_one_failing_host_takes_nobody_down(size, history):
    with fleet_of(size) as fleet:
        live_through(fleet, history, can_fail=lambda number: number == 0)
        assert fleet.relay()[1:] == ["closed"] * (size - 1)
        assert not any(host.refused for host in fleet[1:])
