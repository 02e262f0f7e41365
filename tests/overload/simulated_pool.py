"""A simulated service with a queue inside, behind ``"auto"`` or the app's queue. It is seeded.

SIMULATION_SEEDS=10 runs each case with more seeds, which is worth doing after any tuning.
"""

import bisect
import gc
import heapq
import itertools
import math
import os
import random
from collections import deque, namedtuple
from functools import partial

from pyguard._native.overload.app_queue import AppQueue
from pyguard._native.overload.server_queue import ServerQueue
from pyguard.guard import parts_of
from pyguard.middleware._core.adapter import Adapter

SEEDS = range(int(os.environ.get("SIMULATION_SEEDS", 1)))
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


Answer = namedtuple("Answer", "end took path")


class Door:
    """A guard's gate. ``admit`` returns what ends the request, or None if it is shed."""

    def __init__(self, guard, clock):
        self.guard, self.clock, self.epoch = guard, clock, clock._memory[0]
        self.adapter, self.environ = Adapter(guard), {"REQUEST_METHOD": "GET"}

    def set_time(self, now):
        self.clock._memory[0] = self.epoch + int(now * 1e9)  # advance() parses, and is slow

    def admit(self, path):
        permit = self.adapter.admit(self.environ | {"PATH_INFO": path}, asgi=False)
        return None if permit.refusal else partial(permit.finish, 200, None, True)


class AutoDoor(Door):
    def is_limited(self):
        return self.guard.stats()["rules"]["all"]["auto"]["limit"] is not None


class AppQueueDoor(Door):
    """One with only ``Overload``, on a server whose own queue is always empty."""

    def __init__(self, guard, clock):
        super().__init__(guard, clock)
        parts = parts_of(guard)
        queue = ServerQueue(lambda _: 0, fake_clock=parts.attachment)
        parts.gate.shedder.find_queue = lambda *_: queue
        held = gc.get_referents(parts.gate.shedder)  # Python cannot name its attribute
        (self.app_queue,) = (each for each in held if isinstance(each, AppQueue))

    def is_limited(self):
        return self.app_queue.workers() > 0


class Service:
    """A pool with a queue. A share of its requests may ``bypass`` it, as a cache's hits do.

    Each request goes through the queue ``passes`` times, and only the first is any work. With
    ``threads``, the workers are behind a thread pool of that size, whose backlog can be read.
    """

    def __init__(self, make_door, seed, pool, work, bypass=0, passes=1, threads=UNLIMITED):
        self.rng, self.free, self.work = random.Random(seed), pool, work
        self.bypass, self.passes, self.hidden = bypass, passes, threads - min(pool, 1000)
        self.now, self.events, self.order, self.queue = 0, [], itertools.count(), deque()
        self.shed, self.shed_paths, self.answers, self.offered = [], [], [], 0
        self.door = make_door(self.pool_waiting)

    def pool_waiting(self):
        return max(0, len(self.queue) - self.hidden)

    def at(self, when, *action):
        heapq.heappush(self.events, (when, next(self.order), *action))

    def arrive(self, path="/", work=None, is_pooled=True):
        path = path(self.rng) if callable(path) else path
        self.offered += 1
        if not (finish := self.door.admit(path)):
            self.shed.append(self.now)
            self.shed_paths.append(path)
        elif not is_pooled:
            self.at(self.now + work(self.rng, self.now), self.answer, self.now, finish, path)
        elif self.rng.random() < self.bypass:
            self.at(self.now + 0.002, finish)
        else:
            self.queue.append(((self.now, finish, path), work or self.work, 1))
            self.start_next()

    def start_next(self):
        if self.free and self.queue:
            self.free -= 1
            request, work, turn = self.queue.popleft()
            seconds = work(self.rng, self.now) if turn == 1 else 0
            self.at(self.now + seconds, self.end, request, turn)

    def end(self, request, turn):
        if turn < self.passes:
            self.queue.append((request, None, turn + 1))
        else:
            self.answer(*request)
        self.free += 1
        self.start_next()

    def answer(self, began, finish, path):
        finish()
        self.answers.append(Answer(self.now, self.now - began, path))

    def offer(self, rate, until, path="/", work=None, is_pooled=True):
        when = self.now
        while (when := when + self.rng.expovariate(rate(when))) < until:
            self.at(when, self.arrive, path, work, is_pooled)
        return self

    def run(self, rate, until, path="/"):
        self.offer(rate, until, path)
        while self.events and self.events[0][0] < until:
            self.now, _, action, *arguments = heapq.heappop(self.events)
            self.door.set_time(self.now)
            action(*arguments)
        return self

    def times(self, since, until, path=None):
        return [
            each.took
            for each in self.answers
            if since <= each.end < until and path in (None, each.path)
        ]

    def good(self, since, until, path=None, deadline=DEADLINE):
        """Timely answers a second."""
        return sum(took <= deadline for took in self.times(since, until, path)) / (until - since)

    def latency(self, since, until):
        found = self.times(since, until)
        return sum(found) / len(found)

    def served(self, path, since=0):
        """The share of a path's requests that were let in."""
        pairs = zip(self.shed, self.shed_paths, strict=True)
        shed = sum(when >= since and its == path for when, its in pairs)
        return 1 - shed / (shed + len(self.times(since, math.inf, path)))
