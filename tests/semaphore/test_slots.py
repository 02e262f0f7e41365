"""What holds on one host, with Redis and without."""

import asyncio
import gc
import itertools
import random
import signal
import threading
import time
from contextlib import closing

import pytest
import trio

from pyguard import Overloaded
from pyguard._native.shm.semaphore import MAX_WAITERS
from tests.semaphore.holding import LONG, Waiter, await_waiters, figures, hold, is_free
from tests.support.processes import run_python, shared_numbers
from tests.support.waiting import wait_until, wait_until_async

pytestmark = pytest.mark.usefixtures("long_life")


def test_no_more_than_the_limit_are_held(make):
    guard, engine = make(2)
    with hold(engine, "a", "b"), pytest.raises(Overloaded) as refusal:
        hold(engine, "c")
    assert (refusal.value.name, refusal.value.cause, refusal.value.status) == (
        "engine",
        "slot",
        503,
    )
    hold(engine, "c", "d").close()
    assert [figures(guard)[each] for each in ("served", "refused", "in_use")] == [4, 1, 0]


@pytest.mark.parametrize("limit", [None, 4])
def test_each_key_has_its_own_limit(make, limit):
    _, engine = make(limit, 2)
    with hold(engine, 7, "7", ("b", 1)):
        assert [is_free(engine, key) for key in (7, ("b", 1), "c")] == [False, True, True]


def test_error_in_the_block_releases_the_slot(make):
    _, engine = make(1)
    with pytest.raises(KeyError), engine.slot():
        raise KeyError
    assert is_free(engine)


def test_slot_that_is_dropped_is_released(make):
    _, engine = make(1)
    engine.slot().__enter__()
    gc.collect()
    assert is_free(engine)


def test_slot_serves_one_block_at_a_time(make):
    _, engine = make(2)
    slot = engine.slot()
    for _ in range(2):
        with slot, pytest.raises(RuntimeError, match="in use"):
            slot.__enter__()
    hold(engine, "a", "b").close()


def test_wait_that_runs_out_is_refused_and_leaves_the_queue(make):
    guard, engine = make(1)
    with hold(engine), pytest.raises(Overloaded):
        hold(engine, wait="20ms")
    assert figures(guard)["waiting"] == 0
    assert is_free(engine)


def test_fake_clock_ends_a_wait(make_guard, clock):
    guard = make_guard()
    with hold(engine := guard.semaphore("engine", 1)):
        waiter = Waiter(engine)
        await_waiters(guard, 1)
        wait_until(lambda: clock.advance(LONG) or waiter.is_refused)


def test_processes_are_served_in_order_of_arrival(make, workers):
    guard, engine = make(1)
    order = shared_numbers(6)

    def take_turn(number):
        with engine.slot(wait=LONG):
            order[0] += 1
            order[order[0]] = number

    with hold(engine):
        for number in range(1, 6):
            workers.start(take_turn, number)
            await_waiters(guard, number)
    for worker in workers:
        worker.result()
    assert list(order) == [5, 1, 2, 3, 4, 5]


def test_newcomer_does_not_take_a_slot_that_is_a_waiters(make, workers):
    guard, engine = make(1)
    with hold(engine):
        waiter = workers.start(lambda: hold(engine, wait=LONG).close())
        await_waiters(guard, 1)
        waiter.stop()
    assert not is_free(engine)
    waiter.resume()
    waiter.result()
    assert is_free(engine)


def test_waiter_held_back_by_its_key_holds_up_nobody(make):
    guard, engine = make(2, 1)
    with hold(engine, "a"):
        with hold(engine, "b"):
            first = Waiter(engine, "a")
            await_waiters(guard, 1)
            second = Waiter(engine, "c")
            await_waiters(guard, 2)
        second.served().end()
        assert is_free(engine, "d")
        assert not first.has_slot
    first.served().end()


def test_killed_holder_and_killed_waiter_hold_up_nobody(make, workers):
    guard, engine = make(1)
    holder = workers.hold(lambda: hold(engine))
    dead = workers.start(lambda: hold(engine, wait=LONG))
    await_waiters(guard, 1)
    waiter = Waiter(engine)
    await_waiters(guard, 2)
    dead.kill()
    holder.kill()
    waiter.served().end()


def test_forked_child_neither_releases_nor_keeps_its_parents_slot(make, workers):
    _, engine = make(1)
    held = hold(engine)
    assert workers.run(lambda: held.close() or is_free(engine)) is False
    workers.hold(lambda: is_free(engine))
    assert not is_free(engine)
    held.close()
    assert is_free(engine)


def test_limits_hold_under_races_and_kills(make, workers):
    guard, engine = make(3, 2)
    inside, counts = shared_numbers(6), shared_numbers(2)  # workers' visits; turns and excesses

    def work(number):
        choices = random.Random(number)
        for visit in itertools.count():
            key = choices.choice([1, 2])
            try:
                with engine.slot(key, choices.choice([0, 0.003, 5])):
                    inside[number] = visit * 10 + key
                    time.sleep(0)
                    # Only those that were there at both looks were surely there together.
                    looks = zip(list(inside), list(inside), strict=True)
                    keys = [its % 10 for was, its in looks if its == was != 0]
                    if len(keys) > 3 or keys.count(key) > 2:
                        counts[1] = 1
                    inside[number] = 0
                    counts[0] += 1
            except Overloaded:
                pass

    running = [workers.start(work, number) for number in range(6)]
    for number in range(6):
        wait_until(lambda goal=counts[0] + 100: counts[0] > goal)
        running[number].stop()
        inside[number] = 0
        running[number].kill()
        running[number] = workers.start(work, number)
    for worker in running:  # all first, or one would seem to be inside when its slot has come back
        worker.stop()
    for worker in running:
        worker.kill()
    assert counts[1] == 0
    hold(engine, 1, 1, 2, wait=LONG).close()
    wait_until(lambda: figures(guard)["in_use"] == figures(guard)["waiting"] == 0)


def test_signal_handlers_exception_at_any_moment_leaks_nothing(make, workers):
    guard, engine = make(1)

    def interrupted():
        is_armed, times = [], random.Random(1)

        def interrupt(*_):
            if is_armed:
                is_armed.clear()
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        kept = []  # with their frames, so that no slot is released just by being collected
        for _ in range(150):
            hold(engine, wait=LONG).close()
            try:
                is_armed.append(True)
                signal.setitimer(signal.ITIMER_REAL, times.uniform(1e-5, 1e-3))
                while is_armed:
                    with engine.slot(wait=LONG):
                        pass
            except KeyboardInterrupt as error:
                kept.append(error)
        return figures(guard)["in_use"], figures(guard)["waiting"]

    assert workers.run(interrupted) == (0, 0)


def test_tasks_are_served_in_order_and_cancelled_ones_leak_nothing(make):
    guard, engine = make(1)
    order = []

    async def take_turn(number):
        async with engine.slot(wait=LONG):
            order.append(number)
            await asyncio.sleep(3600 if number == 0 else 0)

    async def main():
        tasks = [asyncio.create_task(take_turn(number)) for number in range(40)]
        await wait_until_async(lambda: order and figures(guard)["waiting"] == 39)
        for task in tasks[::-2] + tasks[:1]:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    assert is_free(engine)  # the host's first sync is over, so tasks arrive in their order
    asyncio.run(main())
    assert order == list(range(0, 40, 2))
    assert is_free(engine)


def test_waiter_whose_loop_is_closed_under_it_leaves_the_queue(make):
    guard, engine = make(1)

    async def take_turn():
        async with engine.slot(wait=LONG):
            pass

    with hold(engine), closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda *_: None)  # it would report the task
        loop.create_task(take_turn())
        loop.run_until_complete(wait_until_async(lambda: figures(guard)["waiting"] == 1))
        loop.close()
        wait_until(lambda: gc.collect() >= 0 and figures(guard)["waiting"] == 0)
    assert is_free(engine)


def test_full_queue_refuses_at_once_but_not_one_that_need_not_wait(make):
    guard, engine = make(None, 1)

    async def take_turn(key):
        async with engine.slot(key, LONG):
            return True

    async def main():
        async with engine.slot("a"):
            tasks = [asyncio.create_task(take_turn("a")) for _ in range(MAX_WAITERS)]
            await wait_until_async(lambda: figures(guard)["waiting"] == MAX_WAITERS)
            with pytest.raises(Overloaded):
                await take_turn("a")
            assert await take_turn("b")
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())


def test_trio_tasks_wait_and_are_cancelled(make):
    _, engine = make(1)
    served = []

    async def take_turn():
        async with engine.slot(wait=LONG):
            await trio.sleep(0.001)
            served.append(True)

    async def main():
        async with trio.open_nursery() as nursery, engine.slot():
            for _ in range(3):
                nursery.start_soon(take_turn)
            with trio.move_on_after(0.02):
                await take_turn()

    trio.run(main)
    assert len(served) == 3
    assert is_free(engine)


def test_greenlets_wait_without_blocking_each_other(make):
    deployment = make(1)[0]._parts.settings.redis
    url = deployment and "redis://{host}:{port}".format(**deployment.options)
    done = run_python(f"""
        from gevent import monkey; monkey.patch_all()
        import gevent, pyguard
        engine = pyguard.Guard("green", redis={url!r}, redis_timeout=30).semaphore("engine", 2)
        inside, most = [], []
        def work():
            with engine.slot(wait="1h"):
                inside.append(1); gevent.sleep(0.005); most.append(len(inside)); inside.pop()
        gevent.joinall([gevent.spawn(work) for _ in range(10)], raise_error=True)
        print(len(most), max(most) <= 2)
    """)
    assert (done.stdout, done.stderr, done.returncode) == ("10 True\n", "", 0)


def test_blocked_event_loop_does_not_hold_up_a_threads_turn(make):
    guard, engine = make(2)
    is_blocked, may_go = threading.Event(), threading.Event()

    async def main():
        task = asyncio.ensure_future(engine.slot(wait=LONG).__aenter__())
        await wait_until_async(lambda: figures(guard)["waiting"] == 1)
        is_blocked.set()
        may_go.wait()
        await task

    with hold(engine, "a", "b"):
        loop = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
        loop.start()
        wait_until(is_blocked.is_set)
        waiter = Waiter(engine)
        await_waiters(guard, 2)
    waiter.served().end()
    may_go.set()
    loop.join()


def test_closed_guard_admits_its_waiters_and_everyone_after(make):
    guard, engine = make(1)
    with hold(engine):
        waiter = Waiter(engine)
        await_waiters(guard, 1)
        guard.close()
        waiter.served().end()
        hold(engine, "a", "b").close()


def test_reset_clears_the_counts_and_keeps_the_slots(make):
    guard, engine = make(1)
    with hold(engine):
        guard.reset()
        assert (figures(guard)["served"], is_free(engine)) == (0, False)


def test_job_that_ends_at_once_has_released_its_slot(make, workers):
    _, engine = make(1)
    workers.run(lambda: hold(engine).close())
    assert is_free(engine)
