"""``guard.reset()`` starts a host afresh, and leaves its fleet alone."""

import pytest

from pyguard import Overloaded, Rule
from tests.support.clients import WSGIClient
from tests.support.waiting import wait_until


def fail(breaker):
    with breaker.permit() as permit:
        permit.fail()


def test_every_worker_starts_afresh(make_guard, state_dir):
    first, second = (make_guard(Rule("all", rate="2/day"), state_dir=state_dir) for _ in "ab")
    engine, forced = first.breaker("engine", min_calls=2), first.breaker("forced")
    new = first.stats()
    assert WSGIClient(first).statuses(3) == [200, 200, 429]
    fail(engine), fail(engine)
    forced.force("open")
    first.publish('[[rules]]\nname = "all"\nrate = "0/day"')
    second.reset()
    assert first.stats() == new
    assert WSGIClient(first).statuses(3) == [200, 200, 429]
    fail(engine)
    assert engine.state == "closed"


def test_every_bucket_of_a_full_table_refills(make_guard):
    guard = make_guard(max_keys=200)
    limiter = guard.limiter("once", "1/day")
    for key in range(2000):
        limiter.allow(key)
    guard.reset()
    assert guard.stats()["keys"]["evictions"] == 0
    assert all(limiter.peek(key).remaining == 1 for key in range(2000))
    assert [limiter.allow(key) for key in [*range(50)] * 2] == [True] * 50 + [False] * 50


def test_call_in_flight_keeps_its_slot_and_its_result_is_forgotten(make_guard):
    guard = make_guard()
    breaker = guard.breaker("engine", concurrency=1, min_calls=1)
    with breaker.permit() as permit:
        guard.reset()
        with pytest.raises(Overloaded):
            breaker.permit()
        permit.fail()
    assert breaker.state == "closed"
    breaker.permit()


def test_each_reset_amid_traffic_grants_one_burst_at_most(make_guard, workers):
    guard = make_guard()
    limiter = guard.limiter("five", "5/day")

    def work(index):
        if index == 0:
            for _ in range(200):
                guard.reset()
            return 0
        return sum(limiter.allow() for _ in range(20_000))

    assert 5 <= sum(workers.race(3, work)) <= 5 * 201


def test_guard_that_is_off_or_closed_can_be_reset(make_guard, state_dir):
    running, closed = (make_guard(state_dir=state_dir) for _ in "ab")
    assert running.limiter("once", "1/day").allow()
    closed.close()
    closed.reset()
    make_guard(state_dir=state_dir, enabled=False).reset()
    assert not running.limiter("once", "1/day").allow()


def test_buckets_in_redis_stay(make_guard, redis_server):
    guard = make_guard(redis=redis_server.url, redis_timeout=20, clock=None)
    limiter = guard.limiter("once", "1/day")
    assert [limiter.allow(), limiter.allow()] == [True, False]
    guard.reset()
    assert not limiter.allow()


def test_live_config_in_zookeeper_stays(make_guard, shared_zookeeper, tmp_path, caplog):
    def host(name):
        options = {"zookeeper": shared_zookeeper.hosts, "state_dir": tmp_path / name}
        return make_guard(name="reset", clock=None, **options)

    guard = host("a")
    wait_until(lambda: guard.breaker("engine").force("open"))
    guard.reset()
    assert guard.breaker("engine").state == "open"
    assert caplog.text.count("is open") == 1  # it was never closed, even for a moment
    joiner = host("b")
    wait_until(lambda: joiner.breaker("engine").state == "open")
