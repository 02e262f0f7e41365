"""A breaker that remembers every result and works everything out afresh. Times are milliseconds."""

from dataclasses import dataclass
from fractions import Fraction

SECOND = 1000
STRETCH = 600 * SECOND
HUNG_AFTER = 30 * SECOND
SILENT_AFTER = 10 * SECOND


@dataclass(eq=False)
class Call:
    start: int
    deadline: int | None
    is_probe: bool
    state_number: int
    heard: int | None = None  # when it last gave a part of its answer
    was_given_up: bool = False
    passed_early: bool = False


@dataclass
class Usual:
    """A moving average of the time that successes take."""

    microseconds: int = 0

    def learn(self, took, was_overdue=False):
        old, new = self.microseconds, min(max(took * 1000, 1), 2**32 - 1)
        if old:
            new = max(old, new // 2) if was_overdue else (7 * old + min(new, 9 * old)) // 8
        self.microseconds = new

    @property
    def too_long(self):
        return Fraction(4 * self.microseconds, 1000)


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
    consecutive_failures: int | None

    def __post_init__(self):
        self.now = 0
        self.state = "closed"
        self.changes = []
        self.in_flight = []
        self.awaited = []  # the calls that this state admitted, and has no result for
        self.results = []  # (time, failed), in this state
        self.since = self.state_number = 0
        self.to_answer, self.to_end = Usual(), Usual()
        self.slowest = self.slowest_until = 0

    @property
    def longest_wait(self):
        return max(HUNG_AFTER, self.to_answer.too_long)

    @property
    def is_silent(self):
        # The window moves in tenths, so a success is remembered for up to one of them longer.
        last = self.now - SILENT_AFTER - self.window // 10
        return all(failed or time <= last for time, failed in self.results)

    def advance(self, time):
        self.now += time
        if self.state == "open" and self.now >= self.since + self.recovery:
            self._move("half_open")
        if self.now >= self.slowest_until:
            self.slowest = 0
        is_silent = self.is_silent
        for call in list(self.awaited):
            if call.deadline is not None:
                is_lost = self.now >= call.deadline
            else:
                is_lost = self.now - call.start >= self.longest_wait and call.heard is None
                is_lost = is_lost and is_silent and self.to_answer.microseconds > 0
            if is_lost:
                call.was_given_up = True
                self._record(call, "failure")

    def admit(self):
        """A call, or the name of the refusal."""
        probing = self.state == "half_open"
        if self.state == "open" or (probing and len(self.awaited) >= self.probes):
            return "BreakerOpen"
        if self.concurrency and len(self.in_flight) >= self.concurrency:
            return "Overloaded"
        allowed = self.slow or (self.longest_wait if probing else None)
        call = Call(self.now, allowed and self.now + allowed, probing, self.state_number)
        self.in_flight.append(call)
        self.awaited.append(call)
        return call

    def answer(self, call):
        if call.heard is None:
            self._learn_answer(call)
            if call.is_probe:
                call.passed_early = self.now < call.deadline
                self._record(call, "success")
        elif call.deadline is None and self.now - call.start >= HUNG_AFTER:
            call.passed_early |= not call.was_given_up
            self._record(call, "success")
        call.heard = self.now

    def finish(self, call, outcome):
        self.in_flight.remove(call)
        if outcome == "success":
            if call.heard is None:
                self._learn_answer(call)
            self.to_end.learn(self.now - call.start)
        elif outcome in ("cancelled", "abandoned"):
            outcome = self._cut_short(call, outcome)
        if call.passed_early and outcome == "failure":
            changes = self.state_number - call.state_number
            if changes == 0:
                self.awaited.append(call)
            elif changes == 1 and self.state == "closed" and self.now < (call.deadline or 0):
                self._move("open")
        self._record(call, outcome)

    def reset(self):
        self._move("closed")

    def _learn_answer(self, call):
        took = self.now - call.start
        if 2 * took >= self.slowest:
            most = 8 * max(self.slowest, Fraction(self.to_answer.microseconds, 1000))
            self.slowest = max(self.slowest, min(took, most))
            self.slowest_until = self.now + STRETCH
        self.to_answer.learn(took, took >= HUNG_AFTER and (call.is_probe or call.was_given_up))

    def _cut_short(self, call, outcome):
        waited = self.now - (call.start if call.heard is None else call.heard)
        is_excused = waited < self.slowest and self.state == "closed" and not self.is_silent
        if outcome == "abandoned" or is_excused:
            return "neither" if call.heard is None else "success"
        if call.heard is None:
            return "failure" if waited >= self.to_answer.too_long else "neither"
        if not self.to_end.microseconds:
            return "success"
        too_long = max(self.to_answer.too_long, self.to_end.too_long, 4 * (call.heard - call.start))
        return "failure" if waited >= too_long else "success"

    def _record(self, call, outcome):
        if call not in self.awaited:
            return
        self.awaited.remove(call)
        if outcome == "neither":
            return
        self.results.append((self.now, outcome == "failure"))
        if self.state == "closed":
            if self._has_seen_enough():
                self._move("open")
        elif outcome == "failure":
            self._move("open")
        elif len(self.results) >= self.successes:
            self._move("closed")

    def _has_seen_enough(self):
        if count := self.consecutive_failures:
            return [failed for _, failed in self.results[-count:]] == [True] * count
        return self._share_is_too_high() or self._streak_is_too_long()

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
        if state != self.state:
            self.changes.append((self.state, state))
        self.state_number += 1
        self.state, self.since, self.awaited, self.results = state, self.now, [], []
