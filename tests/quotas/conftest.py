import itertools

import pytest

from tests.redis.hosts import connect
from tests.support.lua54 import lua54
from tests.support.redis import RedisServer

_numbers = itertools.count()


@pytest.fixture(scope="package")
def shared_servers():
    with RedisServer() as redis, lua54() as other:
        yield {"redis": redis, "lua54": other}


@pytest.fixture
def server(shared_servers):
    shared_servers["redis"].client.flushall()
    return shared_servers["redis"]


@pytest.fixture
def join(make_guard, tmp_path):
    """Make another host of the service on this Redis. No call of the test can time out."""

    def join(server, *rules, **options):
        state_dir = tmp_path / f"host{next(_numbers)}"
        guard = make_guard(
            *rules, redis=server.url, redis_timeout=20, state_dir=state_dir, **options
        )
        connect(guard)
        return guard

    return join


@pytest.fixture(
    params=["host", *(pytest.param(each, marks=pytest.mark.servers) for each in ("redis", "lua54"))]
)
def anywhere(request, make_guard, join):
    """Like ``make_guard``: with no server, on Redis, and on the Lua that Dragonfly has."""
    if request.param == "host":
        yield make_guard
        return
    server = request.getfixturevalue("shared_servers")[request.param]
    server.client.flushall()
    yield lambda *rules, **options: join(server, *rules, **options)
    assert not getattr(server, "errors", ())
