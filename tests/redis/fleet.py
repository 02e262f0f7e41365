"""Helpers for tests with the default ``redis_timeout``, which any call on a busy machine can miss.

So these tests count the decisions made without Redis, and look at what it holds in the end.
"""

import itertools
from typing import NamedTuple

import pytest

from tests.redis.hosts import state
from tests.support.waiting import wait_until

_numbers = itertools.count()


@pytest.fixture
def join(make_guard, tmp_path):
    """Make another host of one service, and return it once Redis has answered it in time."""

    def join(url, *rules):
        state_dir = tmp_path / f"host{next(_numbers)}"
        guard = make_guard(*rules, redis=url, state_dir=state_dir, clock=None)
        wait_until_answered(guard)
        return guard

    return join


def wait_until_answered(*guards):
    for guard in guards:
        wait_until(
            lambda g=guard: g.limiter("warm", "1/day", on_outage="deny").allow(next(_numbers))
        )
        wait_until(lambda g=guard: not state(g)["in_outage"])


class Verdict(NamedTuple):
    is_admitted: bool
    has_missed: bool  # its call timed out, or its host was in an outage


def decide(guard, allow):
    before, is_admitted, after = state(guard), allow(), state(guard)
    has_missed = any(before[count] != after[count] for count in ("timeouts", "outages"))
    return Verdict(bool(is_admitted), has_missed or before["in_outage"])


def take_turns(hosts, allow, rounds):
    """The verdicts of ``allow(host)`` on each host in turn."""
    return [decide(host, lambda h=host: allow(h)) for host in list(hosts) * rounds]


def admitted(verdicts):
    return sum(each.is_admitted for each in verdicts)


def assert_exact(verdicts, limit):
    """Of more requests than the limit, only those that Redis did not answer may pass it."""
    assert limit <= admitted(verdicts) <= limit + sum(each.has_missed for each in verdicts)


def buckets(server, name):
    """The whole tokens that each of a rule's or a limiter's buckets lacks, by its Redis key."""
    found = {}
    for key in server.bucket_keys(name):
        if value := server.client.get(key):
            _, debt, count, _ = value.split()
            found[key] = round(int(debt) * int(count[:-7]) / int(key.split(b":")[-2]))
    return found


def spent(servers, name):
    """The tokens that Redis has been told of, in all buckets of this name."""
    return sum(sum(buckets(server, name).values()) for server in servers)


def assert_spent(servers, hosts, **expected):
    """Wait until Redis has these totals, and see that the hosts have no more to send."""

    def totals():
        return {name: spent(servers, name) for name in expected}

    try:
        wait_until(lambda: totals() == expected)
    finally:
        for host in hosts:
            host.close()
        assert totals() == expected


def script_calls(server):
    stats = server.client.info("commandstats")
    return sum(its["calls"] for name, its in stats.items() if "eval" in name)
