"""Streams, and calls that are healthy but long, close a breaker and keep it closed."""

import asyncio
import itertools
from contextlib import aclosing, closing, suppress

import pytest


@pytest.fixture
def guard(make_guard):
    return make_guard()


@pytest.fixture
def breaker(guard):
    return guard.breaker("b", min_calls=2)


def half_open(breaker, clock):
    while breaker.state == "closed":
        with breaker.permit() as permit:
            permit.fail()
    clock.advance(5)
    assert breaker.state == "half_open"


def endless():
    yield from itertools.count()


async def quiet():
    yield "hello"
    await asyncio.Event().wait()


def test_probes_that_are_endless_generators_close_it(breaker, clock):
    half_open(breaker, clock)
    with closing(breaker(endless)()) as one, closing(breaker(endless)()) as other:
        assert (next(one), next(other), breaker.state) == (0, 0, "closed")
        clock.advance(3600)
        assert (next(one), breaker.state) == (1, "closed")
    assert breaker.state == "closed"


async def listen_and_hang_up(breaker, clock):
    async with aclosing(breaker(quiet)()) as items:
        await anext(items)
        waiting = asyncio.ensure_future(anext(items))
        await asyncio.sleep(0)
        clock.advance(10)
        waiting.cancel()
        await asyncio.wait([waiting])


def test_probes_that_are_cancelled_in_a_quiet_stream_close_it(breaker, clock):
    half_open(breaker, clock)
    for _ in range(2):
        asyncio.run(listen_and_hang_up(breaker, clock))
    assert breaker.state == "closed"


def test_listeners_that_hang_up_on_a_quiet_stream_do_not_open_it(breaker, clock):
    for _ in range(2):
        asyncio.run(listen_and_hang_up(breaker, clock))
    assert breaker.state == "closed"


def test_block_can_say_that_its_stream_has_begun(breaker, clock):
    half_open(breaker, clock)
    with breaker.permit() as one, breaker.permit() as other:
        one.answered()
        other.answered()
        clock.advance(3600)
    assert breaker.state == "closed"


@pytest.mark.parametrize(("after", "state"), [(29, "open"), (30, "closed")])
def test_probe_that_soon_breaks_off_opens_it_again(breaker, clock, after, state):
    half_open(breaker, clock)
    streams = [breaker(endless)() for _ in range(2)]
    assert ([next(stream) for stream in streams], breaker.state) == ([0, 0], "closed")
    clock.advance(after)
    with pytest.raises(OSError, match="cut"):
        streams[0].throw(OSError("cut"))
    assert breaker.state == state


def test_streams_that_readers_leave_outweigh_rare_failures(breaker, guard):
    for _ in range(10):
        for _ in range(3):
            with closing(breaker(endless)()) as items:
                next(items)
        with breaker.permit() as permit:
            permit.fail()
    assert breaker.state == "closed"


def test_streams_that_still_flow_outweigh_rare_failures(breaker, clock):
    streams = []
    for _ in range(5):
        streams += [breaker(endless)() for _ in range(3)]
        for _ in range(2):
            assert all(next(stream) >= 0 for stream in streams)
            clock.advance(30)
        with breaker.permit() as permit:
            permit.fail()
    assert breaker.state == "closed"


@pytest.mark.parametrize(("reading", "waiting", "failed"), [(0, 4, 1), (0, 3.9, 0), (60, 1, 0)])
def test_only_the_wait_for_an_item_is_a_stall(guard, breaker, clock, reading, waiting, failed):
    @breaker
    def stalling():
        yield
        clock.advance(waiting)
        raise KeyboardInterrupt

    breaker(clock.advance)(1)
    with suppress(KeyboardInterrupt):
        for _ in stalling():
            clock.advance(reading)
    assert guard.stats()["breakers"]["b"]["failed"] == failed


def test_probes_may_take_as_long_as_calls_usually_do(breaker, clock):
    call = breaker(clock.advance)
    call(45)
    half_open(breaker, clock)
    call(45)
    call(45)
    assert breaker.state == "closed"


@pytest.mark.parametrize("before", [(), (0.01,)])
def test_dependency_that_has_become_slow_closes_it_at_the_second_try(breaker, clock, before):
    call = breaker(clock.advance)
    for took in before:
        call(took)
    half_open(breaker, clock)
    call(300)
    assert breaker.state == "open"
    clock.advance(5)
    call(300)
    call(300)
    assert breaker.state == "closed"
