"""Seeded traffic, as lists of (time, host, cost), and what an exact bucket would make of it."""

import itertools
import random

from benchmarks.simulation.fleet import SECOND


def arrivals(per_second, seconds, pick_host, costs=(1,), seed=0):
    """At random times. ``pick_host(random, seconds so far)`` says where each goes."""
    chance, at, found = random.Random(seed), 0.0, []
    while (at := at + chance.expovariate(per_second)) < seconds:
        found.append((int(at * SECOND), pick_host(chance, at), chance.choice(costs)))
    return found


def bursts(size, every, lasting, seconds, pick_host, cost=1, seed=0):
    """``size`` requests, evenly over ``lasting`` seconds, ``every`` so many seconds."""
    chance = random.Random(seed)
    times = [
        n * every + i * lasting / size for n in range(int(seconds / every)) for i in range(size)
    ]
    return [(int(at * SECOND), pick_host(chance, at), cost) for at in times]


def even(hosts):
    return lambda chance, _: chance.randrange(hosts)


def skewed(hosts):
    """The nth host gets 1/n of what the first does."""
    weights = list(itertools.accumulate(1 / n for n in range(1, hosts + 1)))
    return lambda chance, _: chance.choices(range(hosts), cum_weights=weights)[0]


def shifting(hosts, every=1.0, width=None):
    """All of it goes to a few hosts, by default a tenth, and then to the next few."""
    width = width or max(1, hosts // 10)
    return lambda chance, at: (int(at / every + 1e-9) * width + chance.randrange(width)) % hosts


def exactly_served(requests, rate, burst):
    """The tokens that one bucket, asked about every request, would have given."""
    level, last, total = burst, 0, 0
    for at, _, cost in requests:
        level, last = min(burst, level + (at - last) * rate / SECOND), at
        if level >= cost:
            level, total = level - cost, total + cost
    return total


def overshoot(served, rate, burst):
    """The most by which any span's tokens pass ``burst + rate x span``, in seconds of the rate.

    ``served`` is (time, cost), in order. The fleet's bound is 0.25.
    """
    excess, last, most = 0, 0, 0
    for at, cost in served:
        excess, last = max(0, excess - (at - last) * rate / SECOND) + cost, at
        most = max(most, excess)
    return max(0, most - burst) / rate
