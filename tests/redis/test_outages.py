import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from pyguard import Rule
from pyguard._redis import link, probe, store, wire
from pyguard._redis.link import Link
from pyguard._redis.wire import HOSTS
from pyguard.middleware import ASGIMiddleware, WSGIMiddleware
from tests.redis.hosts import (
    connect,
    has_debits,
    logged,
    make_host,
    only_line,
    served,
    short_timeout,
    state,
    wait_for_redis,
)
from tests.support.clients import call_asgi, call_wsgi, make_environ, make_scope
from tests.support.redis import RedisServer
from tests.support.running import in_loop
from tests.support.waiting import wait_until, wait_until_async

__all__ = ["make_host"]

THREE_RULES = [Rule(name, rate="50/day") for name in "abc"]


def view(environ, start_response):
    start_response("200 OK", [])
    return []


async def async_view(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


def statuses(guard, count):
    return [call_wsgi(WSGIMiddleware(view, guard), make_environ()).status for _ in range(count)]


def commands(fault, cure):
    return lambda s: s.command(*fault.split()), lambda s: s.command(*cure.split())


def demote(server):
    server.command("REPLICAOF", server.address[0], server.spare_port)


def lock(server):
    server.command("CONFIG", "SET", "requirepass", "changed")
    server.command("CLIENT", "KILL", "TYPE", "normal")


def reload_slowly(server):
    server.client.mset({f"filler{i}": f"{i}-{'abcdefghij'}" for i in range(20_000)})
    server.command("SAVE")
    with (server.directory / "redis.conf").open("a") as settings:
        settings.write("key-load-delay 10000\nloading-process-events-interval-bytes 1024\n")
    server.stop()
    server.start(wait=False)


def end_loading(server):
    (server.directory / "dump.rdb").unlink()
    server.restart()


FAULTS = {
    "killed": (RedisServer.stop, RedisServer.start),
    "frozen": (RedisServer.freeze, RedisServer.thaw),
    "out of memory": commands("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
    "read-only": (demote, lambda s: s.command("REPLICAOF", "NO", "ONE")),
    "no replicas": commands(*(f"CONFIG SET min-replicas-to-write {n}" for n in (1, 0))),
    "may not SET": commands("ACL SETUSER default -set", "ACL SETUSER default +set"),
    "loading": (reload_slowly, end_loading),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_outage_is_logged_twice_and_gives_no_fresh_burst(redis_server, make_host, caplog, fault):
    begin, end = FAULTS[fault]
    guard = make_host(redis_server.url, Rule("day", rate="10/day"))
    connect(guard)
    assert statuses(guard, 4) == [200] * 4
    begin(redis_server)
    with short_timeout(guard) if fault == "frozen" else nullcontext():
        assert statuses(guard, 20) == [200] * 6 + [429] * 14
        wait_until(lambda: state(guard)["in_outage"])
    time.sleep(0.7)  # it tries again meanwhile, which must not be taken for recovery
    assert state(guard)["in_outage"]
    end(redis_server)
    wait_until(lambda: "Redis is back" in caplog.text)
    assert served(guard, make_host(redis_server.url)) == 3
    (_, unavailable), (_, back) = logged(caplog)
    assert "Redis is unavailable" in unavailable
    assert "Redis is back" in back
    assert state(guard)["outages"] == 1


def test_host_started_while_redis_loads_names_that_cause(redis_server, make_host, caplog):
    reload_slowly(redis_server)

    def is_loading():
        return b"Loading RDB" in (redis_server.directory / "log").read_bytes()

    wait_until(is_loading)
    assert served(make_host(redis_server.url)) == 3
    level, message = only_line(caplog)
    assert (level, "loading" in message.lower()) == ("WARNING", True)


def test_redis_that_is_down_at_start_is_joined_later(redis_server, make_host):
    redis_server.stop()
    hosts = make_host(redis_server.url), make_host(redis_server.url)
    assert served(*hosts) == 6
    redis_server.start()
    wait_for_redis(*hosts)
    assert served(*hosts) == 3


@pytest.mark.parametrize("down_first", [False, True])
def test_missing_password_is_an_error_however_the_outage_began(
    redis_server, make_host, caplog, down_first
):
    guard = make_host(redis_server.url)
    connect(guard)
    if down_first:
        redis_server.stop()
        wait_until(lambda: state(guard)["in_outage"])
        with (redis_server.directory / "redis.conf").open("a") as settings:
            settings.write("requirepass changed\n")
        redis_server.start(wait=False)
    else:
        lock(redis_server)
    [error] = wait_until(lambda: [text for level, text in logged(caplog) if level == "ERROR"])
    assert "auth" in error.lower()
    assert served(guard) == 3
    assert len(logged(caplog)) <= 2


@pytest.mark.parametrize("command", ["get", "set", "pttl", "del", "time"])
def test_user_who_lacks_a_command_is_told_at_once(redis_server, make_host, caplog, command):
    redis_server.command("ACL", "SETUSER", "default", f"-{command}")
    guard = make_host(redis_server.url)
    guard.limiter("connect", "1/day").peek()
    level, _ = only_line(caplog)
    assert (level, served(guard)) == ("ERROR", 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"on_outage": "share"}, 6),
        ({"on_outage": "local"}, 12),
        ({"on_outage": "deny"}, 0),
        ({"key": "global"}, 6),
        ({}, 12),
    ],
)
def test_on_outage_applies_to_what_was_left(redis_server, make_host, options, expected):
    rule = Rule("day", rate="20/day", **options)
    guard, other = (make_host(redis_server.url, rule) for _ in range(2))
    connect(guard, other)
    wait_until(lambda: state(guard)["hosts"] == 2)
    assert statuses(other, 7) + statuses(guard, 1) == [200] * 8
    redis_server.stop()
    found = statuses(guard, 20)
    assert found.count(200) == expected
    assert set(found[expected:]) == {429 if expected else 503}


@pytest.mark.parametrize("warm", [False, True])
def test_requests_stop_waiting_for_a_silent_redis(redis_proxy, make_host, warm):
    guard = make_host(redis_proxy.url, *THREE_RULES, redis_timeout=1)
    if warm:
        connect(guard)
    redis_proxy.drop_requests = True
    assert statuses(guard, 30) == [200] * 30
    assert state(guard)["timeouts"] <= 2


def test_three_rules_take_one_round_trip(redis_proxy, make_host):
    guard = make_host(redis_proxy.url, *THREE_RULES)
    statuses(guard, 1)
    redis_proxy.requests.clear()
    assert statuses(guard, 10) == [200] * 10
    calls = b"".join(redis_proxy.requests).split(b"\r\nEVAL")
    assert [call.count(b":rule:") for call in calls if b":rule:" in call] == [3] * 10


def test_charge_whose_reply_is_lost_is_not_made_again(redis_server, redis_proxy, make_host):
    guard = make_host(redis_proxy.url)
    connect(guard)
    redis_proxy.drop_replies = True
    with ThreadPoolExecutor() as pool:
        allowed = pool.submit(guard.limiter("ten", "10/day").allow, "key")
        wait_until(lambda: redis_server.bucket_keys("ten"))
        redis_proxy.cut()
    assert allowed.result()
    redis_proxy.restore()
    wait_for_redis(guard)
    assert make_host(redis_server.url).limiter("ten", "10/day").peek("key").remaining == 9


def test_redis_may_die_between_a_request_and_its_refund(redis_server, make_host):
    guard = make_host(redis_server.url, Rule("a", rate="1/day", charge_when=lambda s: s != 200))

    def killing(environ, start_response):
        redis_server.stop()
        return view(environ, start_response)

    assert call_wsgi(WSGIMiddleware(killing, guard), make_environ()).status == 200
    assert statuses(guard, 3) == [200] * 3


@pytest.mark.parametrize("command", ["SCRIPT FLUSH", "FLUSHALL"])
def test_flush_is_no_outage(redis_server, make_host, caplog, command):
    hosts = make_host(redis_server.url), make_host(redis_server.url)
    assert served(*hosts) == 3
    redis_server.command(*command.split())
    assert served(*hosts) == 3
    assert logged(caplog) == []


@pytest.mark.parametrize("damage", ["PERSIST", "SET junk", "RPUSH junk"])
def test_damaged_keys_are_repaired(redis_server, make_host, caplog, damage):
    guard, client = make_host(redis_server.url), redis_server.client
    limiter = guard.limiter("ten", "10/day")
    assert limiter.allow("key")
    keys = redis_server.bucket_keys() + wait_until(lambda: client.keys("*:hosts"))
    command, *arguments = damage.split()
    for key in keys:
        steps = client.pipeline()
        if arguments:
            steps.delete(key)
        steps.execute_command(command, key, *arguments).execute()
    assert limiter.allow("key")
    wait_until(lambda: [client.pttl(key) > 0 for key in keys] == [True, True])
    assert logged(caplog) == []


def test_large_cost_on_a_large_limit_takes_one_small_key(redis_server, make_host):
    limiter = make_host(redis_server.url).limiter("big", "100000/day")
    assert [limiter.allow("key", cost) for cost in (85_000, 10_000, 10_000)] == [True, True, False]
    [key] = redis_server.bucket_keys()
    assert redis_server.client.strlen(key) < 80


@pytest.mark.parametrize("warm", [False, True])
@in_loop
async def test_event_loop_serves_others_while_redis_is_slow(redis_proxy, make_host, warm):
    guard = make_host(redis_proxy.url, Rule("slow", path="/slow", rate="5/day"))
    app = ASGIMiddleware(async_view, guard)
    if warm:
        connect(guard)
    redis_proxy.delay, calls = 60, state(guard)["calls"]
    slow = asyncio.create_task(call_asgi(app, make_scope("/slow")))
    await wait_until_async(lambda: state(guard)["calls"] > calls)
    assert (await call_asgi(app, make_scope("/free"))).status == 200
    assert not slow.done()
    redis_proxy.restore()
    assert (await slow).status == 200
    assert state(guard)["outages"] == 0


def test_worker_that_is_slow_to_send_does_not_blame_redis(redis_proxy, make_host, monkeypatch):
    other, busy = make_host(redis_proxy.url), make_host(redis_proxy.url)
    connect(other, busy)
    assert served(other, key="spent") == 3
    send, delays = Link._send, []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(delays))

    def delayed(link, call):  # as by other threads that have the interpreter
        if b":limiter:" in call.key:
            delays.append(21)
        send(link, call)

    monkeypatch.setattr(Link, "_send", delayed)
    for module in (link, store, wire):
        monkeypatch.setattr(module, "time", clock)
    redis_proxy.delay = 0.05
    assert not busy.limiter("three", "3/day").allow("spent")
    assert state(busy)["outages"] == 0


def test_replies_that_a_worker_has_yet_to_read_are_no_outage(redis_tls, certificate, make_host):
    files = f"ssl_ca_certs={certificate}&ssl_certfile={certificate}"
    guard = make_host(f"rediss://127.0.0.1:{redis_tls.spare_port}?{files}")
    connect(guard)
    router, replies = guard._parts.store._own_session().router, []
    with router.lock:  # its thread gets no turn, and each reply comes in a TLS record of its own
        for number in range(1, 4):
            router.send(HOSTS.call([b"count"], [b"%d" % number], replies.append))
            wait_until(lambda number=number: redis_tls.command("ZCARD", "count") == number)
        redis_tls.command("PING")
        router.catch_up(lambda: len(replies) == 3)
    assert (replies, state(guard)["outages"]) == ([b"1", b"2", b"3"], 0)


def test_worker_that_is_slow_to_connect_does_not_cut_its_host_off(
    redis_server, make_host, monkeypatch, caplog
):
    may_connect, open_wire = threading.Event(), probe.connect
    monkeypatch.setattr(probe, "connect", lambda *args: may_connect.wait(20) and open_wire(*args))
    guard = make_host(redis_server.url, *THREE_RULES)
    with short_timeout(guard):
        assert statuses(guard, 20) == [200] * 20
    assert state(guard)["timeouts"] <= 6  # half a second of them
    may_connect.set()
    other = make_host(redis_server.url, *THREE_RULES)
    wait_until(lambda: state(guard)["connected"] and not has_debits(guard))
    assert statuses(other, 40).count(200) == 30
    assert guard.stats()["redis"]["outages"] == 0
    assert "Redis" not in caplog.text
