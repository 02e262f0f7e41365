"""A semaphore that hosts share through Redis."""

import asyncio
import ctypes
import os
import sys
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from pyguard._redis import semaphores
from pyguard._runtime import activity
from pyguard._startup import open_parts
from tests.redis.hosts import connect, state, wait_for_redis
from tests.semaphore.holding import (
    KEY,
    LONG,
    Waiter,
    await_redis,
    await_waiters,
    figures,
    hold,
    in_redis,
    is_free,
)
from tests.support.lua54 import lua54
from tests.support.processes import run_python
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until, wait_until_async

pytestmark = pytest.mark.servers

ACL = "user app on >secret ~pyguard:* +@scripting +@read +@write +time"


def await_hosts(*guards):
    connect(*guards)
    wait_until(lambda: all(state(guard)["hosts"] == len(guards) for guard in guards))


def assert_shared(join, url):
    (_, first), (guard, second) = join(url, 3, 2), join(url, 3, 2)
    with hold(first, "a"), hold(second, "a"):
        assert not is_free(first, "a")
        with hold(first, "b"):
            assert not is_free(second, "c")
            waiter = Waiter(second, "c")
            wait_until(lambda: figures(guard)["fleet"] == {"in_use": 3, "waiting": 1})
        waiter.served().end()
    assert state(guard)["outages"] == 0


def test_hosts_share_the_limits_under_the_manuals_acl(join):
    with RedisServer(ACL) as server:
        assert_shared(join, server.url.replace("//", "//app:secret@"))


def test_hosts_share_the_limits_under_lua_54(join):
    with lua54() as server:
        assert_shared(join, server.url)
        assert server.errors == []


def test_hosts_share_the_limits_on_a_cluster(join, redis_cluster):
    assert_shared(join, redis_cluster.url)


def test_hosts_share_the_limits_behind_a_proxy(join, redis_twemproxy):
    assert_shared(join, redis_twemproxy.url)


def test_redis_sees_no_key_and_keeps_nothing_for_ever(join, redis_server, redis_proxy):
    with hold(join(redis_proxy.url, 1)[1], "+4915112345678"):
        assert 0 < redis_server.client.pttl(KEY) <= 24 * 3600 * 1000
    assert b"4915112345678" not in b"".join(redis_proxy.requests)


@pytest.mark.parametrize(
    "junk",
    [
        ("SET", "junk"),
        ("HSET", "places", "x", "recovers_at", "9" * 40, "host", "1 2", "other", ","),
        ("HSET", "places", "9" * 15, "recovers_at", "9" * 15, "host", f"1 {'9' * 30} {'f' * 28},"),
    ],
)
def test_junk_in_redis_is_replaced(join, redis_server, junk):
    redis_server.command(junk[0], KEY, *junk[1:])
    guard, engine = join(redis_server.url, 1)
    assert is_free(engine)
    assert state(guard)["outages"] == 0


def test_hosts_waiters_are_served_in_order_of_arrival(join, redis_server, long_life):
    engines = [join(redis_server.url, 1)[1] for _ in range(3)]
    waiters = []
    with hold(engines[0]):
        for host in (2, 0, 1, 2, 0):
            waiters.append(Waiter(engines[host]))
            await_redis(redis_server, 1, len(waiters))
    for number, waiter in enumerate(waiters):
        waiter.served()
        assert not any(later.has_slot for later in waiters[number + 1 :])
        waiter.end()


def test_slot_is_kept_for_another_hosts_waiter(join, redis_server, redis_proxy, long_life):
    near, far = join(redis_server.url, 2, 1)[1], join(redis_proxy.url, 2, 1)[1]
    with hold(near, "a"):
        with hold(near, "b"):
            held_back, waiter = Waiter(far, "a"), Waiter(far, "c")
            await_redis(redis_server, 2, 2)
            redis_proxy.stall()
        assert not is_free(near, "d")
        redis_proxy.release()
        waiter.served().end()
        await_redis(redis_server, 1, 1)
        assert is_free(near, "d")
    held_back.served().end()


def test_waiters_of_a_host_share_one_poll(join, redis_server):
    guard, engine = join(redis_server.url, 0)
    waiters = [Waiter(engine) for _ in range(10)]
    await_redis(redis_server, 0, 10)
    began, before = time.monotonic(), state(guard)["calls"]
    wait_until(lambda: state(guard)["calls"] > before + 5)
    assert state(guard)["calls"] - before <= (time.monotonic() - began) * 20 + 2
    guard.close()
    for waiter in waiters:
        waiter.end()


def test_long_queues_keep_few_places_in_redis_and_every_host_some(join, redis_server, long_life):
    hosts = [join(redis_server.url, 0) for _ in range(3)]

    def places():
        return [waiters for _, _, waiters in in_redis(redis_server)]

    async def main():
        slots = [engine.slot(wait=LONG) for _, engine in hosts for _ in range(1000)]
        tasks = [asyncio.ensure_future(slot.__aenter__()) for slot in slots]
        await wait_until_async(lambda: len(places()) == 3 and sum(places()) >= 2000)
        await wait_until_async(lambda: min(places()) >= 16)
        assert sum(places()) <= 2000 + 2 * 16
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    await_redis(redis_server, 0, 0)


def test_older_snapshot_that_arrives_late_changes_nothing(join, redis_server, long_life):
    guard, engine = join(redis_server.url, 1)
    late, replies = engine._fleet._call(engine._tickets, None)[1], []
    late.done = replies.append
    with hold(engine):
        guard._parts.store.router().send(late)
        wait_until(lambda: replies)
        assert not is_free(join(redis_server.url, 1)[1])


def test_sibling_that_made_no_decision_renews_a_holder_that_keeps_the_gil(
    join, redis_server, workers, short_life
):
    _, engine = join(redis_server.url, 1)

    def keep_the_gil():
        with engine.slot():
            ctypes.PyDLL(None).sleep(300)

    workers.start(keep_the_gil)
    await_redis(redis_server, 1)
    [(began, _, _)] = in_redis(redis_server)
    wait_until(lambda: [its for its in in_redis(redis_server) if its[0] > began + 2500 and its[1]])
    assert not is_free(join(redis_server.url, 1)[1])


def test_holder_that_blocks_its_gevent_hub_is_renewed(redis_server):
    done = run_python(f"""
        from time import sleep
        from gevent import monkey; monkey.patch_all()
        import pyguard, pyguard._redis.semaphores
        pyguard._redis.semaphores.LIFE_SECONDS = 2.0
        guard = pyguard.Guard("test", redis={redis_server.url!r}, redis_timeout=30)
        with (engine := guard.semaphore("engine", 1)).slot():
            granted = engine._tickets.answered
            while engine._tickets.answered < granted + 500_000:
                sleep(0.01)
    """)
    assert (done.stderr, done.returncode) == ("", 0)


def test_other_workers_ask_for_a_process_without_the_login(join, redis_server, monkeypatch):
    monkeypatch.setattr(semaphores, "_GRACE_SECONDS", 3600)
    monkeypatch.setattr(semaphores, "_PATIENCE_SECONDS", 3600)
    guard, _ = join(redis_server.url, 1)
    parts = open_parts(guard._parts.settings, without_login=frozenset({"redis"}))
    with closing(parts):
        with hold(engine := parts.semaphore("engine", {"limit": 1})):
            assert not is_free(engine)
            await_redis(redis_server, 1)
        await_redis(redis_server, 0)
        with hold(join(redis_server.url, 1)[1]):
            assert not is_free(engine)


def test_uwsgis_parent_asks_redis_and_starts_no_thread(
    join, redis_server, workers, long_life, tmp_path
):
    def in_parent():
        sys.modules["uwsgi"] = SimpleNamespace(masterpid=os.getpid)
        _, engine = join(redis_server.url, 2, state_dir=tmp_path / "uwsgi")
        with hold(engine):
            return is_free(engine), len(os.listdir("/proc/self/task"))

    with hold(join(redis_server.url, 2)[1]):
        assert workers.run(in_parent) == (False, 1)
        await_redis(redis_server, 1)


@pytest.mark.parametrize("has_decided", [False, True])
def test_living_host_frees_a_killed_workers_slot(
    join, redis_server, workers, long_life, monkeypatch, has_decided
):
    if not has_decided:
        monkeypatch.setattr(semaphores, "_OVERDUE", 0.0001)
    guard, engine = join(redis_server.url, 1)
    holder = workers.hold(lambda: hold(engine))
    if has_decided:
        connect(guard)
    holder.kill()
    await_redis(redis_server, 0)


def test_silent_host_loses_its_slots_and_its_waiters_turns(
    join, redis_server, workers, short_life, tmp_path
):
    def hold_and_wait():
        guard, engine = join(redis_server.url, 1, state_dir=tmp_path / "silent")
        held = hold(engine), Waiter(engine)
        await_redis(redis_server, 1, 1)
        return guard, held

    workers.hold(hold_and_wait).stop()
    Waiter(join(redis_server.url, 1)[1]).served().end()


def test_held_slot_keeps_a_host_active(join, redis_server, monkeypatch):
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    guard, engine = join(redis_server.url, 1)
    with hold(engine):
        watcher, calls = activity.Activity(engine._attachment.host), state(guard)["calls"]
        wait_until(lambda: state(guard)["calls"] > calls)
        wait_until(lambda: not watcher.is_idle())
    wait_until(watcher.is_idle)


@pytest.mark.parametrize("is_first_call", [False, True])
@pytest.mark.parametrize("in_use", [1, 2])
def test_slow_reply_is_waited_for(
    join, redis_server, redis_proxy, long_life, monkeypatch, in_use, is_first_call
):
    monkeypatch.setattr(semaphores, "_GRACE_SECONDS", 3600)
    monkeypatch.setattr(semaphores, "_PATIENCE_SECONDS", 3600)
    monkeypatch.setattr(semaphores, "_RENEWAL", 0.0001)  # the release may find the link down
    guard, engine = join(redis_proxy.url, 2, redis_timeout=0.1)
    if not is_first_call:
        connect(guard)
    with hold(join(redis_server.url, 2)[1], *range(in_use)):
        redis_proxy.hold_replies = True
        caller = Waiter(engine, wait=0)
        wait_until(lambda: state(guard)["outages"] and engine._fleet._cut_off)
        assert (caller.has_slot, caller.is_refused) == (False, False)
        redis_proxy.release()
        caller.end()
        assert caller.has_slot == (in_use < 2)
    await_redis(redis_server, 0)


def test_caller_with_no_reply_and_no_outage_is_refused_and_leaks_nothing(
    join, redis_server, redis_proxy, monkeypatch
):
    guard, engine = join(redis_proxy.url, 1)
    connect(guard)
    redis_proxy.hold_replies = True
    monkeypatch.setattr(semaphores, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(engine._fleet, "_timeout", 0.05)
    assert not is_free(engine)
    assert state(guard)["timeouts"] == 1
    redis_proxy.release()
    wait_until(lambda: not semaphores.in_use(engine._attachment.host))
    await_redis(redis_server, 0)


def test_lasting_silence_is_an_outage(join, redis_proxy, monkeypatch):
    monkeypatch.setattr(semaphores, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(semaphores, "_PATIENCE_SECONDS", 3600)
    _, engine = join(redis_proxy.url, 1, redis_timeout=0.1)
    redis_proxy.stall()
    with hold(engine):
        assert not is_free(engine)


def test_lost_reply_is_asked_for_again(join, redis_server, redis_proxy):
    guard, engine = join(redis_proxy.url, 1)
    connect(guard)
    redis_proxy.drop_replies = True
    waiter = Waiter(engine, wait=0)
    await_redis(redis_server, 1)
    redis_proxy.cut()
    redis_proxy.restore()
    waiter.served().end()
    wait_until(partial(is_free, join(redis_server.url, 1)[1]))


def test_task_cancelled_before_its_grant_arrives_leaks_nothing(
    join, redis_server, redis_proxy, long_life
):
    guard, engine = join(redis_proxy.url, 1)
    connect(guard)
    assert is_free(engine)
    await_redis(redis_server, 0)
    redis_proxy.hold_replies = True

    async def main():
        task = asyncio.ensure_future(engine.slot().__aenter__())
        await wait_until_async(lambda: in_redis(redis_server)[0][1] == 1)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    redis_proxy.release()
    await_redis(redis_server, 0)


def test_release_during_an_outage_reaches_redis_afterwards(
    join, redis_server, redis_proxy, long_life, monkeypatch
):
    monkeypatch.setattr(semaphores, "_RENEWAL", 0.0001)
    guard, engine = join(redis_proxy.url, 1)
    with hold(engine):
        redis_proxy.cut()
        wait_until(lambda: state(guard)["in_outage"])
    redis_proxy.restore()
    await_redis(redis_server, 0)


def test_in_an_outage_a_host_has_its_share_and_afterwards_registers_its_holders(join, redis_server):
    (guard, first), (other, second) = join(redis_server.url, 3), join(redis_server.url, 3)
    await_hosts(guard, other)
    with hold(first, "a", "b", "c"):
        redis_server.stop()
        wait_until(lambda: state(guard)["in_outage"] and state(other)["in_outage"])
        assert not is_free(first)
        with hold(second, "a", "b"):
            waiter = Waiter(second)
            await_waiters(other, 1)
            redis_server.start()
            await_redis(redis_server, 5, 1)
            wait_for_redis(guard, other)
        await_redis(redis_server, 3, 1)
    waiter.served().end()


def test_after_redis_loses_its_data_no_slot_is_given_until_holders_can_register(
    join, redis_server, long_life
):
    (_, first), (_, second) = join(redis_server.url, 3), join(redis_server.url, 3)
    assert is_free(second)
    wait_until(lambda: not semaphores.in_use(second._attachment.host))
    with hold(first, "a", "b"):
        redis_server.client.flushall()
        caller = Waiter(second, wait=0)
        wait_until(lambda: any(waiters for _, _, waiters in in_redis(redis_server)))
        first._fleet.send(first._tickets)  # its renewal
        await_redis(redis_server, 2, 1)
        redis_server.client.hset(KEY, "resumes_at", 0)
        caller.served()
        assert not is_free(second)
        caller.end()


def test_after_a_loss_of_data_a_host_gets_only_its_share_until_late_ones_can_register(
    join, redis_server, long_life
):
    (guard, first), (other, second) = join(redis_server.url, 4), join(redis_server.url, 4)
    await_hosts(guard, other)
    with hold(first, "a", "b"), hold(second, "a"):
        # The key is as it would be after the pause.
        redis_server.client.pipeline().flushall().hset(KEY, "places", 0).execute()
        with hold(second, "b"):
            assert not is_free(second)


def test_waiter_that_an_outage_served_begins_a_recovery(join, redis_server, long_life):
    (guard, first), (other, second) = join(redis_server.url, 4), join(redis_server.url, 4)
    await_hosts(guard, other)
    with hold(first, *"abcd"):
        waiter = Waiter(second)
        await_redis(redis_server, 4, 1)
        second._advance(2)  # as in an outage, from which the other host may not be back
        second._fleet.send(second._tickets)
        await_redis(redis_server, 5)
    await_redis(redis_server, 1)
    with hold(second):
        assert not is_free(second)
    waiter.served().end()


def test_idle_semaphore_makes_no_calls(join, redis_server, monkeypatch):
    monkeypatch.setattr(activity, "IDLE_SECONDS", 0.3)
    guard, engine = join(redis_server.url, 1)
    assert is_free(engine)
    wait_until(lambda: not semaphores.in_use(engine._attachment.host))
    calls = state(guard)["calls"]
    wait_until(lambda: guard._parts.store.router().is_idle)
    assert state(guard)["calls"] == calls
