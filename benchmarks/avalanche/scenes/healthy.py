"""A service with room to spare, whose requests may look as if they had queued."""

import random
import statistics
from collections.abc import Callable

from ..apps.common import HANDLER, MAX_WAIT, WORKERS
from ..bench import PLAIN, Bench, Results, Trial
from ..figures import Figure, count_shed, count_waited, excess_shed
from ..setups import LOOP, POOL, SYNC, THREADS, Setup
from ..stage import BARE, PYGUARD, Deployment
from ..traffic import Arrival, Outcome, poisson

SECONDS = 7
LOAD = 0.7
TIMEOUT = 5  # these clients stay, so that every refusal and every wait is seen
PAUSE = 0.6  # of a slow client: well over max_wait
SETUPS = [
    each._replace(transport=transport)
    for each in (SYNC, THREADS, POOL, LOOP)
    for transport in ("tcp", "unix")
]

# It changes a request, given a number between 0 and 1.
Condition = Callable[[Arrival, float], Arrival]


def _mixed(arrival: Arrival, draw: float) -> Arrival:
    return arrival._replace(seconds=PAUSE if draw < 0.03 else 0.1 if draw < 0.2 else 0.02)


def _slow_uploads(arrival: Arrival, draw: float) -> Arrival:
    return arrival._replace(size=100_000, spread=PAUSE) if draw < 0.05 else arrival


def _idle(arrival: Arrival, draw: float) -> Arrival:
    if draw < 0.05:
        return arrival._replace(early=PAUSE)
    return arrival._replace(keep_alive=True, client=1 + arrival.client % 40)


CONDITIONS: dict[str, Condition] = {
    "100 ms handlers": lambda arrival, _: arrival._replace(seconds=0.1),
    "mixed lengths": _mixed,
    "slow uploaders": _slow_uploads,
    "idle connections": _idle,
    "a proxy 2 s behind": lambda arrival, _: arrival._replace(skew=-2),
    "a proxy 2 s ahead": lambda arrival, _: arrival._replace(skew=2),
}


def _time_held(setup: Setup, arrival: Arrival) -> float:
    """The handler's time, and any that a worker spends waiting for the client."""
    waiting = arrival.spread + arrival.early if setup.handler == "worker" else 0
    return (arrival.seconds or HANDLER) + waiting


def arrivals_for(setup: Setup, capacity: float, condition: Condition) -> list[Arrival]:
    """They keep the service 70% busy. ``capacity`` is that for plain requests."""

    def draws(count: int) -> list[float]:
        return [(number + 0.5) / count for number in range(count)]

    overhead = setup.at_once / capacity - HANDLER
    held = statistics.fmean(_time_held(setup, condition(PLAIN, draw)) for draw in draws(100))
    rate = LOAD * setup.at_once / (held + overhead)
    # Each set-up meets other arrivals, or pooling them would add nothing.
    rng = random.Random(str(setup))
    since = PAUSE + rng.random() / 100
    arrivals = poisson(rate, since, since + SECONDS, timeout=TIMEOUT)
    return list(map(condition, arrivals, draws(len(arrivals))))


def healthy(bench: Bench) -> Results:
    setups = bench.chosen(SETUPS)
    if not setups or PYGUARD not in bench.contenders(PYGUARD):
        return
    # A rate within a percent or two will do, so one measurement serves both transports.
    capacities = bench.capacities((each._replace(transport="tcp"), PLAIN) for each in setups)
    by_setup: dict[Setup, list[tuple[list[Outcome], list[Outcome]]]] = {}
    for name, condition in CONDITIONS.items():
        trials = []
        for setup, best in zip(setups, capacities, strict=True):
            arrivals = arrivals_for(setup, best, condition)
            proxied = arrivals[0].skew is not None
            for contender in BARE, PYGUARD:
                trials.append(Trial(Deployment(setup, contender, behind_proxy=proxied), arrivals))
        runs = list(bench.run(trials, all_at_once=True))
        pairs = list(zip(runs[::2], runs[1::2], strict=True))
        yield _figure(name, pairs)
        for setup, pair in zip(setups, pairs, strict=True):
            by_setup.setdefault(setup, []).append(pair)
    for setup, pairs in by_setup.items():
        yield _figure(f"{setup.server},{setup.transport},{setup.handler}", pairs)


def _figure(name: str, pairs: list[tuple[list[Outcome], list[Outcome]]]) -> Figure:
    waited = sum(count_waited(bare) for bare, _ in pairs)
    shed = sum(count_shed(guarded) for _, guarded in pairs)
    note = f"of {sum(len(guarded) for _, guarded in pairs)}, {waited} waited and {shed} were shed"
    excess = {PYGUARD: excess_shed(pairs)}
    return Figure(f"healthy, {name}: shed in excess", excess, most=0.2, note=note)


def burst(bench: Bench) -> Results:
    """As many at once as can be served within ``max_wait``."""
    arrivals = [Arrival(1)] * WORKERS * int(MAX_WAIT / HANDLER)
    for setup in bench.chosen([SYNC, POOL]):
        rules = "auto" if setup == POOL else "none"
        contenders = bench.contenders(PYGUARD)
        runs = bench.compare([Trial(Deployment(setup, c, rules), arrivals) for c in contenders])
        shed = {each: 100 * count_shed(run) / len(run) for each, run in runs.items()}
        yield Figure(f"burst of {len(arrivals)}, {setup.server}: shed", shed, most=0)
