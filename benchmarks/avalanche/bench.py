"""Runs trials, side by side where the machine has room, and measures capacities."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .apps.common import HANDLER
from .chart import Plot
from .figures import Figure, clearing_rate, good_rate, p99
from .load import offer
from .setups import EVERY, Setup, matches, sample
from .stage import BARE, PEER, Deployment, Service, serve
from .traffic import BROKEN, TIMED_OUT, Arrival, Follow, Outcome, saturating

# What two cores can offer and serve at once: requests, TLS handshakes or bytes a second.
ROOM_FOR_REQUESTS, ROOM_FOR_HANDSHAKES, ROOM_FOR_BYTES = 900, 130, 150e6
MAX_LAG = 0.025  # the generator has fallen behind if it begins 1% of the requests so late
CAPACITY_SECONDS = 2
PLAIN = Arrival(0)

Results = Iterator[Figure | Plot]
Cue = tuple[float, Callable[[Service], object]]  # what to do to the service, and when


class Trial(NamedTuple):
    """A load on a new service."""

    deployment: Deployment
    arrivals: Sequence[Arrival]
    follow: Follow | None = None
    cues: Sequence[Cue] = ()
    gain: float = 1  # about how many requests in a second ``follow`` makes of one arrival
    after: Callable[[Service], object] | None = None  # once the load has ended

    @property
    def weight(self) -> float:
        """The share of the machine's room that its busiest second takes."""
        is_tls = self.deployment.setup.transport == "tls"
        room = ROOM_FOR_HANDSHAKES if is_tls else ROOM_FOR_REQUESTS
        seconds: dict[int, float] = {}
        for each in self.arrivals:
            weight = 1 / room + each.size / ROOM_FOR_BYTES
            seconds[int(each.due)] = seconds.get(int(each.due), 0) + weight
        return self.gain * max(seconds.values())


def batches(trials: Iterable[Trial], jobs: int) -> Iterator[list[Trial]]:
    """In order, as many at a time as there are jobs and room for."""
    batch: list[Trial] = []
    for trial in trials:
        if batch and (len(batch) == jobs or sum(each.weight for each in [*batch, trial]) > 1):
            yield batch
            batch = []
        batch.append(trial)
    if batch:
        yield batch


def _play(trial: Trial, service: Service) -> list[Outcome]:
    cues = [(when, partial(cue, service)) for when, cue in trial.cues]
    outcomes = offer(service.endpoint, trial.arrivals, trial.follow, cues)
    if trial.after:
        trial.after(service)
    return outcomes


def _describe(service: Service, outcomes: Sequence[Outcome]) -> None:
    names = {TIMED_OUT: "timed out", BROKEN: "broken"}
    statuses = Counter(names.get(each.status, each.status) for each in outcomes)
    seconds = range(math.ceil(max(each.arrival.due for each in outcomes)))
    rates = " ".join(f"{good_rate(outcomes, each, each + 1):.0f}" for each in seconds)
    print(f"  {service.deployment.contender} on {service.deployment.setup}: {dict(statuses)}")
    print(f"    good in each second: {rates}")
    for line in (line for each in service.chain for line in each.log.splitlines()[-3:]):
        print(f"    log: {line[:200]}")


@dataclass(eq=False)
class Bench:
    """What the command line chose. ``redis`` gives the URL of one that is so many seconds away."""

    redis: Callable[[float], str] = lambda _: ""
    only: Sequence[str] = ()
    filters: Sequence[set[str]] = ()
    loads: Sequence[int] = (3, 10)
    everything: bool = False
    seed: int = 0
    jobs: int = 3
    verbose: bool = False
    _capacities: dict[tuple[Setup, Arrival], float] = field(default_factory=dict)

    @property
    def is_sample(self) -> bool:
        return not (self.everything or self.filters)

    def combinations(self) -> list[Setup]:
        return sample(self.seed) if self.is_sample else EVERY

    def chosen(self, setups: Iterable[Setup]) -> list[Setup]:
        return [each for each in dict.fromkeys(setups) if matches(each, self.filters)]

    def contenders(self, *usual: str) -> list[str]:
        """The bare service can be asked for in any scene."""
        return [each for each in self.only or usual if each in (BARE, *usual)]

    def _redis_for(self, deployment: Deployment) -> str:
        if deployment.contender == PEER:
            return self.redis(0)
        is_used = deployment.contender != BARE and deployment.setup.store == "redis"
        return self.redis(0.002) if is_used else ""

    def run(self, trials: Iterable[Trial], *, all_at_once: bool = False) -> Iterator[list[Outcome]]:
        """The outcomes of each. No load begins while a server is starting."""
        for batch in [list(trials)] if all_at_once else batches(trials, self.jobs):
            with ThreadPoolExecutor(len(batch)) as threads, ExitStack() as stack:
                services = [
                    stack.enter_context(serve(each.deployment, self._redis_for(each.deployment)))
                    for each in batch
                ]
                for service in services:
                    service.wait_until_ready()
                list(threads.map(Service.warm_up, services))
                runs = list(threads.map(_play, batch, services))
                for service, outcomes in zip(services, runs, strict=True):
                    self._report(service, outcomes)
            yield from runs

    def _report(self, service: Service, outcomes: Sequence[Outcome]) -> None:
        if self.verbose:
            _describe(service, outcomes)
        if (lag := p99(each.lag for each in outcomes)) > MAX_LAG:
            where = f"{service.deployment.contender} on {service.deployment.setup}"
            print(f"  The generator fell behind by {1000 * lag:.0f} ms, for {where}.", flush=True)

    def compare(self, trials: Sequence[Trial]) -> dict[str, list[Outcome]]:
        """The outcomes by contender."""
        names = [each.deployment.contender for each in trials]
        return dict(zip(names, self.run(trials), strict=True))

    def capacities(self, loads: Iterable[tuple[Setup, Arrival]]) -> list[float]:
        """For each set-up and request, how fast the bare service clears a queue of them."""
        keys = [(setup._replace(place="first", store="local"), like) for setup, like in loads]
        new = [key for key in dict.fromkeys(keys) if key not in self._capacities]
        trials = [
            Trial(
                Deployment(setup, BARE),
                [like._replace(client=each, timeout=10) for each in range(6 * setup.at_once)],
                saturating(CAPACITY_SECONDS),
                gain=1 / (6 * (like.seconds or HANDLER)),
            )
            for setup, like in new
        ]
        for key, trial, outcomes in zip(new, trials, self.run(trials), strict=True):
            self._capacities[key] = clearing_rate(outcomes, len(trial.arrivals), CAPACITY_SECONDS)
        return [self._capacities[key] for key in keys]

    def capacity(self, setup: Setup, like: Arrival = PLAIN) -> float:
        return self.capacities([(setup, like)])[0]
