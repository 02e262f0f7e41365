import pytest

from pyguard._control import sync_loop
from pyguard._control.redis import store
from pyguard._redis import link
from tests.redis.junk.impostor import impostor_of
from tests.support.redis import RedisServer


@pytest.fixture(scope="package")
def redis_server():
    """One for all these tests, which each flush it."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def impostor(redis_server):
    redis_server.client.flushall()
    with impostor_of(redis_server) as impostor:
        yield impostor


@pytest.fixture(autouse=True)
def quick_recovery(monkeypatch):
    monkeypatch.setattr(link, "_MIN_BACKOFF", 0.002)
    monkeypatch.setattr(link, "_MAX_BACKOFF", 0.002)
    monkeypatch.setattr(store.RedisControlStore, "rejoin_seconds", 0)
    monkeypatch.setattr(sync_loop, "_PASS", 0.005)
