"""Realtime scans among a flood of full scans, in a simulated pre-fork server."""

import heapq
import random
import time
from collections import Counter

import pytest

from pyguard import Overload, Rule
from pyguard.middleware._core.adapter import Adapter
from tests.support.clients import make_environ

WORKERS, DEADLINE, REFUSAL = 4, 0.5, 0.0003
STRETCH = 40  # stamps are read on the real clock, whose pauses must be small beside them
SECONDS = {"/realtime": 0.05, "/full": 0.25, "/other": 0.05}
LANES = [
    Rule("realtime", path="/realtime", priority="high"),
    Rule("full", path="/full", concurrency=1, priority="low"),
]


@pytest.fixture
def good_shares(make_guard, clock):
    """Workers take requests from one backlog. Returns each path's share of good answers."""

    def run(rules, rates, seconds=10):
        overload = Overload(0.25 * STRETCH, cpu=None, memory=None)
        adapter = Adapter(make_guard(*rules, overload=overload, trusted_proxies=1))
        rng, epoch, good = random.Random(0), clock._memory[0], Counter()
        arrivals = sorted(
            (rng.uniform(0, seconds), path)
            for path, rate in rates.items()
            for _ in range(rate * seconds)
        )
        workers, environs = [0.0] * WORKERS, {path: make_environ(path) for path in rates}
        running = []
        for number, (came, path) in enumerate(arrivals):
            now = max(came, heapq.heappop(workers))
            clock._memory[0] = epoch + int(now * STRETCH * 1e9)
            while running and running[0][0] <= now:
                heapq.heappop(running)[2].finish(200, None, True)
            stamp = {"HTTP_X_REQUEST_START": f"t={time.time() - (now - came) * STRETCH:.6f}"}
            permit = adapter.admit(environs[path] | stamp, asgi=False)
            end = now + (REFUSAL if permit.refusal else SECONDS[path])
            heapq.heappush(workers, end)
            heapq.heappush(running, (end, number, permit))
            good[path] += not permit.refusal and end - came <= DEADLINE
        return {path: good[path] / seconds / rate for path, rate in rates.items()}

    return run


@pytest.mark.parametrize("flood", [8, 80, 800])
def test_full_scans_do_not_slow_realtime_scans(good_shares, flood):
    shares = good_shares(LANES, {"/realtime": 40, "/full": flood})
    assert shares["/realtime"] >= 0.99
    assert shares["/full"] * flood > 2  # of the four a second that their slot can do


def test_without_lanes_they_do(good_shares):
    assert good_shares([], {"/realtime": 40, "/full": 800})["/realtime"] < 0.5


def test_low_priority_is_shed_first_and_high_priority_last(good_shares):
    rules = [LANES[0], Rule("full", path="/full", priority="low")]
    shares = good_shares(rules, {"/realtime": 40, "/other": 80, "/full": 40})
    assert shares["/realtime"] > 0.95
    assert 0.3 < shares["/other"] < 0.7
    assert shares["/full"] < 0.1
