import itertools

import pytest

from pyguard._redis import semaphores


@pytest.fixture
def join(make_guard, tmp_path):
    """Make another host. Its timeout is so long that no slow reply is decided without Redis."""
    numbers = itertools.count()

    def join(url, limit=None, per_key=None, **options):
        options = {"redis_timeout": 30, "state_dir": tmp_path / f"host{next(numbers)}"} | options
        guard = make_guard(redis=url, clock=None, **options)
        return guard, guard.semaphore("engine", limit, per_key)

    return join


@pytest.fixture(params=["host", pytest.param("redis", marks=pytest.mark.servers)])
def make(request, join):
    """Make a guard and its semaphore, without Redis and then with it."""
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    return lambda *limits, **options: join(url, *limits, **options)


@pytest.fixture
def short_life(monkeypatch):
    monkeypatch.setattr(semaphores, "LIFE_SECONDS", 2.0)


@pytest.fixture
def long_life(monkeypatch):
    """No slot expires or is renewed, so only what a test means to bring it back can."""
    monkeypatch.setattr(semaphores, "LIFE_SECONDS", 3600.0)
