"""The compiled breaker against the model."""

from asyncio import CancelledError
from fractions import Fraction

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pyguard import Guard, Refused
from pyguard.testing import FakeClock
from tests.native.breaker import model

ERRORS = {
    "failure": OSError(),
    "success": None,
    "neither": KeyError(),
    "cancelled": CancelledError(),
    "abandoned": GeneratorExit(),
}
outcomes = st.sampled_from(list(ERRORS))


class AgainstTheModel(RuleBasedStateMachine):
    """Time moves in tenths of the window and in whole seconds, which is how finely it is kept."""

    guard = None

    @initialize(
        failure_rate=st.sampled_from([Fraction(tenths, 10) for tenths in (5, 0, 3, 9, 10)]),
        min_calls=st.sampled_from([3, 1, 2, 5, 20]),
        window=st.sampled_from([10, 60, 3600]),
        recovery=st.sampled_from([5, 1, 60]),
        probes=st.integers(1, 3),
        successes=st.integers(1, 3),
        slow=st.sampled_from([None, 2, 45]),
        concurrency=st.sampled_from([None, 1, 4]),
        consecutive_failures=st.sampled_from([None, None, None, 1, 3]),
    )
    def start(self, **given):
        self.clock, self.changes, self.calls = FakeClock(), [], []
        self.clock.advance(800)  # to the start of an hour, and so of a tenth of every window
        self.guard = Guard("model", clock=self.clock, max_keys=1)
        self.breaker = self.guard.breaker(
            "b",
            **given | {"failure_rate": float(given["failure_rate"])},
            ignore=KeyError,
            on_change=lambda _, old, new: self.changes.append((old, new)),
        )
        times = {name: given[name] * 1000 for name in ("window", "recovery", "slow") if given[name]}
        self.model = model.Breaker(**given | times)

    def teardown(self):
        if self.guard:
            self.guard.close()

    @rule(tenths=st.sampled_from([1, 2, 4, 5, 9, 10, 30, 100, 599, 600, 601]))
    def wait(self, tenths):
        time = tenths * self.model.window // 10
        self.clock.advance(time / 1000)
        self.model.advance(time)
        self.agrees()

    @rule()
    def begin(self):
        expected = self.model.admit()
        try:
            permit, refusal = self.breaker.permit(), None
        except Refused as error:
            permit, refusal = None, error
        if refusal is None:
            assert isinstance(expected, model.Call)
            self.calls.append((permit, expected))
            return
        assert type(refusal).__name__ == expected
        if self.model.state == "open":
            due = self.model.since + self.model.recovery
            assert refusal.retry_after == (due - self.model.now) / 1000

    @precondition(lambda self: self.calls)
    @rule(which=st.integers(0, 10), outcome=outcomes)
    def end(self, which, outcome):
        permit, call = self.calls.pop(which % len(self.calls))
        permit.__exit__(None, ERRORS[outcome], None)
        self.model.finish(call, outcome)

    @precondition(lambda self: self.calls)
    @rule(which=st.integers(0, 10))
    def answer(self, which):
        permit, call = self.calls[which % len(self.calls)]
        permit.answered()
        self.model.answer(call)

    @rule()
    def reset(self):
        self.breaker.reset()
        self.model.reset()

    @rule(runs=st.lists(st.tuples(outcomes, st.integers(1, 12), st.booleans()), max_size=4))
    def call_many_times(self, runs):
        for outcome, times, spaced in runs:
            for _ in range(times):
                before = len(self.calls)
                self.begin()
                if len(self.calls) > before:
                    self.end(before, outcome)
                self.agrees()
                if spaced:
                    self.wait(1)

    @invariant()
    def agrees(self):
        assert self.breaker.state == self.model.state
        assert self.changes == self.model.changes


TestAgainstTheModel = AgainstTheModel.TestCase
TestAgainstTheModel.settings = settings(max_examples=max(200, settings().max_examples))
