"""Helpers for the Redis tests: hosts, and checks of whether Redis or the fallback decides."""

import itertools
import threading
from contextlib import contextmanager

import pytest

from pyguard._redis.link import SILENT_SECONDS
from pyguard._redis.store import _in_debt
from tests.support.waiting import wait_until

_names = itertools.count()


@pytest.fixture
def make_host(make_guard, tmp_path):
    """Make another host of one service. The default timeout is too long for a test to reach."""

    def make(redis, *rules, redis_timeout=20):
        options = {"redis": redis, "redis_timeout": redis_timeout, "clock": None}
        return make_guard(*rules, state_dir=tmp_path / f"host{next(_names)}", **options)

    return make


@contextmanager
def short_timeout(guard):
    """A short redis_timeout, only while Redis is meant to miss it: a busy machine could, too."""
    store = guard._parts.store
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_seconds", 0.1)
        patch.setattr(store._own_session().router, "silence", SILENT_SECONDS)
        yield


def link_of(guard):
    return guard._parts.store._own_session().router.link_for(b"")


def links_through(proxy):
    """Count the connections that workers have made for buckets. Live config has its own."""
    return b"".join(proxy.requests).count(b"$5\r\nprobe\r\n")


def has_debits(guard):
    """Whether the host has debits that Redis has yet to acknowledge."""
    store = guard._parts.store
    return bool(store.batches) or store in _in_debt


def state(guard):
    return guard.stats()["redis"]


def connect(*guards):
    for guard in guards:
        guard.limiter("connect", "1/day").peek()
    wait_for_redis(*guards)


def wait_for_redis(*guards):
    wait_until(
        lambda: not any(g._parts.store.disconnected or state(g)["in_outage"] for g in guards)
    )


def served(*guards, key=None):
    """Count what a limit of 3 serves, on a new key by default: 3 if shared, or 3 for each host."""
    key = key or f"{{key}}{next(_names)}"
    return sum(guard.limiter("three", "3/day").allow(key) for guard in guards * 4)


def logged(caplog):
    return [(r.levelname, r.getMessage()) for r in caplog.records if r.name == "pyguard"]


def only_line(caplog):
    """Requests stop waiting for Redis before the reason is logged."""
    [line] = wait_until(lambda: logged(caplog))
    return line


def link_threads():
    return {thread for thread in threading.enumerate() if thread.name == "pyguard-redis"}
