"""Three processes, each a host, share one key through a real Redis."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.report import Row, at_least, at_most, under
from benchmarks.simulation.demand import overshoot
from pyguard import Guard

ROWS = [
    Row("Three busy hosts: overshoot", "busy over", target=at_most(250), unit="ms"),
    Row("Three busy hosts: rate used", "busy used", target=at_least(97), unit="%"),
    Row("Two busy and a quiet one: overshoot", "quiet over", target=at_most(250), unit="ms"),
    Row("Two busy and a quiet one: rate used", "quiet used", target=at_least(97), unit="%"),
    Row("The quiet host's requests refused", "quiet refused", target=under(5), unit="%"),
    Row("exact=False, a flood: overshoot of the burst", "flood over", target=at_most(10), unit="%"),
    Row(
        "exact=False, a flood: of ten periods' tokens", "flood used", target=at_most(100), unit="%"
    ),
]

RATE, SECONDS = 5000, 10
BUSY, QUIET = 20_000, 100  # requests a second from one host


def run_host(url, state_dir, start, per_second, rate=f"{RATE}/second", seconds=SECONDS, exact=True):
    """Returns the microseconds at which requests were served, and how many were made."""
    with Guard("bench", redis=url, redis_timeout=10, state_dir=state_dir) as guard:
        limiter = guard.limiter("bench", rate, exact=exact)
        limiter.peek()  # connects
        served = []
        for asked in itertools.count():
            if (early := start + asked / per_second - time.monotonic()) > 0:
                time.sleep(early)
            if time.monotonic() > start + seconds:
                break
            if limiter.allow():
                served.append((time.monotonic() - start) * 1e6)
        assert guard.stats()["redis"]["outages"] == 0
    return served, asked


@pytest.mark.parametrize(("name", "last"), [("busy", BUSY), ("quiet", QUIET)])
def test_three_hosts(redis_server, state_dir, figures, name, last):
    start = time.monotonic() + 2
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        hosts = [
            pool.submit(run_host, redis_server.url, state_dir / str(number), start, per_second)
            for number, per_second in enumerate([BUSY, BUSY, last])
        ]
    results = [host.result() for host in hosts]
    served = sorted((at, 1) for times, _ in results for at in times)
    assert sum(asked for _, asked in results) > 2 * len(served)
    figures[f"{name} over"] = overshoot(served, RATE, RATE)
    figures[f"{name} used"] = len(served) / (RATE + RATE * SECONDS)
    figures[f"{name} refused"] = 1 - len(results[2][0]) / results[2][1]


def test_one_key_floods_three_inexact_hosts(redis_server, state_dir, figures):
    """The period is short, so that ten of them pass, and the rate is too low for leases."""
    burst, period, start = 250, 3, time.monotonic() + 2
    settings = start, 1000 / 3, f"{burst}/{period} seconds", 10 * period, False
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        hosts = [pool.submit(run_host, redis_server.url, state_dir / n, *settings) for n in "abc"]
    served = sorted((at, 1) for host in hosts for at in host.result()[0])
    figures["flood over"] = overshoot(served, burst / period, burst) / period
    figures["flood used"] = len(served) / (burst + 10 * burst)
