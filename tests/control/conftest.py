import logging

import pytest

from pyguard._control import sync_loop
from tests.control.fleet.hosts import RedisFleet, ZooKeeperFleet


@pytest.fixture
def make_guard(make_guard, state_dir):
    """The guards of a test are workers of one host."""
    return lambda *rules, **options: make_guard(*rules, state_dir=state_dir, **options)


@pytest.fixture
def logged(caplog):
    """The messages so far, of any logger and level, that hold some text."""
    caplog.set_level(logging.NOTSET + 1)
    return lambda text="": [message for message in caplog.messages if text in message]


@pytest.fixture
def zookeeper_fleet(shared_zookeeper, tmp_path, clock):
    with ZooKeeperFleet(tmp_path, clock) as fleet:
        yield fleet.use(shared_zookeeper.hosts, shared_zookeeper.client())


@pytest.fixture
def redis_fleet(redis_server, tmp_path, clock, monkeypatch):
    """Its hosts in this process poll often, to keep the tests short."""
    monkeypatch.setattr(sync_loop, "_PASS", 0.05)
    with RedisFleet(tmp_path, clock) as fleet:
        yield fleet.use(redis_server.url, redis_server.client)
