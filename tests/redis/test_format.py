"""Keys and values are a stored format: during a deploy, two releases share them.

Every release must read the values of every other: see tests/upgrade.
"""

import time

import pytest

from pyguard import Rule
from tests.support.clients import WSGIClient
from tests.support.redis import RedisServer


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def connect(server, make_guard):
    server.client.flushall()
    return lambda *rules, name="shop": make_guard(
        *rules, name=name, redis=server.url, redis_timeout=20, clock=None
    )


def buckets(server):
    return [key.decode() for key in server.bucket_keys()]


@pytest.mark.parametrize(
    ("key", "digest"),
    [
        ("", "00121b4912d7515f"),
        ("+15550100", "618821a3021b85a7"),
        ("é{x}", "7fc8578d27d9bf13"),
        (b"\xff", "1af25a4d2e7f6e75"),
        (7, "7f40efe32cd2074d"),
        (("a", 1), "8669d79e68893fb0"),
    ],
)
def test_limiter_key(server, connect, key, digest):
    assert connect().limiter("sms", "5/hour").allow(key)
    assert buckets(server) == [f"pyguard:1:shop:limiter:sms:3600000000:{digest}"]


@pytest.mark.parametrize(
    ("key", "peer", "digest"),
    [
        ("ip", "203.0.113.1", "da8766248eb492d8"),
        ("ip", "2001:db8::1", "082b1529a28352c1"),
        ("global", "203.0.113.1", "eb01dc510d775f3e"),
        ("header:X-Device", "203.0.113.1", "9a671eb218afffc2"),
        ("header:X-Missing", "203.0.113.1", "d8b00d5f2e0d2c52"),
        ("query:user", "203.0.113.1", "2716d35e78f31957"),
        ("cookie:session", "203.0.113.1", "705b12403990205b"),
        ("param:id", "203.0.113.1", "5f18643dcfcf35b4"),
        (["ip", "query:user"], "203.0.113.1", "e3e27cbe43fda40b"),
        (lambda request: request.method, "203.0.113.1", "51f827d8e3549831"),
    ],
)
def test_rule_key(server, connect, key, peer, digest):
    client = WSGIClient(connect(Rule("login", path="/a/<id>", rate="1/hour; 9/day", key=key)))
    client.get("/a/7?user=ann", peer=peer, headers={"X-Device": "d", "Cookie": "session=s"})
    assert buckets(server) == [
        f"pyguard:1:shop:rule:login:{period}:{digest}" for period in (3600000000, 86400000000)
    ]


def test_names_are_escaped(server, connect):
    assert connect(name="a:{b}").limiter("c *é", "5/hour").allow()
    assert buckets(server)[0].startswith("pyguard:1:a%3A%7Bb%7D:limiter:c%20%2A%C3%A9:3600000000:")


@pytest.mark.parametrize(
    ("rate", "debt"),
    [
        ("5/hour", b"720000000 50000000 3600000000000"),
        ("7/day", b"12342857142 78571429 86400000000000"),
    ],
)
def test_value_that_is_written(server, connect, rate, debt):
    assert connect().limiter("sms", rate).allow()
    written_at, rest = server.client.get(*buckets(server)).split(b" ", 1)
    assert rest == debt
    assert int(written_at) / 1e6 == pytest.approx(time.time(), abs=60)


def test_value_that_is_read(server, connect):
    limiter = connect().limiter("sms", "5/hour")
    assert limiter.allow()
    ten_minutes_ago = int((time.time() - 600) * 1e6)
    server.client.set(*buckets(server), f"{ten_minutes_ago} 3600000000 0 3600000000000")
    assert limiter.peek().reset_after == pytest.approx(3000, abs=60)
