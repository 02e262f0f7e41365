"""The tests in this folder run against both stores."""

import pytest


@pytest.fixture(params=["zookeeper_fleet", "redis_fleet"])
def fleet(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(fleet, request):
    """In front of the fleet's store, with ``hosts`` of its own."""
    if fleet.store == "ZooKeeper":
        return request.getfixturevalue("zookeeper_proxy")
    proxy = request.getfixturevalue("redis_proxy")
    proxy.hosts = proxy.url
    return proxy
