"""Helpers for the Redis tests: hosts, and checks of whether Redis or the fallback decides."""

import itertools
import threading
from contextlib import contextmanager

import pytest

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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard._parts.store, "_seconds", 0.1)
        yield


def record_sleeps(guard, monkeypatch):
    """Return a list that collects the seconds for which callers are told to sleep for Redis."""
    await_reply, sleeps = type(guard._parts.store).await_reply, []

    def recording(*args):
        for seconds in await_reply(*args):
            sleeps.append(seconds)
            yield seconds

    monkeypatch.setattr(type(guard._parts.store), "await_reply", recording)
    return sleeps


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
