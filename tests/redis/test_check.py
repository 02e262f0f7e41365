"""``pyguard check --connect`` fails wherever a request would not have Redis's answer."""

from contextlib import contextmanager
from functools import partial

import pytest

from pyguard.cli import main
from tests.redis.hosts import state
from tests.support.redis import HOST, RedisServer, one_node_cluster, partial_cluster, sentinels
from tests.support.twemproxy import twemproxy

ACL = "~pyguard:* +@scripting +@read +@write +time"  # as in docs/guide/fleet.md


@contextmanager
def server(*settings, login="", rest="", round_trip=0):
    with RedisServer(*settings) as redis:
        redis.proxy.round_trip = round_trip
        yield f"redis://{login}{HOST}:{redis.proxy.port}{rest}"


def user(rules, rest=""):
    return partial(server, f"user app on >pw {rules}", login="app:pw@", rest=rest)


@contextmanager
def stopped():
    with RedisServer() as redis:
        redis.stop()
        yield redis.url


@contextmanager
def replica():
    with sentinels() as group:
        yield group.replica.url


@contextmanager
def sentinel(service):
    with sentinels() as group:
        yield group.url.replace("/main", f"/{service}")


@contextmanager
def sharded(rest="", *, has_dead_shard=False):
    with twemproxy() as group:
        if has_dead_shard:
            group.shards[1].stop()
        yield group.url + rest


@contextmanager
def endpoint():
    with one_node_cluster(forbid_slots=True) as node:
        yield node.url


@contextmanager
def dead_primary():
    with partial_cluster(size=2) as group:
        group.nodes[1].stop()
        yield group.nodes[0].url


WORKING = {
    "documented ACL": user(ACL),
    "one endpoint": endpoint,
    "twemproxy": sharded,
    "sentinel": partial(sentinel, "main"),
}
BROKEN = {
    "stopped": stopped,
    "wrong password": partial(server, "user app on >pw +@all ~*", login="app:other@"),
    "no scripts": user(f"{ACL} -@scripting"),
    "no EVALSHA": user(f"{ACL} -evalsha"),
    "no TIME": user(f"{ACL} -time"),
    "no SET": user(f"{ACL} -set"),
    "no GET": user(f"{ACL} -get"),
    "no SELECT": user(ACL, "/1"),
    "other keys": user(ACL.replace("pyguard", "app")),
    "full": partial(server, "maxmemory 1"),
    "too few replicas": partial(server, "min-replicas-to-write 1"),
    "replica": replica,
    "too far": partial(server, round_trip=0.11),
    "unknown service": partial(sentinel, "other"),
    "dead primary": dead_primary,
    "dead shard": partial(sharded, has_dead_shard=True),
    "twemproxy with a database": partial(sharded, "/1"),
}


@pytest.fixture
def check(tmp_path, capsys):
    def check(url, *lines):
        path = tmp_path / "pyguard.toml"
        path.write_text("\n".join(['name = "test"', f'redis = "{url}"', *lines, ""]))
        return main(["check", str(path), "--connect"]), capsys.readouterr().err

    return check


@pytest.mark.parametrize("deployment", WORKING.values(), ids=WORKING)
def test_it_passes_where_requests_are_answered(check, make_guard, deployment):
    with deployment() as url:  # with time to spare, since a busy machine is no fault of Redis
        assert check(url, 'redis_timeout = "20s"') == (0, "")
        guard = make_guard(redis=url, redis_timeout=20, clock=None)
        assert all(map(guard.limiter("l", "9/day", on_outage="deny").allow, range(20)))
        assert state(guard)["outages"] == 0


@pytest.mark.parametrize("deployment", BROKEN.values(), ids=BROKEN)
def test_it_fails_where_requests_are_not(check, make_guard, deployment):
    with deployment() as url:
        status, complaint = check(url)
        assert (status, complaint[:23], complaint.count("\n")) == (1, "pyguard: Redis failed: ", 1)
        limiter = make_guard(redis=url, clock=None).limiter("l", "9/day", on_outage="deny")
        assert not all(map(limiter.allow, range(20)))
