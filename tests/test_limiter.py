import asyncio
import enum
import math
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address

import pytest

from pyguard import ConfigError, RateLimited
from tests.support.waiting import wait_until, wait_until_async


class Plan(enum.StrEnum):
    FREE = "free"


@pytest.fixture
def limit(make_guard):
    guard = make_guard()
    return lambda rate, burst=None, name="l": guard.limiter(name, rate, burst)


def served(limiter, calls=200, key=""):
    return sum(limiter.allow(key) for _ in range(calls))


def fields(decision):
    assert bool(decision) is decision.allowed
    return decision.allowed, decision.remaining, decision.retry_after, decision.reset_after


def test_decision_describes_the_bucket(limit, clock):
    limiter = limit("2/minute")
    assert fields(limiter.peek()) == (True, 2, 0, 0)
    assert fields(limiter.check()) == (True, 1, 0, 30)
    assert fields(asyncio.run(limiter.check_async())) == (True, 0, 0, 60)
    clock.advance(29.6)
    assert fields(limiter.check()) == fields(limiter.peek()) == (False, 0, 0.4, 30.4)
    assert repr(limiter.peek()) == (
        "Decision(allowed=False, remaining=0, retry_after=0.4, reset_after=30.4)"
    )


def test_no_second_burst_at_the_turn_of_a_minute(limit, clock):
    limiter = limit("10/minute")
    clock.advance(59)
    assert served(limiter, 10) == 10
    clock.advance(2)
    assert served(limiter, 10) == 0


@pytest.mark.parametrize(("burst", "holds"), [(None, 10), (1, 1), (150, 150)])
def test_idle_bucket_holds_no_more_than_its_burst(limit, clock, burst, holds):
    limiter = limit("10/second", burst)
    assert served(limiter) == holds
    clock.advance("100 years")
    assert served(limiter) == holds


def test_fifty_threads_get_exactly_the_limit(limit):
    limiter, barrier = limit("10/day"), threading.Barrier(50)

    def call(_):
        barrier.wait()
        return limiter.allow("key")

    with ThreadPoolExecutor(50) as pool:
        assert sum(pool.map(call, range(50))) == 10


@pytest.mark.parametrize("rate", ["2/minute; 5/day", "5/day; 2/minute"])
def test_refusal_by_one_rate_spends_nothing_of_another(limit, clock, rate):
    limiter = limit(rate)
    assert served(limiter, 5) == 2
    assert limit("5/day").peek().remaining == 3
    assert limiter.check().retry_after == 30
    clock.advance(60)
    assert served(limiter) == 2
    assert limiter.check(cost=2).retry_after == 86400 / 5 - 60


@pytest.mark.parametrize(("rate", "burst"), [("0/hour", None), ("0/hour", 5), ("9/s; 0/d", None)])
@pytest.mark.parametrize("cost", [0, 0.5, 1])
def test_rate_of_zero_refuses_all(limit, clock, rate, burst, cost):
    limiter = limit(rate, burst)
    limiter.reset()
    clock.advance("1 year")
    assert fields(limiter.check(cost=cost)) == (False, 0, None, 0)


def test_bucket_belongs_to_a_name_and_a_period(limit):
    assert served(limit("5/minute")) == 5
    assert served(limit("5 per 60 seconds")) == 0
    assert served(limit("5/hour")) == 5
    assert served(limit("5/minute", name="other")) == 5


def test_refund_and_reset_touch_one_key_and_stop_at_full(limit):
    limiter = limit("5/hour; 9/day")
    assert served(limiter, key="a") == served(limiter, key="b") == 5
    limiter.refund("a", 2)
    assert served(limiter, key="a") == 2
    limiter.refund("a", 1000)
    assert served(limiter, key="a") == 5
    limiter.reset("a")
    assert (served(limiter, key="a"), served(limiter, key="b")) == (5, 0)


def test_different_keys_have_different_buckets(limit):
    keys = [
        *("", " ", "a", "A", "a\0", "\0a", "\u0100", "\0\1", "é", "e\u0301", "😀", "\ud800"),
        *("x" * length for length in (7, 8, 9, 16, 256, 65536, 65537)),
        *(b"\xff", 0, 1, -1, 1.5, 10**5000, 10**5000 + 1, uuid.UUID(int=1), ip_address("::1")),
        *(("a:b", "c"), ("a", "b:c"), ("ab", ""), ("", "ab"), ("a", "b"), ("b", "a"), ()),
    ]
    limiter = limit("1/day")
    assert [limiter.allow(key) for key in keys] == [True] * len(keys)
    assert [limiter.allow(key) for key in keys] == [False] * len(keys)


@pytest.mark.parametrize(
    ("key", "same"),
    [
        (7, "7"),
        (b"key", "key"),
        (bytearray(b"key"), memoryview(b"key")),
        (Plan.FREE, "free"),
        (["a", 1], ("a", "1")),
        (("a", None), ("a", "")),
        ("a😀"[:1], "a"),
        (ip_address("::0001"), "::1"),
    ],
)
def test_spellings_of_one_key_share_a_bucket(limit, key, same):
    limiter = limit("1/day")
    assert [limiter.allow(key), limiter.allow(same)] == [True, False]


@pytest.mark.parametrize("key", [None, object(), ("a", object()), {"read", "write"}])
def test_key_with_no_stable_text_is_an_error(limit, key):
    with pytest.raises(TypeError, match="a key must be"):
        limit("1/day").allow(key)


def test_key_may_nest(limit):
    limiter = limit("1/day")
    keys = [("a", ("b", "c")), (("a", "b"), "c"), ("a", "b", "c"), ("a", ("b:c",))]
    assert [limiter.allow(key) for key in keys * 2] == [True] * 4 + [False] * 4


@pytest.mark.parametrize("method", ["allow", "check", "peek", "refund", "acquire"])
@pytest.mark.parametrize("cost", [-1, -1e-300, -math.inf, math.nan, -(2**2000), "1", None])
def test_bad_cost_is_an_error_and_takes_nothing(limit, method, cost):
    limiter = limit("5/day")
    with pytest.raises((ValueError, TypeError), match="number"):
        getattr(limiter, method)("", cost)
    assert served(limiter) == 5


@pytest.mark.parametrize("cost", [6, 5.0000001, 2**64, 2**64 + 1, 2**2000, math.inf])
def test_cost_above_the_burst_is_refused_with_no_promise(limit, cost):
    limiter = limit("5/second")
    assert fields(limiter.check(cost=cost)) == (False, 5, None, 0)
    with pytest.raises(RateLimited, match="never") as refusal:
        limiter.acquire(cost=cost, wait="1 hour")
    assert refusal.value.retry_after is None


@pytest.mark.parametrize("half", [0.5, Fraction(1, 2), Decimal("0.5")])
def test_cost_is_any_kind_of_number(limit, half):
    limiter = limit("1/day")
    assert [limiter.allow(cost=half) for _ in range(3)] == [True, True, False]


def test_only_a_cost_of_zero_is_free(limit):
    limiter = limit("1/day")
    assert [limiter.allow(cost=cost) for cost in (1, 0, 1e-300)] == [True, True, False]


@pytest.mark.parametrize("wait", [0, 59.999, "30s"])
def test_acquire_raises_at_once_if_the_wait_is_too_short(limit, wait):
    limiter = limit("1/minute", name="sms")
    assert limiter.acquire("+15550100")
    with pytest.raises(RateLimited) as refusal:
        limiter.acquire("+15550100", wait=wait)
    with pytest.raises(RateLimited):
        asyncio.run(limiter.acquire_async("+15550100", wait=wait))
    assert (refusal.value.name, refusal.value.retry_after, refusal.value.status) == ("sms", 60, 429)
    assert "5550100" not in repr(refusal.value)
    assert limiter.peek("+15550100").retry_after == 60


@pytest.mark.parametrize("wait", [-1, "soon", "2 days", math.nan])
def test_bad_wait_is_an_error(limit, wait):
    with pytest.raises(ConfigError, match='limiter "l": wait'):
        limit("1/day").acquire(wait=wait)


def test_acquire_sleeps_until_its_token_comes(limit, clock):
    limiter = limit("1/minute")
    assert limiter.allow()
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(limiter.acquire, wait=60)
        wait_until(lambda: limiter.peek().retry_after == 120)
        assert not waiter.done()
        wait_until(lambda: clock.advance(60) or waiter.done())
        assert waiter.result()


def test_acquire_on_the_real_clock_never_returns_early(make_guard):
    limiter = make_guard(clock=None).limiter("l", "1/50ms")
    for acquire in limiter.acquire, lambda wait: asyncio.run(limiter.acquire_async(wait=wait)):
        for _ in range(2):
            assert acquire(wait=10)
            assert limiter.peek().reset_after <= 0.05


async def line_up(limiter, waiters):
    assert limiter.allow()
    tasks = [asyncio.create_task(limiter.acquire_async(wait="1 hour")) for _ in range(waiters)]
    await asyncio.sleep(0)
    return tasks


def test_waiters_are_served_in_order_of_arrival(limit, clock):
    async def main():
        limiter = limit("1/minute")
        tasks = await line_up(limiter, 3)
        for turn, task in enumerate(tasks):
            assert [each.done() for each in tasks] == [True] * turn + [False] * (3 - turn)
            clock.advance(60)
            assert not limiter.allow()
            assert await wait_until_async(task.done)

    asyncio.run(main())


@pytest.mark.parametrize(("cancelled", "next_turn"), [([1], 120), ([1, 0], 60), ([0], 180)])
def test_cancelled_waiter_returns_its_token_unless_others_are_queued_behind(
    limit, cancelled, next_turn
):
    async def main():
        limiter = limit("1/minute")
        tasks = await line_up(limiter, 2)
        for place in cancelled:
            tasks[place].cancel()
            with pytest.raises(asyncio.CancelledError):
                await tasks[place]
        assert limiter.peek().retry_after == next_turn

    asyncio.run(main())


def test_every_character_of_a_key_counts(limit):
    limiter = limit("1/day")
    keys = ["a" * size for size in range(26)]
    keys += [f"{key[:at]}b{key[at + 1 :]}" for key in keys for at in range(len(key))]
    assert all(map(limiter.allow, keys))
    assert not any(map(limiter.allow, keys))
