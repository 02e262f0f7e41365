"""Marks the tests that start a server or the last release, which ``make check`` leaves out."""

import inspect
import re
from functools import cache
from types import FunctionType, ModuleType

import pytest

from tests.support import redis, released, servers, twemproxy, zookeeper

_FIXTURES = re.compile("redis_.*|.*zookeeper.*|released")
_HELPERS = (type, FunctionType, ModuleType)
_STARTERS = [
    servers.serve,
    redis.RedisServer,
    redis.one_node_cluster,
    redis.partial_cluster,
    twemproxy.twemproxy,
    zookeeper.ZooKeeperServer,
    released.ReleasedWorker,
    released.RELEASED,
]


@cache
def _imports_a_starter(module):
    """Itself, or through a helper from its own folder."""
    values = list(vars(module).values())
    for helper in {inspect.getmodule(each) for each in values if type(each) in _HELPERS}:
        if helper is not None and helper.__package__ == module.__package__:
            values += vars(helper).values()
    return any(value is starter for value in values for starter in _STARTERS)


def pytest_itemcollected(item):
    # A parameter may name a fixture, for `request.getfixturevalue`.
    names = [*item.fixturenames, *re.findall(r"\w+", item.name.partition("[")[2])]
    if _imports_a_starter(item.module) or any(map(_FIXTURES.fullmatch, names)):
        item.add_marker(pytest.mark.servers)
