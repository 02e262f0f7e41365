"""What shedding adds to a request that has not queued, and what fairness adds to that."""

import socket

import pytest
from werkzeug.test import create_environ

from benchmarks.callers import HEADERS, LOOSE
from benchmarks.report import Added, Row, at_most
from benchmarks.test_middleware import PATH, in_rotation
from pyguard import Overload, Rule

ROWS = [
    Row('Overload with key="global", added to a rule', Added("unfair", "no Overload")),
    Row("Fairness, added to that", Added("fair", "unfair"), target=at_most(150)),
]
SETTINGS = {"no Overload": None, "unfair": Overload(0.25, key="global"), "fair": Overload(0.25)}
CLIENTS = 1000


@pytest.fixture
def connection():
    """One that a listening socket has accepted, as gunicorn gives to the app."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        yield accepted


def test_overload(time_in_turns, make_guard, connection):
    rule = Rule("address", rate=LOOSE)
    guards = {name: make_guard(rule, name=name, overload=its) for name, its in SETTINGS.items()}
    environ = create_environ(PATH, headers=HEADERS) | {"gunicorn.socket": connection}
    environs = [environ | {"REMOTE_ADDR": f"11.0.{n >> 8}.{n & 255}"} for n in range(CLIENTS)]
    calls = {name: in_rotation(guard, environs) for name, guard in guards.items()}
    time_in_turns(calls, batch=5 * CLIENTS)
    for name, guard in guards.items():
        stats = guard.stats()
        assert stats["requests"]["shed"] == 0
        assert SETTINGS[name] is None or sum(stats["overload"]["queue_age"]["counts"]) > CLIENTS
