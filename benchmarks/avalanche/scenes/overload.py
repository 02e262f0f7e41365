"""More load than fits, from clients that are all alike, on each way to set up a service."""

from collections.abc import Sequence
from typing import NamedTuple

from ..apps.common import HANDLER
from ..bench import PLAIN, Bench, Results, Trial
from ..figures import Figure, good_rate, p99, time_to_rate
from ..setups import LOOP, POOL, SYNC, Setup
from ..stage import PYGUARD, Deployment
from ..traffic import Arrival, poisson

STEADY, SETTLE = 6, 2  # the seconds of a steady load, and those of them that are not counted
UPLOAD_SIZES = {3: 1_000_000, 10: 300_000}


class Load(NamedTuple):
    setup: Setup
    times: int  # the capacity
    like: Arrival = PLAIN


def _steady(bench: Bench, scene: str, loads: Sequence[Load], least: float) -> Results:
    # Light loads next to each other can run side by side.
    loads = sorted(loads, key=lambda each: each.times * each.setup.at_once)
    loads = [each for each in loads if each.times in bench.loads]
    capacities = bench.capacities((each.setup, each.like) for each in loads)
    contenders = bench.contenders(PYGUARD)
    runs = bench.run(
        Trial(
            Deployment(setup, contender),
            poisson(times * best, 0, STEADY, size=like.size, seconds=like.seconds),
        )
        for (setup, times, like), best in zip(loads, capacities, strict=True)
        for contender in contenders
    )
    for (setup, times, _), best in zip(loads, capacities, strict=True):
        outcomes = {each: next(runs) for each in contenders}
        shares = {
            each: 100 * good_rate(run, SETTLE, STEADY) / best for each, run in outcomes.items()
        }
        note = f"of {best:.0f}/s"
        counted = [each for each in outcomes.get(PYGUARD, []) if each.ended >= SETTLE]
        if took := [each.took for each in counted if each.is_good]:
            note += f", p99 {1000 * p99(took):.0f} ms"
        yield Figure(f"{scene} {times}x {setup}", shares, least=least, note=note)


def servers(bench: Bench) -> Results:
    setups = bench.chosen(bench.combinations())
    return _steady(bench, "servers", [Load(each, n) for each in setups for n in (3, 10)], 90)


def _costly(setup: Setup, size: int = 0) -> Arrival:
    """Four handlers at once take twice as long, or two cores could not offer these requests."""
    return Arrival(0, seconds=HANDLER if setup.at_once == 1 else 2 * HANDLER, size=size)


def uploads(bench: Bench) -> Results:
    """The set-ups of a sample take turns at the two loads."""
    setups = sorted(bench.chosen(bench.combinations()), key=lambda s: (s.transport, s.handler))
    takes_turns = bench.is_sample and len(bench.loads) > 1
    loads = []
    for number, setup in enumerate(setups):
        both = [Load(setup, times, _costly(setup, size)) for times, size in UPLOAD_SIZES.items()]
        loads += [both[number % 2]] if takes_turns else both
    return _steady(bench, "uploads", loads, 90)


def tls(bench: Bench) -> Results:
    """A sample has every second server."""
    setups = [each._replace(transport="tls") for each in bench.combinations()]
    setups = [each for each in setups if each.server != "waitress"]  # it has no TLS
    if bench.is_sample:
        setups = list({each.server: each for each in setups}.values())[bench.seed % 2 :: 2]
    return _steady(bench, "tls", [Load(s, 3, _costly(s)) for s in bench.chosen(setups)], 70)


def redis(bench: Bench) -> Results:
    """A request that waits for Redis lets the loop take in others. A sample may lack these."""
    setups = [each._replace(store="redis") for each in (LOOP, Setup("gevent", handler="loop"))]
    return _steady(bench, "redis", [Load(each, 10) for each in bench.chosen(setups)], 90)


def outside(bench: Bench) -> Results:
    """``ASGIMiddleware`` around Django refuses before Django has spent anything on a request."""
    setups = [each._replace(framework="django-asgi", place="outside") for each in (LOOP, POOL)]
    return _steady(bench, "outside", [Load(each, 10) for each in bench.chosen(setups)], 90)


def cold(bench: Bench) -> Results:
    """A host that has served nothing starts into ten times its capacity."""
    cases = [(POOL, "/orders", "auto"), (POOL, "/orders", "none"), (SYNC, "/work", "none")]
    for setup, path, rules in [each for each in cases if bench.chosen(each[:1])]:
        best = bench.capacity(setup, Arrival(0, path))
        arrivals = poisson(10 * best, 0, STEADY, path=path)
        runs = bench.compare(
            [
                Trial(Deployment(setup, each, rules, is_cold=True), arrivals)
                for each in bench.contenders(PYGUARD)
            ]
        )
        after = {each: time_to_rate(run, 0.8 * best, STEADY) for each, run in runs.items()}
        label = '"auto"' if rules == "auto" else "Overload alone"
        yield Figure(f"cold, {setup.server} {path}, {label}: good after", after, "s", most=3)
