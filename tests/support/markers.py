"""Marks the tests that start a server or the last release, which ``make check`` leaves out."""

import inspect
import re
from functools import cache
from types import FunctionType

import pytest

from tests.support import redis, released, servers, zookeeper

_FIXTURES = re.compile("redis_.*|.*zookeeper.*|released")
_STARTERS = [
    servers.serve,
    redis.RedisServer,
    zookeeper.ZooKeeperServer,
    released.ReleasedWorker,
    released.RELEASED,
]


@cache
def _imports_a_starter(module):
    """Itself, or through a helper from its own folder."""
    values = list(vars(module).values())
    helpers = {inspect.getmodule(each) for each in values if type(each) in (type, FunctionType)}
    for helper in helpers:
        if helper is not None and helper.__package__ == module.__package__:
            values += vars(helper).values()
    return any(value is starter for value in values for starter in _STARTERS)


def pytest_itemcollected(item):
    if _imports_a_starter(item.module) or any(map(_FIXTURES.fullmatch, item.fixturenames)):
        item.add_marker(pytest.mark.servers)
