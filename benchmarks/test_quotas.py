"""What ``per_key``, a calendar window, a ban and a deadline add to a request."""

from werkzeug.test import create_environ

from benchmarks.report import Added, Row, at_most, under
from benchmarks.test_middleware import in_rotation
from pyguard import Rule

ROWS = [
    Row(
        "10,000 per_key entries, to a request from one of 4,096 of them",
        Added("named", "plain"),
        target=under(200),
    ),
    Row("The same, from one of 4,096 other keys", Added("unnamed", "plain"), target=under(200)),
    Row("A calendar window, to a rule", Added("calendar", "plain")),
    Row("A ban, to a rule", Added("ban", "plain")),
    Row("A deadline in a header, to a request", Added("header", "plain")),
    Row("Redis calls for each request, with a ban", "ban calls", target=at_most(100), unit="%"),
    Row("A ban, to a request through Redis", Added("Redis ban", "Redis plain"), unit="us"),
]

KEYS = [f"{number:032x}" for number in range(20_000)]
VARIANTS = {
    "plain": {},
    "named": {"per_key": dict.fromkeys(KEYS[:10_000], "2000000/day")},
    "unnamed": {"per_key": dict.fromkeys(KEYS[10_000:], "2000000/day")},
    "calendar": {"window": "calendar"},
    "ban": {"ban": "15m"},
}


def environs(**headers):
    return [create_environ("/", headers={"X-Api-Key": key, **headers}) for key in KEYS[:4096]]


def plan(variant, rate):
    return Rule("plan", rate=rate, key="header:X-Api-Key", **VARIANTS[variant])


def test_request(time_in_turns, make_guard):
    guards = {name: make_guard(plan(name, "1000000/day"), name=name) for name in VARIANTS}
    requests = environs()
    calls = {name: in_rotation(guard, requests) for name, guard in guards.items()}
    calls["header"] = in_rotation(guards["plain"], environs(**{"X-Request-Timeout-Ms": "2000"}))
    time_in_turns(calls, batch=4096)
    for guard in guards.values():
        assert guard.stats()["requests"]["refused"] == guard.stats()["requests"]["shed"] == 0


def test_request_through_redis(time_in_turns, make_guard, redis_server, figures):
    """An outage would flatter it, so a slow answer is waited for."""
    options = {"redis": redis_server.url, "redis_timeout": 10}
    guards = {
        name: make_guard(plan(name, "1000/hour"), name=name, **options) for name in ("plain", "ban")
    }
    calls = {f"Redis {name}": in_rotation(guard, environs()) for name, guard in guards.items()}
    time_in_turns(calls, rounds=40, batch=1024)
    stats = guards["ban"].stats()
    assert stats["redis"]["outages"] == stats["requests"]["refused"] == 0
    figures["ban calls"] = stats["redis"]["calls"] / stats["requests"]["served"]
