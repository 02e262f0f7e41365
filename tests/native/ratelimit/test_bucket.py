"""The compiled bucket against the model."""

import math
from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from pyguard import Guard
from pyguard.testing import FakeClock
from tests.native.ratelimit.model import Bucket

SECOND = 10**9
YEAR = 365 * 86400 * SECOND
PERIODS = [1, 7, 60, 3600, 86400, 30 * 86400]  # seconds
LOSS = Fraction(1, 10_000)


def up_to(most):
    """Whole numbers from 1, of every order of magnitude."""
    tops = st.integers(0, len(str(most))).map(lambda digits: min(most, 10**digits))
    return tops.flatmap(lambda top: st.just(top) | st.integers(max(1, top // 10), top))


@st.composite
def shapes(draw, periods=PERIODS):
    """Count, period and burst: from 1 a month to 10 million a second."""
    seconds = draw(st.sampled_from(periods))
    count = draw(up_to(10**7 * seconds))
    most = min(10**12, 49 * YEAR * count // (seconds * SECOND))
    return count, seconds * SECOND, draw(st.just(count) | up_to(most))


def text(count, period, _burst=None):
    return f"{count}/{period // SECOND}s"


def advance(clock, nanoseconds):
    seconds, rest = divmod(nanoseconds, SECOND)  # one float would not hold both
    clock.advance(seconds)
    clock.advance(rest / SECOND)


def limiter_on_its_own_clock(count, period, burst):
    clock = FakeClock()
    guard = Guard("model", clock=clock, max_keys=10)
    return guard, guard.limiter("l", text(count, period), burst), clock


class AgainstTheModel(RuleBasedStateMachine):
    """The limiter stays between exact buckets and ones that lose 0.01%, all charged alike."""

    guard = None

    @initialize(
        limits=st.lists(shapes(), min_size=1, max_size=1)
        | st.lists(shapes(), min_size=2, max_size=3, unique_by=lambda shape: shape[1])
    )
    def start(self, limits):
        burst = limits[0][2] if len(limits) == 1 else None
        self.clock, self.time_left = FakeClock(), 300 * YEAR
        self.guard = Guard("model", clock=self.clock, max_keys=10)
        self.limiter = self.guard.limiter("l", ";".join(text(*each) for each in limits), burst)
        self.exact = [Bucket(count, period, burst or count) for count, period, _ in limits]
        self.lossy = [Bucket(n * (1 - LOSS), period, burst or n) for n, period, _ in limits]
        self.burst = min(bucket.burst for bucket in self.exact)

    def teardown(self):
        if self.guard:
            self.guard.close()

    def pass_time(self, time):
        if time > self.time_left:
            return False
        self.time_left -= time
        advance(self.clock, time)
        for bucket in self.exact + self.lossy:
            bucket.advance(time)
        return True

    def spend(self, cost):
        padded = cost if cost.denominator == 1 else cost + LOSS
        foreseen = self.limiter.peek(cost=float(cost))
        decision = self.limiter.check(cost=float(cost))
        assert (foreseen.allowed, foreseen.retry_after) == (decision.allowed, decision.retry_after)
        if decision:
            assert all(bucket.has(cost) for bucket in self.exact)
            for exact, lossy in zip(self.exact, self.lossy, strict=True):
                exact.take(cost)
                lossy.take(padded)
        elif cost > self.burst:
            assert decision.retry_after is None
        else:
            assert not all(bucket.has(padded) for bucket in self.lossy)
            self.assert_between(decision.retry_after, lambda _: cost, lambda _: padded)
        return decision

    def assert_between(self, seconds, exact_goal, lossy_goal):
        least = max(bucket.time_until(exact_goal(bucket)) for bucket in self.exact)
        most = max(bucket.time_until(lossy_goal(bucket)) for bucket in self.lossy)
        assert least * (1 - 1e-15) <= seconds * SECOND <= math.ceil(most) * (1 + 1e-15)

    @rule(time=up_to(100 * YEAR))
    def idle(self, time):
        self.pass_time(time)

    @rule(tokens=st.fractions(0, 3, max_denominator=10))
    def idle_for_a_few_tokens(self, tokens):
        self.pass_time(int(tokens / self.exact[0].rate))

    @rule(cost=up_to(10**15) | st.integers(1, 3 * 10**6).map(lambda n: Fraction(n, 10**6)))
    def spend_some(self, cost):
        self.spend(cost)

    @rule(more=st.integers(0, 1))
    def spend_what_remains(self, more):
        if cost := self.limiter.peek().remaining + more:
            assert self.spend(cost).allowed == (not more)

    @rule(cost=up_to(10**6))
    def spend_after_waiting_as_told(self, cost):
        wait = self.spend(cost).retry_after
        if wait and self.pass_time(round(Fraction(wait) * SECOND + int(math.ulp(wait) * SECOND))):
            assert self.spend(cost)

    @rule(cost=up_to(10**15))
    def refund(self, cost):
        self.limiter.refund(cost=cost)
        for bucket in self.exact + self.lossy:
            bucket.give(cost)

    @rule()
    def reset(self):
        self.limiter.reset()
        for bucket in self.exact + self.lossy:
            bucket.tokens = bucket.burst

    @invariant()
    def reports_what_it_holds(self):
        decision = self.limiter.peek()
        assert decision.remaining <= min(bucket.tokens for bucket in self.exact)
        assert decision.remaining >= min(math.floor(bucket.tokens) for bucket in self.lossy)
        self.assert_between(decision.reset_after, lambda b: b.burst, lambda b: b.burst)


TestAgainstTheModel = AgainstTheModel.TestCase


@given(shapes(), st.integers(1, 1000))
@example((9_999_991, SECOND, 0), 1)
@example((3_000_000, SECOND, 0), 1)
def test_rounding_does_not_add_up(shape, hundredths):
    count, period, _ = shape
    step = min(YEAR // 10, period * hundredths // (100 * count) + 1)
    guard, limiter, clock = limiter_on_its_own_clock(count, period, 20)
    with guard:
        assert limiter.allow(cost=20)
        admitted = 0
        for _ in range(2000):
            advance(clock, step)
            admitted += sum(1 for _ in iter(limiter.allow, False))
    due = Fraction(2000 * step * count, period)
    assert math.floor(due * (1 - LOSS)) <= admitted <= due


@pytest.mark.parametrize("rate", ["1/month", "7/minute", "1024/s", "3000000/s", "10000000/s"])
@pytest.mark.parametrize("parts", [2, 8, 10, 100])
def test_parts_of_a_token_add_up_to_it(make_guard, rate, parts):
    limiter = make_guard().limiter("l", rate, burst=3)
    assert sum(limiter.allow(cost=1 / parts) for _ in range(4 * parts)) == 3 * parts


def test_tiny_cost_is_not_rounded_down(make_guard):
    limiter = make_guard().limiter("l", "1/day")
    assert limiter.allow(cost=0.9999)
    assert sum(limiter.allow(cost=1.4e-6) for _ in range(200)) == 71


@given(shapes(), st.floats(0, 1))
def test_refund_undoes_its_charge_exactly(shape, share):
    guard, limiter, _ = limiter_on_its_own_clock(*shape)
    with guard:
        assert limiter.allow(cost=shape[2] * share)
        limiter.refund(cost=shape[2] * share)
        assert limiter.peek().reset_after == 0
