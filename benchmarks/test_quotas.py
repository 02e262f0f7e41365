"""What ``per_key``, a calendar window and a ban add to a request, with many clients in turn."""

import itertools

import pytest
from werkzeug.test import create_environ

from benchmarks.report import Added, Row, at_most, under
from benchmarks.test_middleware import LOOSE, wsgi_app
from pyguard import Rule
from pyguard.middleware import WSGIMiddleware

ROWS = [
    Row(
        "10,000 per_key entries, to a request from one of 4,096 of them",
        Added("named", "plain"),
        target=under(200),
    ),
    Row("The same, from one of 4,096 other keys", Added("unnamed", "plain"), target=under(200)),
    Row("A calendar window, to a rule", Added("calendar", "plain")),
    Row("A ban, to a rule", Added("ban", "plain")),
    Row("Redis calls for each request, with a ban", "ban calls", target=at_most(100), unit="%"),
    Row("A ban, to a request through Redis", Added("Redis ban", "Redis plain"), unit="us"),
]

KEYS = [f"{number:032x}" for number in range(20_000)]
VARIANTS = {
    "plain": {},
    "named": {"per_key": dict.fromkeys(KEYS[:10_000], LOOSE)},
    "unnamed": {"per_key": dict.fromkeys(KEYS[10_000:], LOOSE)},
    "calendar": {"window": "calendar"},
    "ban": {"ban": "15m"},
}


def time_requests(time_statement, name, guard):
    environs = [create_environ("/", headers={"X-Api-Key": key}) for key in KEYS[:4096]]
    time_statement(
        name,
        "b''.join(app(next(environs).copy(), start_response))",
        app=WSGIMiddleware(wsgi_app, guard),
        environs=itertools.cycle(environs),
        start_response=lambda status, headers: None,
    )
    assert guard.stats()["requests"]["refused"] == 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_request(time_statement, make_guard, variant):
    rule = Rule("plan", rate=LOOSE, key="header:X-Api-Key", **VARIANTS[variant])
    time_requests(time_statement, variant, make_guard(rule))


@pytest.mark.parametrize("variant", ["plain", "ban"])
def test_request_through_redis(time_statement, make_guard, redis_server, figures, variant):
    """An outage would flatter it, so a slow answer is waited for."""
    rule = Rule("plan", rate="1000/minute", key="header:X-Api-Key", **VARIANTS[variant])
    guard = make_guard(rule, redis=redis_server.url, redis_timeout=10)
    time_requests(time_statement, f"Redis {variant}", guard)
    stats = guard.stats()
    assert stats["redis"]["outages"] == 0
    figures[f"{variant} calls"] = stats["redis"]["calls"] / stats["requests"]["served"]
