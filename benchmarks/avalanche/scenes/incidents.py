"""Loads and faults that change with time, most of them beside Flask-Limiter."""

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import pairwise

from ..apps.common import HANDLER, WORKERS
from ..bench import Bench, Cue, Results, Trial
from ..chart import Plot
from ..figures import Figure, good_rate, good_share, recovery
from ..setups import POOL, SYNC
from ..stage import CONTENDERS, PEER, PYGUARD, Deployment, Service
from ..traffic import Arrival, Outcome, poisson, retrying
from .overload import SETTLE, STEADY


def _limited(bench: Bench, shares: dict[str, float]) -> Deployment:
    """Flask-Limiter, with a share of the capacity for each path."""
    limits = {path: round(share * bench.capacity(SYNC)) for path, share in shares.items()}
    return Deployment(SYNC, PEER, limits=limits)


@cache
def _tuned(bench: Bench) -> Deployment:
    """Flask-Limiter with the limit that serves it best at three times the load."""
    arrivals = poisson(3 * bench.capacity(SYNC), 0, STEADY)
    choices = [_limited(bench, {"/work": share}) for share in (0.7, 0.8, 0.9)]
    runs = bench.run(Trial(each, arrivals) for each in choices)
    rates = [good_rate(run, SETTLE, STEADY) for run in runs]
    return choices[rates.index(max(rates))]


def _on_sync(
    bench: Bench, rules: str = "none", shares: dict[str, float] | None = None
) -> list[Deployment]:
    def deploy(contender: str) -> Deployment:
        if contender != PEER:
            return Deployment(SYNC, contender, rules)
        return _limited(bench, shares) if shares else _tuned(bench)

    return [deploy(each) for each in bench.contenders(*CONTENDERS)]


def _to(path: str, outcomes: Iterable[Outcome]) -> list[Outcome]:
    return [each for each in outcomes if each.arrival.path == path]


def _timeline(title: str, runs: dict[str, list[Outcome]], until: int, span: Sequence[int]) -> Plot:
    lines = {
        name: [(second + 0.5, good_rate(outcomes, second, second + 1)) for second in range(until)]
        for name, outcomes in runs.items()
    }
    return Plot(title, "seconds", lines, span)


def curve(bench: Bench) -> Results:
    best, deployments = bench.capacity(SYNC), _on_sync(bench)
    lines = {each.contender: [(0.0, 0.0)] for each in deployments}
    for times in 0.5, 1, 3, 10:
        until = STEADY if times >= 3 else 4
        runs = bench.compare([Trial(each, poisson(times * best, 0, until)) for each in deployments])
        rates = {each: good_rate(run, SETTLE, until) for each, run in runs.items()}
        for contender, rate in rates.items():
            lines[contender].append((times * best, rate))
        if times >= 3:
            shares = {each: 100 * rate / best for each, rate in rates.items()}
            name = f"curve, sync, {times}x: good, of capacity"
            yield Figure(name, shares, least=90, note=f"of {best:.0f}/s")
    yield Plot("Against offered load", "requests offered a second", lines)


def spike(bench: Bench) -> Results:
    on_pool = [Deployment(POOL, each, "auto") for each in bench.contenders(PYGUARD)]
    for setup in bench.chosen([SYNC, POOL]):
        best = bench.capacity(setup)
        arrivals = poisson(0.7 * best, 0, 13) + poisson(2.3 * best, 2, 7)
        deployments = _on_sync(bench) if setup == SYNC else on_pool
        runs = bench.compare([Trial(each, arrivals, retrying(3), gain=3) for each in deployments])
        back = {each: recovery(outcomes, 7, 13) for each, outcomes in runs.items()}
        yield Figure(f"spike with retries, {setup.server}: normal after", back, "s", most=2)
        if setup == SYNC:
            yield _timeline("A spike, with clients that retry", runs, 13, (2, 7))


def slowdown(bench: Bench) -> Results:
    best = bench.capacity(SYNC)
    arrivals = poisson(0.7 * best, 0, 13)
    cues = [(2, partial(Service.dial, handler=5 * HANDLER)), (9, partial(Service.dial))]
    runs = bench.compare([Trial(each, arrivals, cues=cues) for each in _on_sync(bench)])
    # The server's own cost for each request does not slow with the handler.
    slow = WORKERS / (WORKERS / best + 4 * HANDLER)
    shares = {each: 100 * good_rate(run, 2.25, 9) / slow for each, run in runs.items()}
    back = {each: recovery(run, 9, 13) for each, run in runs.items()}
    yield Figure("slowdown: good, of the new capacity", shares, least=85)
    yield Figure("slowdown: full rate after", back, "s", most=2)
    yield _timeline("The handler is five times slower", runs, 13, (2, 9))


def lanes(bench: Bench) -> Results:
    best = bench.capacity(SYNC)
    arrivals = poisson(best / 2, 0, STEADY) + poisson(10 * best, 0, STEADY, path="/full")
    deployments = _on_sync(bench, "lanes", {"/work": 0.7, "/full": 0.04})
    runs = bench.compare([Trial(each, arrivals) for each in deployments])
    realtime = {each: good_share(_to("/work", run)) for each, run in runs.items()}
    full = {each: good_rate(_to("/full", run), 0, STEADY) for each, run in runs.items()}
    yield Figure("lanes: realtime scans good", realtime, least=99)
    yield Figure("lanes: full scans good", full, "/s")


def hang(bench: Bench) -> Results:
    best = bench.capacity(SYNC)
    arrivals = poisson(0.4 * best, 0, 8) + poisson(0.15 * best, 0, 8, path="/engine")
    cues = [(1, partial(Service.dial, engine=20))]
    deployments = _on_sync(bench, shares={"/work": 0.7, "/engine": 0.25})
    runs = bench.compare([Trial(each, arrivals, cues=cues) for each in deployments])
    others = {each: good_share(_to("/work", run)) for each, run in runs.items()}
    yield Figure("hang: other routes good", others, least=99)


def cpu(bench: Bench) -> Results:
    """The rule lets in half as much work again as the cores can do."""
    scales: list[float] = []
    cores = len(os.sched_getaffinity(0))

    def read_scale(service: Service) -> None:
        scales.append(service.guard.scale)

    dial = partial(Service.dial, handler=1.5 * cores / 60)
    cues: list[Cue] = [(0, dial), *((tick / 4, read_scale) for tick in range(180))]
    arrivals = poisson(80, 0, 25, path="/burn") + poisson(5, 25, 45, path="/burn")
    deployment = Deployment(SYNC, PYGUARD, "adaptive", processes=2 * cores)
    bench.compare([Trial(deployment, [*arrivals, Arrival(45, "/ready")], cues=cues)])
    falls = [100 * (1 - new / old) for old, new in pairwise(scales) if new < old] or [0]
    settled = scales[15 * 4 : 25 * 4]
    back = next((tick / 4 for tick, scale in enumerate(scales[100:]) if scale == 1), math.inf)
    swing = 100 * (1 - min(settled) / max(settled))
    yield Figure("cpu: each fall", {PYGUARD: statistics.median(falls)}, least=19, most=21)
    yield Figure("cpu: the scale settles at", {PYGUARD: 100 * statistics.fmean(settled)})
    yield Figure("cpu: and swings by", {PYGUARD: swing}, most=21)  # a single fall
    yield Figure("cpu: back at 100% after", {PYGUARD: back}, "s", most=30)
