"""Decisions a second on one host, from one process and from two at once."""

import os
import statistics
import time
import timeit

import pytest

from benchmarks.report import Row, at_least
from tests.support.processes import Workers

ROWS = [
    Row("One process, against two on different keys", "1 apart", "2 apart", at_least(1.8), "/s"),
    Row("One process, against two on one key", "1 together", "2 together", unit="/s"),
]

CALLS, ROUNDS = 5_000_000, 7


def per_second(limiter, keys):
    cores = sorted(os.sched_getaffinity(0))

    def work(index):
        os.sched_setaffinity(0, [cores[index % len(cores)]])
        timer = timeit.Timer(
            "limiter.allow(key)\n" * 100, globals={"limiter": limiter, "key": keys[index]}
        )
        began = time.monotonic()
        timer.timeit(CALLS // 100)
        return began, time.monotonic()

    began, ended = zip(*Workers().race(len(keys), work), strict=True)
    return CALLS * len(keys) / (max(ended) - min(began))


@pytest.mark.parametrize(("name", "keys"), [("apart", ["a", "b"]), ("together", ["a", "a"])])
def test_two_processes(figures, make_guard, name, keys):
    guard = make_guard()
    limiter = guard.limiter("bench", "3600000000/hour")
    rounds = [(per_second(limiter, keys[:1]), per_second(limiter, keys)) for _ in range(ROUNDS)]
    figures[f"1 {name}"], figures[f"2 {name}"] = map(statistics.median, zip(*rounds, strict=True))
    assert guard.stats()["limiters"]["bench"]["served"] == 3 * CALLS * ROUNDS
