"""A breaker that remembers every result and works everything out afresh. Times are milliseconds."""

from dataclasses import dataclass
from fractions import Fraction

SECOND = 1000
STRETCH = 600 * SECOND
PROBE_DEADLINE = 30 * SECOND


@dataclass(eq=False)
class Call:
    deadline: int | None


@dataclass
class Breaker:
    failure_rate: Fraction
    min_calls: int
    window: int
    recovery: int
    probes: int
    successes: int
    slow: int | None
    concurrency: int | None

    def __post_init__(self):
        self.now = 0
        self.state = "closed"
        self.changes = []
        self.in_flight = []
        self.awaited = []  # the calls that this state admitted, and has no result for
        self.results = []  # (time, failed), in this state
        self.since = 0

    def advance(self, time):
        self.now += time
        if self.state == "open" and self.now >= self.since + self.recovery:
            self._move("half_open")
        for call in list(self.awaited):
            if call.deadline is not None and self.now >= call.deadline:
                self._record(call, "failure")

    def admit(self):
        """A call, or the name of the refusal."""
        probing = self.state == "half_open"
        if self.state == "open" or (probing and len(self.awaited) >= self.probes):
            return "BreakerOpen"
        if self.concurrency and len(self.in_flight) >= self.concurrency:
            return "Overloaded"
        allowed = self.slow or (PROBE_DEADLINE if probing else None)
        call = Call(allowed and self.now + allowed)
        self.in_flight.append(call)
        self.awaited.append(call)
        return call

    def finish(self, call, outcome):
        self.in_flight.remove(call)
        self._record(call, outcome)

    def _record(self, call, outcome):
        if call not in self.awaited:
            return
        self.awaited.remove(call)
        if outcome == "neither":
            return
        self.results.append((self.now, outcome == "failure"))
        if self.state == "closed":
            if self._share_is_too_high() or self._streak_is_too_long():
                self._move("open")
        elif outcome == "failure":
            self._move("open")
        elif len(self.results) >= self.successes:
            self._move("closed")

    def _share_is_too_high(self):
        judged = [failed for time, failed in self.results if self.now - time < self.window]
        if len(judged) < self.min_calls:
            last = self.results[-self.min_calls :]
            judged = [failed for time, failed in last if self.now - time <= STRETCH]
        return len(judged) >= self.min_calls and sum(judged) > self.failure_rate * len(judged)

    def _streak_is_too_long(self):
        length, start = 0, self.now
        for time, failed in reversed(self.results):
            if not failed or start - time > STRETCH:
                break
            length, start = length + 1, time
        return length >= self.min_calls and self.now - start >= SECOND

    def _move(self, state):
        self.changes.append((self.state, state))
        self.state, self.since, self.awaited, self.results = state, self.now, [], []
