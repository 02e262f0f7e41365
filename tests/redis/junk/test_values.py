"""Whatever is stored under our keys, the scripts run, and their replies can be read."""

import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import Rule
from pyguard._control.redis.store import RedisControlStore
from pyguard._control.store import Write
from pyguard._redis import semaphores
from pyguard._redis.client import Client
from pyguard._redis.settings import parse_deployment
from pyguard._redis.wire import HOSTS
from tests.redis.hosts import state
from tests.redis.junk.strategies import NUMBERS, TEXT, WORDS
from tests.support.clients import PEER, WSGIClient
from tests.support.waiting import wait_until

OWN, OTHER = b"%016x" % 1, b"%016x" % 2
LIMITS = {
    "slow": {"rate": "10/year"},
    "fast": {"rate": "99999999/second"},
    "two": {"rate": "7/hour; 100/day"},
    "calendar": {"rate": "10/month", "window": "calendar"},
    "ban": {"rate": "10/hour", "ban": "1h"},
}
OTHER_TYPES = st.sampled_from([("SET", 1), ("LPUSH", 1), ("HSET", 1, 1), ("ZADD", "inf", 1)])


def spaced(*words):
    return st.tuples(*words).map(b" ".join)


def now_in(text, per_second):
    return text.replace(b"NOW", b"%d" % (time.time() * per_second))


TIMES = st.just(b"NOW") | NUMBERS
BUCKETS = st.one_of(
    spaced(TIMES, NUMBERS, NUMBERS, NUMBERS),
    st.tuples(NUMBERS, st.just(b"9999") | WORDS).map(b".".join),
    st.just(b"ban") | TEXT,
)


def hashes(fields, values):
    """A command that stores such a hash, or a value of another type."""
    pairs = st.lists(st.tuples(st.sampled_from(fields) | WORDS, values | TEXT), min_size=1)
    return pairs.map(lambda pairs: ("HSET", *sum(pairs, ()))) | OTHER_TYPES


def store_junk(server, key, command):
    words = [now_in(word, 1000) if isinstance(word, bytes) else word for word in command[1:]]
    server.client.flushall()
    server.command(command[0], key, *words)


@pytest.fixture
def client(redis_server):
    with closing(Client(parse_deployment(redis_server.url), 20)) as client:
        yield client


def store_of(server):
    return closing(RedisControlStore(parse_deployment(server.url), b"", int(OWN)))


@pytest.fixture
def guard(make_guard, redis_server):
    rules = [Rule(name, path=f"/{name}", **settings) for name, settings in LIMITS.items()]
    return make_guard(*rules, redis=redis_server.url, redis_timeout=20)


@pytest.fixture
def keys(guard, redis_server):
    """By rule, the keys of one client's buckets and of its ban."""
    redis_server.client.flushall()
    for name in LIMITS:
        guard.buckets(name).charge(PEER, 10**9)
        WSGIClient(guard).get(f"/{name}")
    wait_until(lambda: len(redis_server.bucket_keys()) == len(LIMITS) + 2)
    return {name: redis_server.bucket_keys(name) for name in LIMITS}


@given(
    name=st.sampled_from([*LIMITS]),
    junk=BUCKETS,
    methods=st.lists(st.sampled_from(["check", "peek", "charge", "refund"]), max_size=3),
)
def test_buckets(guard, keys, redis_server, clock, name, junk, methods):
    buckets = guard.buckets(name)
    buckets.reset(PEER)
    clock.advance(3)  # past any lease, and any cached refusal
    redis_server.client.mset(dict.fromkeys(keys[name], now_in(junk, 10**6)))
    for method in methods:
        getattr(buckets, method)(PEER)
    assert WSGIClient(guard).get(f"/{name}").status in (200, 429)
    buckets.reset(PEER)
    assert buckets.peek(PEER).allowed
    assert state(guard)["outages"] == 0


ENTRIES = st.lists(WORDS | st.just(b"a" * 28), max_size=4).map(b"".join)
SNAPSHOTS = spaced(NUMBERS, TIMES, st.tuples(ENTRIES, ENTRIES).map(b",".join))


@given(junk=hashes([OWN, OTHER, b"places", b"resumes_at", b"recovers_at"], SNAPSHOTS | TIMES))
def test_semaphores(redis_server, client, junk):
    store_junk(redis_server, "key", junk)
    numbers = [b"%d" % number for number in (10**15, 5, 2, 1, 10_000, 0)]
    reply = client.run(semaphores._SCRIPT, [b"key"], [OWN, *numbers, b"b" * 28, b"a" * 28])
    assert semaphores._REPLY.fullmatch(reply)


SCORES = st.floats(allow_nan=False)


@given(junk=st.tuples(st.just("ZADD"), SCORES, WORDS, SCORES, WORDS) | OTHER_TYPES)
def test_count_of_hosts(redis_server, client, junk):
    store_junk(redis_server, "key", junk)
    assert client.run(HOSTS, [b"key"], [OWN]) == b"1"


SUBJECTS = [b"rules", b"rules/", b"overrides/", b"overrides/a", b"blocks/00", b"blocks/\xff"]


@given(junk=hashes([b"root", b"revision", *SUBJECTS], TIMES | spaced(TIMES, TEXT)))
def test_live_config(redis_server, junk):
    store_junk(redis_server, "live", junk)
    with store_of(redis_server) as store:
        for subject in ("rules", "overrides/a", "blocks/00"):
            store.read()
            assert store.write([Write(subject, {}, 1)]).versions
            assert store.read().entries[subject].data == b'{"format": 1}'


@given(junk=hashes([OWN, OTHER, b"tally", b"counted", b"asked"], spaced(TIMES, TEXT)))
def test_votes(redis_server, junk):
    store_junk(redis_server, "votes", junk)
    with store_of(redis_server) as store:
        assert store.exchange_votes(["engine"]).hosts in (1, 2)
        assert store.members()[OWN.decode()].votes == ["engine"]
        store.ask()
        store.exchange_votes(["engine"])
        assert store.last_ask()


@given(junk=hashes([OWN, OTHER, OWN + b":report", OTHER + b":report"], spaced(TIMES, NUMBERS)))
def test_reports(redis_server, junk):
    store_junk(redis_server, "reports", junk)
    with store_of(redis_server) as store:
        assert store.send_report(b"report", 60)
        assert store.reports()[OWN.decode()].data == b"report"
