"""Marks the tests that start a server or the last release, which ``make check`` leaves out."""

import inspect
import re
from functools import cache
from types import FunctionType, ModuleType

import pytest

from tests.support import released, servers

_FIXTURES = re.compile("redis_.*|.*zookeeper.*|released")
_HELPERS = (type, FunctionType, ModuleType)
_STARTERS = [servers.serve, released.ReleasedWorker, released.RELEASED]
_OF_SERVERS = [f"tests.support.{name}" for name in ("lua54", "redis", "twemproxy", "zookeeper")]


def _is_starter(value):
    is_of_a_server = type(value) in (type, FunctionType) and value.__module__ in _OF_SERVERS
    return is_of_a_server or any(value is starter for starter in _STARTERS)


@cache
def _imports_a_starter(module):
    """Itself, or through a helper from its own folder."""
    values = list(vars(module).values())
    for helper in {inspect.getmodule(each) for each in values if type(each) in _HELPERS}:
        if helper is not None and helper.__package__ == module.__package__:
            values += vars(helper).values()
    return any(map(_is_starter, values))


def pytest_itemcollected(item):
    # A parameter may name a fixture, for `request.getfixturevalue`.
    names = [*item.fixturenames, *re.findall(r"\w+", item.name.partition("[")[2])]
    if _imports_a_starter(item.module) or any(map(_FIXTURES.fullmatch, names)):
        item.add_marker(pytest.mark.servers)
