"""How soon a vote or a change reaches other hosts, and what an idle host spends on ZooKeeper."""

import random
import statistics
import time
from contextlib import suppress

import pytest

from benchmarks.report import Row, at_most, under
from pyguard import BreakerOpen, Guard
from tests.support.processes import shared_numbers, workers
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until
from tests.support.zookeeper import ZooKeeperServer

__all__ = ["workers"]

ROWS = [
    Row("Deciding vote to other hosts refusing: median", "vote, median", unit="ms"),
    Row("Deciding vote to other hosts refusing: p99", "vote, p99", target=at_most(100), unit="ms"),
    Row("CPU a second, idle host of four workers", "idle", target=under(5), unit="ms"),
    Row("Through Redis alone, a deciding vote: worst", "redis, vote", target=at_most(2), unit="s"),
    Row(
        "Through Redis alone, a forced breaker: worst", "redis, force", target=at_most(2), unit="s"
    ),
    Row("Through Redis alone, a rule: worst", "redis, rule", target=at_most(2), unit="s"),
]

VOTES = 300
IDLE_SECONDS = 20
CHANGES = 15
ROUND_TRIP = 0.02


@pytest.fixture
def join(state_dir):
    """Makes the calling process a worker of a host, and waits until that sees so many hosts."""
    with ZooKeeperServer() as server:

        def join(host, hosts):
            guard = Guard("bench", zookeeper=server.hosts, state_dir=state_dir / host)
            wait_until(lambda: guard.stats()["zookeeper"]["hosts"] >= hosts)
            return guard

        yield join


def refuses(breaker):
    with suppress(BreakerOpen), breaker.permit():
        return False
    return True


def test_vote(figures, join, workers):
    # When each of the other two hosts first refused, in each round. Round 0 warms them up.
    refused = [shared_numbers(VOTES + 1) for _ in range(2)]

    def breakers(guard):
        settings = {"min_calls": 1, "quorum": 1, "recovery": "1h"}
        return [guard.breaker(f"engine {number}", **settings) for number in range(VOTES + 1)]

    def follow(host, times):
        for number, breaker in enumerate(breakers(join(host, 3))):
            while not refuses(breaker):
                time.sleep(0.001)
            times[number] = time.monotonic_ns()

    def vote(guard):
        delays = []
        for number, breaker in enumerate(breakers(guard)):
            time.sleep(random.uniform(0, 0.05))  # out of step with the elected worker's glances
            assert not any(times[number] for times in refused)
            cast = time.monotonic_ns()
            with breaker.permit() as permit:
                permit.fail()
            wait_until(lambda number=number: all(times[number] for times in refused))
            delays.append((max(times[number] for times in refused) - cast) / 1e9)
        return delays[1:]

    workers.hold(lambda: join("voter", 1))  # elected, since it is alone
    for host, times in zip("ab", refused, strict=True):
        workers.start(follow, host, times)
    with join("voter", 3) as guard:
        delays = vote(guard)
    figures["vote, median"] = statistics.median(delays)
    figures["vote, p99"] = statistics.quantiles(delays, n=100)[-1]


def test_idle(figures, join, workers):
    def idle(_):
        guard = join("host", 1)
        guard.breaker("engine")
        time.sleep(1)
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        spent = time.process_time() - before
        assert guard.stats()["zookeeper"]["connected"]
        return spent

    figures["idle"] = sum(workers.race(4, idle)) / IDLE_SECONDS


@pytest.mark.parametrize("kind", ["vote", "force", "rule"])
def test_through_redis(figures, state_dir, workers, kind):
    """From a worker that is not the elected one, until two other hosts refuse."""
    refused = [shared_numbers(CHANGES) for _ in range(2)]
    ready = shared_numbers(2)

    def join(host):
        guard = Guard("bench", redis=server.proxy.url, state_dir=state_dir / host)
        settings = {"min_calls": 1, "quorum": 1, "recovery": "1h"}
        names = [f"engine {number}" for number in range(CHANGES)]
        wait_until(lambda: guard.stats() and guard._parts.publisher.control.connected)
        return guard, [guard.breaker(name, **settings) for name in names]

    def follow(index):
        guard, breakers = join(f"follower {index}")
        ready[index] = 1
        for number, breaker in enumerate(breakers):
            while not refuses(breaker) and f"rule {number}" not in [it.name for it in guard.rules]:
                time.sleep(0.001)
            refused[index][number] = time.monotonic_ns()

    def change(guard, number, breaker):
        if kind == "vote":
            with breaker.permit() as permit:
                permit.fail()
        elif kind == "force":
            assert breaker.force("open")
        else:
            assert guard.publish(f'[[rules]]\nname = "rule {number}"\nrate = "0/day"')

    with RedisServer() as server:
        server.proxy.round_trip = ROUND_TRIP
        workers.hold(lambda: join("origin"))  # elected, since it is alone
        for index in range(2):
            workers.start(follow, index)
        wait_until(lambda: all(ready))
        guard, breakers = join("origin")
        delays = []
        with guard:
            for number, breaker in enumerate(breakers):
                time.sleep(random.uniform(0, 1))  # out of step with the polls
                began = time.monotonic_ns()
                change(guard, number, breaker)
                wait_until(lambda number=number: all(times[number] for times in refused))
                delays.append((max(times[number] for times in refused) - began) / 1e9)
    figures[f"redis, {kind}"] = max(delays)
