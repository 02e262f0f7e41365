"""``concurrency="auto"`` in front of simulated services: seeded, on a fake clock.

SIMULATION_SEEDS=10 runs each case with more seeds, which is worth doing after any tuning.
"""

import bisect
import heapq
import itertools
import math
import os
import random
from collections import deque

import pytest

from pyguard import Rule
from pyguard.middleware._core.adapter import Adapter
from tests.support.clients import make_environ

DEADLINE = 0.5
UNLIMITED = math.inf


def steps(*values):
    """``steps(1, 10, 2)`` is 1 until the tenth second, and then 2."""
    edges = values[1::2]
    return lambda now: values[2 * bisect.bisect(edges, now)]


def fixed(mean):
    return lambda rng, now: mean * rng.uniform(0.98, 1.02)


def exponential(mean):
    return lambda rng, now: rng.expovariate(1 / mean)


def lognormal(median, sigma):
    return lambda rng, now: rng.lognormvariate(math.log(median), sigma)


def pareto(least, shape):
    return lambda rng, now: least * min(rng.paretovariate(shape), 500)


def mixed(quick, slow, share):
    return lambda rng, now: slow if rng.random() < share else quick


def changing(*values):
    mean = steps(*values)
    return lambda rng, now: mean(now) * rng.uniform(0.98, 1.02)


class Service:
    """A pool with a queue, behind the gate. A share of requests may ``bypass`` the pool."""

    def __init__(self, guard, clock, seed, pool, work, bypass=0, passes=1):
        self.guard, self.clock, self.rng = guard, clock, random.Random(seed)
        self.adapter, self.environ, self.epoch = Adapter(guard), make_environ(), clock._memory[0]
        self.free, self.work, self.bypass = pool, work, bypass
        self.passes = passes  # through the queue; only the first is any work
        self.now, self.events, self.order, self.queue = 0, [], itertools.count(), deque()
        self.shed, self.answers, self.offered = [], [], 0

    def at(self, when, *action):
        heapq.heappush(self.events, (when, next(self.order), *action))

    def arrive(self):
        permit = self.adapter.admit(dict(self.environ), asgi=False)
        self.offered += 1
        if permit.refusal:
            self.shed.append(self.now)
        elif self.rng.random() < self.bypass:
            self.at(self.now + 0.002, permit.finish, 200, None, True)
        else:
            self.queue.append((self.now, permit, 1))
            self.start_next()

    def start_next(self):
        if self.free and self.queue:
            self.free -= 1
            began, permit, turn = self.queue.popleft()
            seconds = self.work(self.rng, self.now) if turn == 1 else 0
            self.at(self.now + seconds, self.end, began, permit, turn)

    def end(self, began, permit, turn):
        if turn < self.passes:
            self.queue.append((began, permit, turn + 1))
        else:
            permit.finish(200, None, True)
            self.answers.append((self.now, self.now - began))
        self.free += 1
        self.start_next()

    def run(self, rate, until):
        when = self.now
        while (when := when + self.rng.expovariate(rate(when))) < until:
            self.at(when, self.arrive)
        while self.events and self.events[0][0] < until:
            when, _, action, *arguments = heapq.heappop(self.events)
            self.clock._memory[0] = self.epoch + int(when * 1e9)  # advance() parses, and is slow
            self.now = when
            action(*arguments)
        return self

    def good(self, since, until, deadline=DEADLINE):
        found = sum(since <= end < until and took <= deadline for end, took in self.answers)
        return found / (until - since)

    def latency(self, since, until):
        found = [took for end, took in self.answers if since <= end < until]
        return sum(found) / len(found)

    @property
    def auto(self):
        return self.guard.stats()["rules"]["all"]["auto"]


@pytest.fixture(params=range(int(os.environ.get("SIMULATION_SEEDS", 1))), ids="seed{}".format)
def service(request, make_guard, clock):
    guard = make_guard(Rule("all", concurrency="auto", max_wait=0.25))
    return lambda *args, seed=request.param, **more: Service(guard, clock, seed, *args, **more)


LOADS = {
    "light": steps(5),
    "cold": steps(500),
    "step": steps(20, 10, 800),
    "ramp": lambda now: 5 + 40 * now,
    "pulses": lambda now: 600 if now % 5 > 4 else 10,
}
HEALTHY = {
    "fixed": fixed(0.05),
    "exponential": exponential(0.05),
    "long exponential": exponential(2),
    "lognormal": lognormal(0.05, 1.5),
    "long lognormal": lognormal(1, 0.5),
    "pareto": pareto(0.02, 1.2),
    "few slow": mixed(0.005, 1, 0.05),
    "half slow": mixed(0.005, 2, 0.5),
    "drift": lambda rng, now: 0.02 + 0.005 * now / 20,
    "slower": changing(0.05, 13, 0.25),
    "much slower": changing(0.05, 13, 1),
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("work", HEALTHY)
def test_service_with_no_queue_sheds_nothing(service, work, load):
    assert service(UNLIMITED, HEALTHY[work]).run(LOADS[load], 20).shed == []


@pytest.mark.parametrize(
    ("work", "load", "seed"),
    [
        ("lognormal", "ramp", 7),
        ("pareto", "ramp", 6),
        ("half slow", "ramp", 5),
        ("half slow", "pulses", 10),
    ],
)
def test_slow_requests_that_come_together_by_chance_are_no_queue(service, work, load, seed):
    assert service(UNLIMITED, HEALTHY[work], seed=seed).run(LOADS[load], 20).shed == []


@pytest.mark.parametrize(("pool", "seed", "most"), [(4, 8, 0.002), (4, 9, 0.002), (2, 3, 0.015)])
def test_queue_that_comes_by_chance_costs_little(service, pool, seed, most):
    found = service(pool, exponential(0.05), seed=seed).run(steps(14 * pool), 400 / pool**0.8)
    assert len(found.shed) < most * found.offered


@pytest.mark.parametrize("pool", [1, 4, 40])
@pytest.mark.parametrize("work", [fixed, exponential])
def test_pool_at_70_percent_sheds_next_to_nothing(service, pool, work):
    mean = 0.05 if pool > 1 else 0.01
    found = service(pool, work(mean)).run(steps(0.7 * pool / mean), 400 / pool**0.8 * mean / 0.05)
    assert len(found.shed) < 0.002 * found.offered


def test_burst_that_clears_within_max_wait_is_served(service):
    found = service(4, fixed(0.05))
    for _ in range(18):
        found.at(5, found.arrive)
    assert found.run(steps(30), 10).shed == []


@pytest.mark.parametrize("times", [1.5, 3, 10])
@pytest.mark.parametrize("start", [0, 5], ids=["cold", "warm"])
@pytest.mark.parametrize(("pool", "work"), [(4, fixed), (4, exponential), (8, fixed), (1, fixed)])
def test_overloaded_pool_keeps_its_throughput(service, pool, work, start, times):
    capacity = pool / 0.05
    found = service(pool, work(0.05)).run(steps(capacity / 2, start, capacity * times), start + 40)
    assert found.good(start + 5, start + 40) > 0.9 * capacity


@pytest.mark.parametrize("start", [0, 5], ids=["cold", "warm"])
def test_limit_comes_within_a_few_service_times(service, start):
    assert service(4, fixed(0.05)).run(steps(40, start, 800), start + 1).shed[0] < start + 0.25


@pytest.mark.parametrize("times", [3, 10])
@pytest.mark.parametrize(("start", "clear"), [(0, 25), (5, 9)], ids=["cold", "warm"])
def test_requests_that_queue_twice_are_limited_too(service, times, start, clear):
    found = service(4, fixed(0.05), passes=2).run(steps(40, start, 80 * times), clear + 15)
    assert found.good(clear, clear + 15) > 0.85 * 80


@pytest.mark.parametrize("passes", [2, 3])
@pytest.mark.parametrize("before", [40, 240], ids=["calm", "overloaded"])
def test_new_worker_tells_a_surge_by_what_the_last_one_saw(
    make_guard, clock, state_dir, before, passes
):
    def worker(passes):
        guard = make_guard(Rule("all", concurrency="auto", max_wait=0.25), state_dir=state_dir)
        return Service(guard, clock, 0, 4, fixed(0.05), passes=passes)

    worker(1).run(steps(before), 5).guard.close()
    found = worker(passes).run(steps(800), 10)
    assert found.shed[0] < 0.25
    assert found.good(5, 10) > 0.8 * 80


def test_new_worker_of_a_slower_release_sheds_nothing(make_guard, clock, state_dir):
    for seconds in (0.05, 2):
        guard = make_guard(Rule("all", concurrency="auto", max_wait=0.25), state_dir=state_dir)
        assert Service(guard, clock, 0, UNLIMITED, fixed(seconds)).run(steps(200), 8).shed == []


def test_long_overload_is_never_learnt_as_normal(service):
    found = service(4, exponential(0.05)).run(steps(240), 300)
    assert found.latency(250, 300) < 0.2
    assert found.good(250, 300) > 0.93 * 80


def test_slowly_growing_queue_is_cut(service):
    found = service(4, fixed(0.05)).run(steps(40, 5, 86), 60)
    assert found.good(30, 60) > 0.93 * 80


@pytest.mark.parametrize("seed", [0, 4])
def test_queue_is_found_behind_requests_that_bypass_it(service, seed):
    found = service(4, fixed(0.05), bypass=0.5, seed=seed).run(steps(80, 5, 480), 40)
    assert found.good(20, 40) > 0.85 * 80


def test_spike_is_forgotten(service):
    found = service(4, fixed(0.05)).run(steps(56, 5, 800, 10, 56), 60)
    assert found.good(12, 22) > 0.9 * 56
    assert sum(when > 12 for when in found.shed) <= 5
    assert found.auto["limit"] is None


def test_pool_that_slows_keeps_its_new_capacity_and_recovers(service):
    found = service(4, changing(0.05, 5, 0.25, 25, 0.05)).run(steps(56), 35)
    assert found.good(9, 25) > 0.85 * 16
    assert found.good(27, 35) > 0.9 * 56


@pytest.mark.parametrize("seed", [0, 4])
def test_pool_that_slows_under_overload_is_not_throttled(service, seed):
    found = service(16, changing(0.05, 10, 0.25), seed=seed).run(steps(700), 30)
    assert found.good(15, 30) > 0.85 * 64
    assert found.auto["baseline"] == pytest.approx(0.25, rel=0.25)


def test_pool_that_speeds_up_under_overload_gets_a_short_queue_again(service):
    found = service(4, changing(0.25, 20, 0.05)).run(steps(240), 90)
    assert found.latency(80, 90) < 0.2


def test_hung_requests_do_not_keep_the_others_out(service):
    found = service(4, fixed(0.05)).run(steps(400), 5)
    found.events.clear()  # none of those in flight will ever end
    hung, found.queue, found.free = found.queue, deque(), 4
    assert found.run(steps(40), 20).good(10, 20) > 0.85 * 40
    assert found.auto["in_flight"] >= len(hung) > 0


def test_what_was_learnt_survives_publishing(service):
    found = service(4, fixed(0.05)).run(steps(400), 4)
    before = found.auto
    assert 8 <= before["limit"] <= 16
    found.guard.publish('[[rules]]\nname = "all"\nconcurrency = "auto"\nrate = "9999/second"')
    assert found.auto == before
    assert found.run(steps(400), 6).good(4, 6) > 0.85 * 80
