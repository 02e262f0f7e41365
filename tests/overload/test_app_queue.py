"""A queue inside the app with no rule: what must not look like one, and whom one must spare."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import pytest

from pyguard._overload.pools import pool_waiting
from tests.overload.simulated_pool import (
    LOADS,
    SEEDS,
    UNLIMITED,
    Service,
    changing,
    fixed,
    lognormal,
    mixed,
    steps,
)

SLOW_BUT_HEALTHY = {
    "model calls": lognormal(4, 0.4),
    "long polls": mixed(0.02, 10, 0.3),
    "only long polls": fixed(8),
    "uploads": lambda rng, now: rng.uniform(1, 2),
    "ever slower": lambda rng, now: 0.05 * (1 + now) * rng.uniform(0.9, 1.1),
    "slower in steps": changing(0.05, 3, 0.2, 6, 0.5, 9, 1),
}


@pytest.fixture(params=SEEDS, ids="seed{}".format)
def service(request, plain_door):
    return lambda *args, door=plain_door, **more: Service(door, request.param, *args, **more)


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("work", SLOW_BUT_HEALTHY)
def test_slow_service_with_no_queue_sheds_nothing(service, work, load):
    assert service(UNLIMITED, SLOW_BUT_HEALTHY[work]).run(LOADS[load], 20).shed == []


def test_storm_of_long_polls_is_no_surge(service):
    found = service(UNLIMITED, changing(0.02, 5, 10))
    assert found.run(steps(20, 5, 600), 20).shed == []


def test_backlog_of_a_background_job_is_no_queue(service, plain_door):
    found = service(UNLIMITED, fixed(5), door=lambda _: plain_door(lambda: 1000))
    assert found.run(steps(400), 10).shed == []


def test_backlog_that_goes_while_no_request_ends_was_not_theirs(service, plain_door):
    def lookups():
        return int(400 * found.now) if found.now < 0.3 else 0

    found = service(UNLIMITED, fixed(5), door=lambda _: plain_door(lookups))
    assert found.run(steps(400), 10).shed[-1] < 0.4


def test_pools_are_not_read_while_requests_end_as_they_come(service, plain_door):
    calls = []
    found = service(40, fixed(0.05), door=lambda _: plain_door(lambda: calls.append(1) or 0))
    found.run(steps(200), 2)
    calls.clear()
    found.run(steps(200), 12)
    assert calls == []


@pytest.mark.parametrize("seconds", [0.002, 0.05])
def test_route_that_does_not_use_the_pool_is_served(service, seconds):
    found = service(4, fixed(0.05)).offer(steps(100), 20, "/cache", fixed(seconds), False)
    found.run(steps(40, 5, 400), 20, lambda rng: f"/orders/{rng.randrange(9999)}/items")
    assert found.served("/cache", since=7) >= 0.99
    assert found.good(10, 20) - found.good(10, 20, "/cache") > 0.9 * 80


@pytest.mark.parametrize("seconds", [0.02, 0.6])
def test_other_routes_are_served_while_one_hangs(service, seconds):
    found = service(40, changing(0.05, 5, 1e6), threads=40)
    found.offer(steps(50), 20, "/other", fixed(seconds), False).run(steps(100), 20, "/hangs")
    assert found.served("/other", since=10) >= 0.99
    assert "/hangs" in found.shed_paths


def test_invented_paths_do_not_get_round_the_limit(service):
    found = service(4, fixed(0.05))
    found.run(steps(40, 5, 800), 15, lambda rng: "/" + "".join(rng.choices("abcé\U0001f600", k=12)))
    assert found.good(10, 15) > 0.9 * 80


@pytest.mark.parametrize("seed", [0, 2])
def test_hits_of_a_cache_do_not_excuse_its_misses(plain_door, seed):
    found = Service(plain_door, seed, 4, fixed(0.05), bypass=0.9).run(steps(400, 5, 2400), 15)
    assert found.good(10, 15) > 0.9 * 80


def test_queue_is_found_among_long_polls(service):
    found = service(4, fixed(0.05)).offer(steps(10), 60, "/poll", fixed(20), False)
    assert found.run(steps(40, 30, 400), 60, "/orders").good(40, 60, "/orders") > 0.85 * 80


def test_few_slow_requests_that_fill_the_pool_are_a_queue(service):
    found = service(4, fixed(0.05)).offer(steps(4), 12, work=changing(0.05, 5, 2))
    assert found.run(steps(40), 12).shed[0] > 5


def test_size_of_the_pool_is_known_only_with_a_queue(service):
    found = service(8, fixed(0.05)).run(steps(100), 5)
    assert found.door.app_queue.workers() == 0
    assert 5 <= found.run(steps(800), 8).door.app_queue.workers() <= 10


def test_reset_forgets_the_queue_and_the_requests_in_it(service):
    found = service(4, fixed(0.05)).run(steps(400), 5)
    found.door.guard.reset()
    found.shed.clear()
    assert found.run(steps(40), 10).shed == []
    assert found.run(steps(400), 16).good(13, 16) > 0.9 * 80


def test_backlog_of_an_executor_counts_except_in_its_own_threads():
    before, started, go = pool_waiting(), threading.Event(), threading.Event()

    def first():
        started.set()
        go.wait()
        return pool_waiting()

    with ThreadPoolExecutor(1) as executor:
        inside = executor.submit(first)
        started.wait()
        for _ in range(3):
            executor.submit(int)
        outside = pool_waiting()
        go.set()
        assert (outside - before, inside.result() - before) == (3, 0)


def test_calls_that_wait_for_a_thread_of_anyio_count():
    async def main():
        limiter = anyio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        async with limiter:
            calls = asyncio.gather(*(anyio.to_thread.run_sync(int) for _ in range(3)))
            while limiter.statistics().tasks_waiting < 3:
                await asyncio.sleep(0)
            waiting = pool_waiting()
        await calls
        return waiting

    assert asyncio.run(main()) - pool_waiting() == 3
