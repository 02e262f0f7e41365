"""A hung dependency opens its breaker however its callers give up, and a healthy one never does."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import anyio
import gevent
import pytest
import trio

from tests.support.waiting import wait_until

SOON = 0.001


@pytest.fixture
def guard(make_guard, state_dir):
    return make_guard(state_dir=state_dir)


@pytest.fixture
def breaker(guard):
    return guard.breaker("b")


@pytest.fixture
def succeed(breaker, clock):
    return breaker(clock.advance)


def failed(guard):
    return guard.stats()["breakers"]["b"]["failed"]


def hanging(breaker, run):
    @breaker
    async def call():
        run()
        await anyio.sleep_forever()

    return call


def wait_for(breaker, run):
    with suppress(TimeoutError):
        asyncio.run(asyncio.wait_for(hanging(breaker, run)(), SOON))


def asyncio_timeout(breaker, run):
    async def main():
        async with asyncio.timeout(SOON), breaker.permit():
            run()
            await asyncio.Event().wait()

    with suppress(TimeoutError):
        asyncio.run(main())


def trio_scope(breaker, run):
    async def main():
        with trio.move_on_after(SOON):
            await hanging(breaker, run)()

    trio.run(main)


def anyio_scope(breaker, run):
    async def main():
        with anyio.move_on_after(SOON):
            await breaker(lambda: run() or anyio.sleep_forever())()

    anyio.run(main)


def async_generator(breaker, run):
    @breaker
    async def items():
        run()
        yield await anyio.sleep_forever()

    async def main():
        with anyio.move_on_after(SOON):
            await anext(items())

    anyio.run(main)


def gevent_timeout(breaker, run):
    with gevent.Timeout(SOON, False):
        breaker(lambda: run() or gevent.sleep(60))()


def killed_greenlet(breaker, run):
    greenlet = gevent.spawn(breaker(lambda: run() or gevent.sleep(60)))
    gevent.sleep(0)
    greenlet.kill()


def cancel(breaker, run):
    with suppress(asyncio.CancelledError), breaker.permit():
        run()
        raise asyncio.CancelledError


def exit_by_signal(breaker, run):
    """As gunicorn ends a worker that is past its time-out."""
    previous = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    try:
        with suppress(SystemExit):
            breaker(lambda: run() or signal.raise_signal(signal.SIGUSR1))()
    finally:
        signal.signal(signal.SIGUSR1, previous)


ways = pytest.mark.parametrize(
    "give_up",
    [
        wait_for,
        asyncio_timeout,
        trio_scope,
        anyio_scope,
        async_generator,
        gevent_timeout,
        killed_greenlet,
        exit_by_signal,
    ],
)


@ways
def test_dependency_that_has_never_answered_opens_it(breaker, give_up):
    for _ in range(20):
        give_up(breaker, lambda: None)
    assert breaker.state == "open"


@ways
def test_cancelled_call_fails_from_four_times_the_average(guard, breaker, succeed, clock, give_up):
    succeed(1)
    clock.advance(86400)
    give_up(breaker, lambda: clock.advance(3.999))
    assert failed(guard) == 0
    give_up(breaker, lambda: clock.advance(4))
    assert failed(guard) == 1


def test_average_latency_is_shared_by_the_host(guard, breaker, succeed, clock, workers):
    workers.run(succeed, 1)
    for ran in (3, 4):
        cancel(breaker, lambda ran=ran: clock.advance(ran))
    assert failed(guard) == 1


def test_one_slow_success_does_not_hide_a_hang(guard, breaker, succeed, clock):
    for took in (0.01, 0.01, 20):
        succeed(took)
    cancel(breaker, lambda: clock.advance(0.1))
    assert failed(guard) == 1


def test_cancellations_can_be_ignored(guard):
    wait_for(guard.breaker("b", ignore=asyncio.CancelledError), lambda: None)
    assert failed(guard) == 0


def test_futures_abandoned_in_a_thread_pool_open_it(guard, breaker, succeed, clock):
    succeed(0.1)
    with ThreadPoolExecutor(20) as pool, ExitStack() as cleanup:
        cleanup.callback((ending := threading.Event()).set)
        for _ in range(20):
            pool.submit(breaker(ending.wait))
        wait_until(lambda: guard.stats()["breakers"]["b"]["served"] == 21)
        clock.advance(29)
        assert breaker.state == "closed"
        clock.advance(1)
        assert breaker.state == "open"
    assert failed(guard) == 20


@pytest.mark.parametrize("evidence", ["none yet", "others succeed", "usually long"])
def test_long_calls_are_not_taken_for_hung(guard, breaker, succeed, clock, evidence):
    if evidence != "none yet":
        succeed(20 if evidence == "usually long" else 0.1)
    with ExitStack() as running:
        for _ in range(30):
            running.enter_context(breaker.permit())
        for _ in range(14):
            clock.advance(5)
            if evidence == "others succeed":
                succeed(0.1)
            assert breaker.state == "closed"
    assert failed(guard) == 0


@pytest.mark.parametrize("settings", [{}, {"slow": 60}])
def test_workers_that_are_killed_in_a_call_open_it(guard, clock, workers, settings):
    breaker = guard.breaker("b", min_calls=4, **settings)
    breaker(clock.advance)(0.1)
    for _ in range(2):
        for worker in [workers.hold(breaker.permit) for _ in range(2)]:
            worker.kill()
        clock.advance(20)
        workers.run(lambda: breaker.state)  # the server starts another
    assert breaker.state == "open"


@pytest.mark.parametrize(("pause", "failures"), [(2, 0), (60, 1)])
def test_killed_workers_healthy_calls_do_not_open_it(
    guard, breaker, succeed, clock, workers, pause, failures
):
    succeed(0.1)
    workers.hold(lambda: [breaker.permit() for _ in range(50)]).kill()
    clock.advance(pause)
    assert (breaker.state, failed(guard)) == ("closed", failures)


@pytest.mark.parametrize("settings", [{}, {"failure_rate": 0.1}, {"consecutive_failures": 5}])
def test_deploy_that_kills_every_worker_does_not_open_it(guard, clock, workers, settings):
    breaker = guard.breaker("b", **settings)
    call = breaker(clock.advance)
    for _ in range(20):
        call(0.1)
    for worker in [workers.hold(breaker.permit) for _ in range(20)]:
        worker.kill()
    clock.advance(15)
    call(0.1)
    assert breaker.state == "closed"


def test_generators_that_are_not_read_to_the_end_do_not_open_it(guard, breaker, clock):
    def rows():
        with breaker.permit():
            yield from range(10)

    for _ in range(30):
        with closing(rows()) as unread:
            next(unread)
            clock.advance(1)
    assert (breaker.state, failed(guard)) == ("closed", 0)


def serve_quick_and_slow_calls(succeed):
    for _ in range(4):
        succeed(1)
        for _ in range(30):
            succeed(0.01)


def test_hang_ups_on_the_slow_ones_among_its_calls_do_not_open_it(guard, breaker, succeed, clock):
    serve_quick_and_slow_calls(succeed)
    for _ in range(20):
        succeed(0.01)
        for _ in range(3):
            cancel(breaker, lambda: clock.advance(0.9))
    assert (breaker.state, failed(guard)) == ("closed", 0)


@pytest.mark.parametrize(
    ("pause", "others_succeed", "ran"), [(0, True, 1.1), (11, False, 0.9), (600, True, 0.9)]
)
def test_slow_successes_excuse_only_shorter_calls_and_not_for_long(
    guard, breaker, succeed, clock, pause, others_succeed, ran
):
    serve_quick_and_slow_calls(succeed)
    clock.advance(pause)
    if others_succeed:
        succeed(0.01)
    cancel(breaker, lambda: clock.advance(ran))
    assert failed(guard) == 1
