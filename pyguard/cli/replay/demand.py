"""Finds, in one pass, the lowest count of a rate that would refuse none of a client's requests.

A client's *state* under a rate is a list, which starts with that count so far. Each request is
counted, even one that the replay refused.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import tzinfo
from fractions import Fraction
from typing import Any

from pyguard._native.ratelimit.rate import MAX_WAIT
from pyguard.cli.replay.times import SECOND
from pyguard.config.calendars import window_at

State = list[Any]


class Demand(ABC):
    """What a rate and a cost ask of a client. A count of 0 refuses all, so the least is 1."""

    def __init__(self, period: int, cost: float) -> None:
        """``period`` is in nanoseconds. The gate counts a cost to a billionth of a token."""
        self.period = period
        self._cost, self._token = Fraction(round(cost * 10**9), 10**9).as_integer_ratio()

    @abstractmethod
    def start(self, now: int) -> State: ...

    @abstractmethod
    def add(self, state: State, now: int, number: int) -> None:
        """Count a client's request, given its time in microseconds and its number from 1."""


class CalendarDemand(Demand):
    """The state goes on with the end of the client's last window, and its requests in that."""

    def __init__(self, period: int, cost: float, zone: tzinfo) -> None:
        super().__init__(period, cost)
        self._zone, self._end = zone, 0

    def start(self, now: int) -> State:
        return [1, 0, 0]

    def add(self, state: State, now: int, number: int) -> None:
        if now >= self._end:
            self._end = window_at(self.period, self._zone, now // SECOND)[1] * SECOND
        requests = state[2] + 1 if state[1] == self._end else 1
        state[:] = max(state[0], -(-requests * self._cost // self._token)), self._end, requests


class RollingDemand(Demand):
    """A bucket refuses nothing if each run of requests costs at most burst + rate * its span.

    So each request is a point: its time, and how many came before it. Of the runs that end now,
    the hardest to pay for starts on the points' lower convex hull, where the hull's slope passes
    the rate. The count only rises, so earlier points are dropped. The state goes on with the rest.
    """

    def __init__(self, period: int, cost: float, burst: int | None) -> None:
        super().__init__(period, cost)
        self._burst = burst  # with None, the burst is the count

    def start(self, now: int) -> State:
        return [1, now, 0]

    def add(self, state: State, now: int, number: int) -> None:
        count = state[0]
        if count == math.inf:
            return
        if now > state[-2]:
            _extend_hull(state, now, number - 1)
        # Amounts are in parts of a token, times nanoseconds.
        price, token = self._cost * self.period, self._token
        while True:
            refill = count * token * 1000
            while len(state) > 3 and (state[4] - state[2]) * price < (state[3] - state[1]) * refill:
                del state[1:3]
            owed, span = (number - state[2]) * price, (now - state[1]) * 1000
            if self._burst is None:
                span += self.period
            else:
                owed -= self._burst * token * self.period
            left = count * token * span - owed
            if left > 0 or (left == 0 and not (span and self._is_rounded(count, now > state[1]))):
                return
            if not span:  # more than the burst at one instant
                state[0] = math.inf
                return
            count = state[0] = max(count + 1, -(-owed // (token * span)))

    def _is_rounded(self, count: int, has_refilled: bool) -> bool:
        """Whether the gate would refuse a run that takes the very last token.

        It rounds a price up if no tick divides it: see ``_native/ratelimit/rate.pyx``.
        """
        if not has_refilled and self._token == 1:
            return False
        fill = self.period * (self._burst or count) // count
        ticks = Fraction(self.period, count * self._token).denominator
        return ticks > min(1024, 2**62 // (fill + MAX_WAIT))


def _extend_hull(state: State, time: int, before: int) -> None:
    while len(state) > 3:
        first_time, first, last_time, last = state[-4:]
        if (last - first) * (time - last_time) < (before - last) * (last_time - first_time):
            break
        del state[-2:]
    state += time, before


def lowest_counts(needs: Sequence[Sequence[float]], may_refuse: int) -> list[float]:
    """Return a count for each rate, so that at most ``may_refuse`` clients need more of any.

    ``needs`` has each client's counts. None of the results could be lower while the others stay.
    """
    rates = range(len(needs[0]))

    def lowest(rate: int, clients: Sequence[Sequence[float]], allowed: int) -> float:
        return sorted(each[rate] for each in clients)[-1 - allowed]

    counts = [lowest(rate, needs, may_refuse // len(rates)) for rate in rates]
    for rate in rates if len(rates) > 1 else ():  # each may now use what the others have left
        others = [other for other in rates if other != rate]
        spared = [each for each in needs if all(each[other] <= counts[other] for other in others)]
        counts[rate] = lowest(rate, spared, may_refuse - (len(needs) - len(spared)))
    return counts
