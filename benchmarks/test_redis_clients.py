"""A limit for each client, with 100,000 clients in turn, beside limits (fixed window).

A decision's time is the longer of the clock's and the whole process's CPU time, until Redis has
acknowledged every debit. So it counts the background threads.
"""

import itertools
import multiprocessing
import statistics
import time
from contextlib import contextmanager

import limits
import pytest

from benchmarks.report import Row, at_least
from tests.redis.hosts import has_debits
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

RATE = "1000/minute"
SLOW_RATE = "100/hour"  # whose buckets are still there at the client's next turn

ROWS = [
    Row("Redis, exact, against limits", "exact near", "limits near", at_least(1.5), "us"),
    Row("Redis, exact=False, against limits", "inexact near", "limits near", at_least(10), "us"),
    Row("Redis 1 ms away, exact, against limits", "exact far", "limits far", unit="us"),
    Row("Redis 1 ms away, exact=False", "inexact far", "limits far", at_least(100), "us"),
    *[
        Row(
            f"Redis's {what}, {how}{note}",
            f"{name} {scene} {figure}",
            f"limits {scene} {figure}",
            target if (scene, figure) == ("near", "script") else None,
            "us",
        )
        for scene, note in [("near", ""), ("slow", f", at {SLOW_RATE}")]
        for figure, what in [("script", "time in scripts"), ("cpu", "whole CPU time")]
        for name, how, target in [
            ("exact", "exact", at_least(0.5)),
            ("inexact", "exact=False", at_least(1)),
        ]
    ],
]

KEYS = [f"client-{number}" for number in range(100_000)]
ROUNDS = 5


def _run_proxy(target, pipe):
    with Proxy(target) as proxy:
        proxy.round_trip = 0.001
        pipe.send(proxy.port)
        pipe.recv()


@contextmanager
def far_away(server):
    """The proxy has its own process, or it would compete for this one's interpreter."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_run_proxy, args=(server.address, theirs)
    )
    process.start()
    try:
        yield f"redis://127.0.0.1:{ours.recv()}"
    finally:
        ours.send(None)
        process.join()


@pytest.fixture(params=["near", "far", "slow"])
def scene(request):
    return request.param


@pytest.fixture
def url(redis_server, scene):
    if scene == "far":
        with far_away(redis_server) as url:
            yield url
    else:
        yield redis_server.url


@pytest.fixture
def measure(redis_server, scene, figures):
    def redis_seconds():
        info = redis_server.client.info("all")
        scripts = [info.get(f"cmdstat_{name}", {}).get("usec", 0) for name in ("eval", "evalsha")]
        return sum(scripts) / 1e6, info["used_cpu_sys"] + info["used_cpu_user"]

    def measure(name, decide, count, is_busy=lambda: False):
        keys, rounds = itertools.cycle(KEYS), []
        for size in [len(KEYS) if scene == "slow" else count, *[count] * ROUNDS]:
            before, began, cpu = redis_seconds(), time.perf_counter(), time.process_time()
            assert all(map(decide, itertools.islice(keys, size)))
            wait_until(lambda: not is_busy())
            took = max(time.perf_counter() - began, time.process_time() - cpu)
            spent = [now - then for now, then in zip(redis_seconds(), before, strict=True)]
            rounds.append([each / size for each in (took, *spent)])
        medians = map(statistics.median, zip(*rounds[1:], strict=True))
        for suffix, median in zip(("", " script", " cpu"), medians, strict=True):
            figures[f"{name} {scene}{suffix}"] = median

    return measure


@pytest.mark.parametrize("exact", [True, False])
def test_pyguard(make_guard, url, scene, measure, exact):
    guard = make_guard(redis=url)
    limiter = guard.limiter("bench", SLOW_RATE if scene == "slow" else RATE, exact=exact)
    count = (1000 if scene == "far" else 20_000) if exact else 500_000
    measure("exact" if exact else "inexact", limiter.allow, count, lambda: has_debits(guard))
    # A decision made without Redis would flatter it.
    assert guard.stats()["redis"]["outages"] == 0
    assert guard.stats()["redis"]["timeouts"] < count / 1000


def test_limits(url, scene, measure):
    peer = limits.strategies.FixedWindowRateLimiter(limits.storage.storage_from_string(url))
    rate = limits.parse(SLOW_RATE if scene == "slow" else RATE)
    measure("limits", lambda key: peer.hit(rate, key), 1000 if scene == "far" else 20_000)
