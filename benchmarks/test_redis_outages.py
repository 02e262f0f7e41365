"""Redis fails under traffic in which every request would ask it."""

import itertools
import time

import pytest

from benchmarks.report import Row, under
from pyguard import Rule
from tests.support.clients import WSGIClient

# How Redis breaks, and how it mends.
FAILURES = {
    "killed": (lambda server: server.stop(), lambda server: server.start()),
    "frozen": (lambda server: server.freeze(), lambda server: server.thaw()),
    "flushed": (
        lambda server: (server.client.flushall(), server.client.script_flush()),
        lambda server: None,
    ),
    "out of memory": (
        lambda server: server.client.config_set("maxmemory", 1),
        lambda server: server.client.config_set("maxmemory", 0),
    ),
}

ROWS = [
    Row(f"Redis {failure}: {what}", f"{failure} {figure}", target=target, unit=unit)
    for failure in FAILURES
    for what, figure, target, unit in [
        ("requests delayed", "delayed", under(5), "%"),  # an outage takes half a second to find
        ("longest delay", "longest", under(150), "ms"),  # redis_timeout is 100 ms
        ("fleet limits back", "back", under(5), "s"),
    ]
]

PER_SECOND = 500
DELAYED = 0.01  # seconds
BEFORE, BROKEN, LONGEST = 1, 15, 30  # seconds


@pytest.mark.parametrize("failure", FAILURES)
def test_outage(redis_server, make_guard, figures, failure):
    rules = [
        Rule(path, path=f"/{path}", rate="10/hour", key="query:user") for path in ("main", "after")
    ]
    client = WSGIClient(make_guard(*rules, redis=redis_server.url))
    users, took = itertools.count(), []

    def traffic(path, seconds):
        until = time.monotonic() + seconds
        while (began := time.monotonic()) < until:
            assert client.get(f"{path}?user={next(users)}").status == 200
            took.append(time.monotonic() - began)
            time.sleep(max(0, 1 / PER_SECOND - took[-1]))

    do_break, mend = FAILURES[failure]
    traffic("/main", BEFORE)
    assert redis_server.client.keys("*:rule:main:*")
    took.clear()
    do_break(redis_server)
    traffic("/main", BROKEN)
    mend(redis_server)
    mended = time.monotonic()
    while not redis_server.client.keys("*:rule:after:*"):
        assert time.monotonic() < mended + LONGEST
        traffic("/after", 0.05)
    figures[f"{failure} back"] = time.monotonic() - mended
    figures[f"{failure} longest"] = max(took)
    # Those that would have arrived during a delay have queued behind it.
    late = sum(1 + (each - DELAYED) * PER_SECOND for each in took if each > DELAYED)
    figures[f"{failure} delayed"] = late / max(late, len(took))
