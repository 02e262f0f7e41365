"""Incidents at the end of a chain of services, with guarded clients and with plain ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..apps.common import HANDLER, WORKERS
from ..apps.records import Record
from ..bench import Bench, Cue, Results, Trial
from ..connection import address_of
from ..figures import Figure, good_rate, recovery, share
from ..setups import Setup
from ..stage import BARE, PYGUARD, Deployment, Service
from ..traffic import DEADLINE, Arrival, Outcome, poisson
from .fairness import HEAVY, REGULARS

GATEWAY = Setup("gthread", framework="chain-gateway")
SCAN = Setup("gthread", framework="chain-scan")
ENGINE = Setup("sync", framework="chain-engine")
THREADS = 16  # in each of the two workers of a service that calls another
GAIN = 6  # a request along the chain takes as much of the machine as so many plain ones

CALM, END = 3, 18  # an incident lasts from the first to the last
AFTERMATH = 15  # the seconds that are watched after a slowdown
RECOVERY = 5  # a breaker's default
USUAL, NOISY = 20, 80  # requests a second
QUOTA, HOSTS = 4, 3


class Run(NamedTuple):
    """What the clients got, what scan sent to the engine, and what the engine answered."""

    outcomes: list[Outcome]
    sent: list[Record]
    answered: list[Record]


def three_services(contender: str, rules: str, deadline: float = DEADLINE) -> Deployment:
    """``rules`` are the engine's."""
    deploy = partial(Deployment, contender=contender, threads=THREADS, deadline=deadline)
    scan = deploy(SCAN, upstream=deploy(ENGINE, rules=rules))
    return deploy(GATEWAY, rules="deadline", upstream=scan)


def three_hosts(contender: str, deadline: float = DEADLINE) -> Deployment:
    deploy = partial(Deployment, contender=contender, threads=THREADS, deadline=deadline)
    return deploy(
        SCAN._replace(store="redis"),
        rules="deadline",
        hosts=HOSTS,
        pace=f"{QUOTA}/second",
        upstream=deploy(ENGINE, rules="quota"),
    )


def _engine_takes(seconds: float) -> Callable[[Service], None]:
    return lambda service: service.chain[-1].dial(engine=seconds)


class _Runs:
    """Plays a load to each contender. The records are those of requests due in ``span``."""

    def __init__(
        self,
        bench: Bench,
        deploy: Callable[[str], Deployment],
        arrivals: Sequence[Arrival],
        span: tuple[float, float],
        cues: Sequence[Cue] = (),
    ) -> None:
        since, until = span
        records: dict[str, list[list[Record]]] = {}

        def collect(service: Service) -> None:
            records[service.deployment.contender] = [each.records for each in service.chain[-2:]]

        arrivals = [each._replace(is_traced=since <= each.due < until) for each in arrivals]
        trials = [
            Trial(deploy(each), arrivals, cues=cues, gain=GAIN, after=collect)
            for each in bench.contenders(BARE, PYGUARD)
        ]
        self._runs = {each: Run(run, *records[each]) for each, run in bench.compare(trials).items()}

    def figure(self, name: str, measure: Callable[[Run], float], **rest: Any) -> Figure:
        return Figure(name, {each: measure(run) for each, run in self._runs.items()}, **rest)

    def share(self, name: str, flags: Callable[[Run], list[bool]], **rest: Any) -> Figure:
        """Its note has the counts, since some shares are of few calls."""
        counts = (f"{sum(each)} of {len(each)}" for each in map(flags, self._runs.values()))
        return self.figure(name, lambda run: share(flags(run)), note="; ".join(counts), **rest)

    def served(self, name: str, chosen: Callable[[Arrival], bool], **target: float) -> Figure:
        def flags(run: Run) -> list[bool]:
            counted = (each for each in run.outcomes if each.arrival.is_traced)
            return [each.is_good for each in counted if chosen(each.arrival)]

        return self.share(name, flags, **target)

    def late(self, scene: str) -> Figure:
        name = f"{scene}: calls that reach the engine late"
        return self.share(name, lambda run: [each.is_late for each in run.sent], most=1)


def _noisy_tenant(bench: Bench, rules: str) -> Results:
    scene, noisy = f"chain-{rules}", address_of(HEAVY[0])
    arrivals = poisson(USUAL, 0, END, REGULARS) + poisson(NOISY, CALM, END, HEAVY[:1])
    runs = _Runs(bench, partial(three_services, rules=rules), arrivals, (CALM, END))

    def refused(run: Run) -> list[bool]:
        return [each.status == 429 for each in run.answered if each.tenant == noisy]

    yield runs.share(f"{scene}: the engine refuses the tenant's calls", refused, least=50)
    yield runs.served(f"{scene}: the tenant served", lambda each: each.client in HEAVY)
    yield runs.served(f"{scene}: the others served", lambda each: each.client in REGULARS, least=99)
    yield runs.late(scene)


def chain_rate(bench: Bench) -> Results:
    return _noisy_tenant(bench, "rate")


def chain_slots(bench: Bench) -> Results:
    return _noisy_tenant(bench, "slots")


def chain_priority(bench: Bench) -> Results:
    """The engine takes twice as long, or two cores could not carry three times its capacity."""
    scene, capacity = "chain-priority", WORKERS / (2 * HANDLER)
    arrivals = poisson(capacity / 4, 0, END, path="/urgent")
    arrivals += poisson(3 * capacity, CALM, END, path="/background")
    cues = [(0, _engine_takes(2 * HANDLER))]
    runs = _Runs(bench, partial(three_services, rules="priority"), arrivals, (CALM, END), cues)

    def shed(run: Run) -> list[bool]:
        return [each.status == 503 for each in run.answered if each.path == "/background"]

    yield runs.share(f"{scene}: the engine sheds low priority", shed, least=50)
    yield runs.served(f"{scene}: low served", lambda each: each.path == "/background")
    yield runs.served(f"{scene}: high served", lambda each: each.path == "/urgent", least=99)
    yield runs.late(scene)


def chain_slowdown(bench: Bench) -> Results:
    """The other route goes through the gateway and scan, whose threads and breaker it shares."""
    scene, until = "chain-slowdown", END + AFTERMATH
    arrivals = poisson(USUAL, 0, until) + poisson(USUAL, 0, until, path="/lookup")
    cues = [(CALM, _engine_takes(100 * HANDLER)), (END, _engine_takes(HANDLER))]
    runs = _Runs(bench, partial(three_services, rules="none"), arrivals, (CALM, END), cues)

    def begun_late(run: Run) -> list[bool]:
        return [each.is_late for each in run.answered if each.status == 200]

    def normal_after(run: Run) -> float:
        return recovery(run.outcomes, END, until)

    yield runs.served(f"{scene}: the engine's route served", lambda e: e.path == "/work", most=5)
    yield runs.served(f"{scene}: other routes served", lambda e: e.path == "/lookup", least=99)
    yield runs.figure(f"{scene}: normal after", normal_after, unit="s", most=2 + RECOVERY)
    yield runs.late(scene)
    yield runs.share(f"{scene}: work that the engine begins late", begun_late, most=1)


def chain_hosts(bench: Bench) -> Results:
    scene, until = "chain-hosts", END + AFTERMATH
    runs = _Runs(bench, three_hosts, poisson(3 * QUOTA, 0, until), (0, until))

    def refused(run: Run) -> list[bool]:
        return [each.status == 429 for each in run.answered]

    def used(run: Run) -> float:
        """The first seconds are left out, since a full bucket would count as over 100%."""
        start = min((each.at for each in run.answered), default=0)
        served = [each.at - start for each in run.answered if each.status == 200]
        return 100 * sum(CALM <= at < until for at in served) / (until - CALM) / QUOTA

    def good(run: Run) -> float:
        return 100 * good_rate(run.outcomes, CALM, until) / QUOTA

    yield runs.share(f"{scene}: calls that the engine refuses", refused, most=0)
    yield runs.figure(f"{scene}: its rate used", used, least=90)
    yield runs.figure(f"{scene}: good answers, of its rate", good)
    yield runs.late(scene)
