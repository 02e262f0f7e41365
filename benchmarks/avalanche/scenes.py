"""The scenes. Each runs the contenders, and yields figures and plots."""

import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import NamedTuple

from .apps import HANDLER, MAX_WAIT, WORKERS
from .chart import Plot
from .load import DEADLINE, Arrival, Outcome, offer, poisson
from .stage import BARE, PEER, PYGUARD, Service, serve

STEADY, SETTLE = 7, 2  # the seconds of a steady load, and those of them that are not counted


class Figure(NamedTuple):
    """The target is pyguard's."""

    name: str
    values: dict[str, float]
    unit: str = "%"
    least: float = -math.inf
    most: float = math.inf

    @property
    def is_met(self) -> bool:
        return self.least <= self.values.get(PYGUARD, self.least) <= self.most


Results = Iterator[Figure | Plot]


class Setup(NamedTuple):
    server: str
    path: str = "/work"
    rules: str = "none"
    at_once: int = WORKERS


SETUPS = {
    "sync": Setup("sync"),
    "gthread": Setup("gthread"),
    "uvicorn-cpu": Setup("uvicorn", "/burn", at_once=1),
    "uvicorn-pool": Setup("uvicorn", rules="auto"),
}


def good_rate(outcomes: Sequence[Outcome], since: float, until: float) -> float:
    """Good answers a second, by when they came."""
    good = sum(each.is_good and since <= each.due + each.took < until for each in outcomes)
    return good / (until - since)


def good_share(outcomes: Sequence[Outcome], path: str) -> float:
    return 100 * statistics.fmean(each.is_good for each in outcomes if each.path == path)


def shed_share(outcomes: Sequence[Outcome]) -> float:
    return 100 * statistics.fmean(each.status in (429, 503) for each in outcomes)


def p99(outcomes: Sequence[Outcome]) -> float:
    took = sorted(each.took for each in outcomes if each.is_good and each.due >= SETTLE)
    return 1000 * took[int(0.99 * len(took))] if took else math.nan


def recovery(outcomes: Sequence[Outcome], end: float, until: float) -> float:
    """Seconds from ``end`` until 95% of first attempts are good in each half second, for good."""
    halves: dict[int, list[bool]] = {}
    for each in outcomes:
        if each.attempt == 0 and each.due >= end:
            halves.setdefault(int((each.due - end) * 2), []).append(each.is_good)
    bad = [half for half, good in halves.items() if statistics.fmean(good) < 0.95]
    seconds = (max(bad, default=-1) + 1) / 2
    return seconds if end + seconds < until else math.inf


def timeline(title: str, runs: dict[str, list[Outcome]], until: int, *span: float) -> Plot:
    lines = {
        name: [(second + 0.5, good_rate(outcomes, second, second + 1)) for second in range(until)]
        for name, outcomes in runs.items()
    }
    return Plot(title, "seconds", lines, span)


@cache
def capacity(name: str) -> float:
    """The bare service's best: how fast it clears a queue, with no deadline in the way."""
    setup = SETUPS[name]
    with serve(setup.server, BARE) as service:
        return service.saturate(setup.path, 3 * setup.at_once, seconds=3)


class Scenes:
    """``redis`` is the URL of an empty Redis for Flask-Limiter, if that is a contender."""

    def __init__(self, contenders: Sequence[str], redis: Callable[[], str]) -> None:
        self.contenders = contenders
        self.redis = redis

    @cached_property
    def tuned(self) -> float:
        """The share of capacity that serves Flask-Limiter best at three times the load."""

        def trial(share: float) -> float:
            with self.serve("sync", PEER, limits={"/work": share}) as service:
                outcomes = offer(service.port, poisson(3 * capacity("sync"), 0, STEADY))
            return good_rate(outcomes, SETTLE, STEADY)

        return max((0.7, 0.8, 0.9), key=trial)

    def all(self) -> dict[str, Callable[[], Results]]:
        others = self.healthy, self.spike, self.slowdown, self.lanes, self.hang, self.cpu
        loads = {name: partial(self.overload, name) for name in SETUPS}
        return loads | {scene.__name__: scene for scene in others}

    def serve(
        self, name: str, contender: str, rules: str = "", limits: dict[str, float] | None = None
    ) -> AbstractContextManager[Service]:
        """Flask-Limiter's ``limits`` are shares of the measured capacity."""
        setup, more = SETUPS[name], {}
        if contender == PEER:
            shares = limits or {"/work": self.tuned}
            rates = {path: round(share * capacity(name)) for path, share in shares.items()}
            more = {"redis": self.redis(), "limits": rates}
        return serve(setup.server, contender, rules or setup.rules, **more)

    def entrants(self, name: str) -> list[str]:
        return [each for each in self.contenders if each != PEER or "uvicorn" not in name]

    def overload(self, name: str) -> Results:
        best, runs = capacity(name), {}
        yield Figure(f"{name}: capacity", {BARE: best}, "/s")
        for times in (0.5, 1, 3, 10) if name == "sync" else (3, 10):
            for contender in self.entrants(name):
                until = STEADY if contender != BARE and times >= 3 else 4
                with self.serve(name, contender) as service:
                    arrivals = poisson(times * best, 0, until, SETUPS[name].path)
                    outcomes = offer(service.port, arrivals)
                settle = 3 if name == "uvicorn-pool" else SETTLE
                runs.setdefault(times, {})[contender] = good_rate(outcomes, settle, until), outcomes
            if times >= 3:
                shares = {each: 100 * rate / best for each, (rate, _) in runs[times].items()}
                tails = {each: p99(outcomes) for each, (_, outcomes) in runs[times].items()}
                yield Figure(f"{name}, {times}x: good, of capacity", shares, least=90)
                yield Figure(f"{name}, {times}x: their p99", tails, "ms", most=DEADLINE * 1000)
        if name == "sync":
            lines = {
                each: [(0, 0), *((times * best, run[each][0]) for times, run in runs.items())]
                for each in self.contenders
            }
            yield Plot("Against offered load", "requests offered a second", lines)

    def healthy(self) -> Results:
        for name in ("sync", "uvicorn-pool"):
            steady, burst = {}, {}
            for contender in [each for each in self.entrants(name) if each != BARE]:
                with self.serve(name, contender) as service:
                    arrivals = poisson(0.7 * capacity(name), 0, 10)
                    steady[contender] = shed_share(offer(service.port, arrivals))
                    size = WORKERS * int(MAX_WAIT / HANDLER)
                    burst[contender] = shed_share(offer(service.port, [Arrival(1, "/work")] * size))
            yield Figure(f"{name}, 70% of capacity: shed", steady, most=0.2)
            yield Figure(f"{name}, a burst of {size}: shed", burst, most=0)

    def spike(self) -> Results:
        for name in ("sync", "uvicorn-pool"):
            best, runs = capacity(name), {}
            arrivals = poisson(0.7 * best, 0, 13) + poisson(2.3 * best, 2, 7)
            for contender in self.entrants(name):
                with self.serve(name, contender) as service:
                    runs[contender] = offer(service.port, arrivals, retries=3)
            back = {each: recovery(outcomes, 7, 13) for each, outcomes in runs.items()}
            yield Figure(f"{name}, a spike with retries: normal after", back, "s", most=2)
            if name == "sync":
                yield timeline("A spike, with clients that retry", runs, 13, 2, 7)

    def slowdown(self) -> Results:
        best, runs = capacity("sync"), {}
        for contender in self.contenders:
            with self.serve("sync", contender) as service:
                cues = [(2, partial(service.dial, 5 * HANDLER)), (9, service.dial)]
                runs[contender] = offer(service.port, poisson(0.7 * best, 0, 13), cues=cues)
        # The server's own cost for each request does not slow with the handler.
        slow = WORKERS / (WORKERS / best + 4 * HANDLER)
        shares = {each: 100 * good_rate(run, 2.25, 9) / slow for each, run in runs.items()}
        back = {each: recovery(run, 9, 13) for each, run in runs.items()}
        yield Figure("5x slower: good, of the new capacity", shares, least=85)
        yield Figure("5x slower: full rate after", back, "s", most=2)
        yield timeline("The handler is five times slower", runs, 13, 2, 9)

    def lanes(self) -> Results:
        best, realtime, full = capacity("sync"), {}, {}
        arrivals = poisson(best / 2, 0, 8) + poisson(10 * best, 0, 8, "/full")
        for contender in self.contenders:
            limits = {"/work": 0.7, "/full": 0.04}
            with self.serve("sync", contender, "lanes", limits) as service:
                outcomes = offer(service.port, arrivals)
            realtime[contender] = good_share(outcomes, "/work")
            full[contender] = good_rate([each for each in outcomes if each.path == "/full"], 0, 8)
        yield Figure("lanes: realtime scans good", realtime, least=99)
        yield Figure("lanes: full scans good", full, "/s")

    def hang(self) -> Results:
        best, others = capacity("sync"), {}
        arrivals = poisson(0.4 * best, 0, 8) + poisson(0.15 * best, 0, 8, "/engine")
        for contender in self.contenders:
            with self.serve("sync", contender, limits={"/work": 0.7, "/engine": 0.25}) as service:
                cues = [(1, partial(service.dial, engine=20))]
                others[contender] = good_share(offer(service.port, arrivals, cues=cues), "/work")
        yield Figure("the engine hangs: other routes good", others, least=99)

    def cpu(self) -> Results:
        """The rule lets in half as much work again as the cores can do."""
        scales: list[float] = []
        cores = len(os.sched_getaffinity(0))
        with serve("sync", PYGUARD, "adaptive", workers=2 * cores) as service:
            service.dial(1.5 * cores / 60)
            cues = [(tick / 4, lambda: scales.append(service.scale())) for tick in range(180)]
            arrivals = [*poisson(80, 0, 25, "/burn"), *poisson(5, 25, 45, "/burn")]
            offer(service.port, [*arrivals, Arrival(45, "/ready")], cues=cues)
        falls = [100 * (1 - new / old) for old, new in pairwise(scales) if new < old] or [0]
        settled = scales[15 * 4 : 25 * 4]
        back = next((tick / 4 for tick, scale in enumerate(scales[100:]) if scale == 1), math.inf)
        swing = 100 * (1 - min(settled) / max(settled))
        yield Figure("CPU: each fall", {PYGUARD: statistics.median(falls)}, least=19, most=21)
        yield Figure("CPU: the scale settles at", {PYGUARD: 100 * statistics.fmean(settled)})
        yield Figure("CPU: and swings by", {PYGUARD: swing}, most=21)  # a single fall
        yield Figure("CPU: back at 100% after", {PYGUARD: back}, "s", most=30)
