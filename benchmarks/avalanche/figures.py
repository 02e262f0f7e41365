"""The arithmetic that turns outcomes into figures. Shares are percentages."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .apps.common import MAX_WAIT
from .stage import PYGUARD
from .traffic import TIMED_OUT, Outcome


class Figure(NamedTuple):
    """A value for each contender. The target is pyguard's."""

    name: str
    values: dict[str, float]
    unit: str = "%"
    least: float = -math.inf
    most: float = math.inf
    note: str = ""

    @property
    def is_met(self) -> bool:
        return self.least <= self.values.get(PYGUARD, self.least) <= self.most


def good_rate(outcomes: Iterable[Outcome], since: float, until: float) -> float:
    """Good answers a second, by when they came."""
    return sum(each.is_good and since <= each.ended < until for each in outcomes) / (until - since)


def good_share(outcomes: Iterable[Outcome]) -> float:
    return 100 * statistics.fmean(each.is_good for each in outcomes)


def share(flags: Sequence[bool]) -> float:
    """Not a number if there are none, which meets no target."""
    return 100 * statistics.fmean(flags) if flags else math.nan


def count_shed(outcomes: Iterable[Outcome]) -> int:
    return sum(each.status in (429, 503) for each in outcomes)


def count_waited(outcomes: Iterable[Outcome]) -> int:
    """How many handlers began over ``max_wait`` after their request had been sent in full."""
    return sum(
        float(each.body) - each.sent > MAX_WAIT if each.status == 200 else each.status == TIMED_OUT
        for each in outcomes
    )


def excess_shed(pairs: Sequence[tuple[Sequence[Outcome], Sequence[Outcome]]]) -> float:
    """The share shed beyond those that waited too long, over pairs of a bare and a guarded run.

    A pair that shed fewer does not make up for another.
    """
    excess = sum(max(0, count_shed(guarded) - count_waited(bare)) for bare, guarded in pairs)
    return 100 * excess / sum(len(guarded) for _, guarded in pairs)


def p99(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[int(0.99 * len(ordered))] if ordered else math.nan


def clearing_rate(outcomes: Iterable[Outcome], clients: int, until: float) -> float:
    """Answers a second to clients that each ask again at once, up to ``until``.

    Answers come in bunches, so it times whole rounds of the clients, from the end of the first.
    """
    ends = sorted(each.ended for each in outcomes if each.is_good and each.ended < until)
    rounds = ends[clients - 1 :: clients]
    if len(rounds) < 2:
        raise ValueError(f"{len(ends)} good answers are too few to measure a capacity")
    return clients * (len(rounds) - 1) / (rounds[-1] - rounds[0])


def recovery(outcomes: Iterable[Outcome], end: float, until: float) -> float:
    """Seconds from ``end`` until 95% of first attempts are good in each half second, for good."""
    halves: dict[int, list[bool]] = {}
    for each in outcomes:
        if each.arrival.turn == 0 and each.arrival.due >= end:
            halves.setdefault(int((each.arrival.due - end) * 2), []).append(each.is_good)
    bad = [half for half, good in halves.items() if statistics.fmean(good) < 0.95]
    seconds = (max(bad, default=-1) + 1) / 2
    return seconds if end + seconds < until else math.inf


def time_to_rate(outcomes: Sequence[Outcome], rate: float, until: int) -> float:
    """The half second from which any second has ``rate`` good answers, up to ``until``."""
    starts = [half / 2 for half in range(2 * until - 1)]
    bad = [start for start in starts if good_rate(outcomes, start, start + 1) < rate]
    return math.inf if starts[-1] in bad else max(bad, default=-0.5) + 0.5
