"""A cost that is known only after the work, async forms, and limiters as decorators."""

import asyncio
import inspect
import math

import pytest

from pyguard import ConfigError, RateLimited

DAY = 86400


@pytest.mark.parametrize("cost", [4, 15, 20, 21, 57, 3650])
def test_charge_goes_into_debt_and_is_repaid_at_the_rate(anywhere, cost):
    tokens = anywhere().limiter("tokens", "10/day")
    decision = tokens.charge("ann", cost)
    assert (decision.allowed, decision.remaining) == (True, max(10 - cost, 0))
    assert decision.reset_after == pytest.approx(cost * DAY / 10, abs=60)
    assert tokens.check("ann").retry_after == pytest.approx(max(cost - 9, 0) * DAY / 10, abs=60)


def test_debts_add_up_and_a_refund_takes_off_only_its_cost(anywhere):
    tokens = anywhere().limiter("tokens", "10/day")
    for _ in range(5):
        tokens.charge("ann", 30)
    tokens.refund("ann", 50)
    assert tokens.peek("ann").reset_after == pytest.approx(10 * DAY, abs=60)
    tokens.reset("ann")
    assert tokens.peek("ann").remaining == 10


def test_deep_debt_drains_to_the_nanosecond(make_guard, clock):
    tokens = make_guard().limiter("tokens", "7/minute")
    tokens.charge(cost=7 * 60 * 24 * 5 + 6)
    clock.advance(5 * DAY - 1e-6)
    assert not tokens.allow()
    clock.advance(1e-6)
    assert [tokens.allow(), tokens.allow()] == [True, False]


@pytest.mark.parametrize("cost", [1e18, 10**400, math.inf])
def test_debt_is_at_most_ten_years(anywhere, cost):
    tokens = anywhere().limiter("tokens", "10/day")
    for _ in "ab":
        assert tokens.charge(cost=cost).reset_after == pytest.approx(3650 * DAY, abs=60)


def test_larger_plan_inherits_the_tokens_of_a_debt(anywhere):
    guard = anywhere()
    guard.limiter("tokens", "10/day").charge("ann", 100)
    assert guard.limiter("tokens", "1000/day").charge("ann", 0.5).remaining == 899


def test_charge_of_nothing_or_under_a_rate_of_nothing(anywhere):
    guard = anywhere()
    assert guard.limiter("tokens", "10/day").charge("ann", 0).remaining == 10
    assert guard.limiter("none", "0/day").charge("ann", 5).remaining == 0
    with pytest.raises(ValueError, match="0 or more"):
        guard.limiter("tokens", "10/day").charge("ann", -1)


def test_racing_charges_are_all_counted(make_guard, workers):
    tokens = make_guard().limiter("tokens", "100/day")
    workers.race(4, lambda _: [tokens.charge() for _ in range(500)] and None)
    assert tokens.peek().reset_after == 20 * DAY


def test_closed_guard_charges_nothing(make_guard):
    tokens = (guard := make_guard()).limiter("tokens", "10/day", window="calendar")
    guard.close()
    assert (tokens.charge(cost=99).remaining, tokens.allow()) == (10, True)


def test_every_method_has_an_async_form(anywhere):
    tokens = anywhere().limiter("tokens", "10/day")

    async def use():
        assert await tokens.allow_async("ann", 2) is True
        assert (await tokens.check_async("ann")).remaining == 7
        assert (await tokens.acquire_async("ann")).remaining == 6
        assert (await tokens.charge_async("ann", 8)).remaining == 0
        await tokens.refund_async("ann", 5)
        assert (await tokens.peek_async("ann")).remaining == 3
        await tokens.reset_async("ann")

    asyncio.run(use())
    assert tokens.peek("ann").remaining == 10
    public = {name for name in dir(tokens) if callable(getattr(tokens, name)) and name[0] != "_"}
    assert {f"{name.removesuffix('_async')}_async" for name in public} <= public


@pytest.mark.servers
@pytest.mark.parametrize("method", ["allow", "peek", "charge", "refund", "reset"])
def test_async_form_leaves_the_loop_free_while_redis_replies(redis_server, join, method):
    tokens = join(redis_server.proxy).limiter("tokens", "10/day")

    async def use():
        redis_server.proxy.stall()
        task = asyncio.create_task(getattr(tokens, f"{method}_async")("ann"))
        await asyncio.sleep(0)
        assert not task.done()
        redis_server.proxy.release()
        await task

    asyncio.run(use())


def plain(user):
    return user


async def coroutine(user):
    return user


def generator(user):
    yield user


async def async_generator(user):
    yield user


async def result_of(value):
    if inspect.isasyncgen(value):
        return await anext(value)
    return await value if inspect.isawaitable(value) else next(iter(value))


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_limiter_decorates_each_kind_of_function(make_guard, function):
    sms = make_guard().limiter("sms", "4/day")
    limited = sms(key=lambda user: user, cost=lambda user: 2 * len(user))(function)
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    assert [kind(limited) for kind in kinds] == [kind(function) for kind in kinds]
    assert inspect.signature(limited) == inspect.signature(function)

    async def call(*args, **kwargs):
        return await result_of(limited(*args, **kwargs))

    assert [asyncio.run(call("a")), asyncio.run(call(user="a")), asyncio.run(call("b"))] == [*"aab"]
    with pytest.raises(RateLimited):
        asyncio.run(call("a"))


def test_bare_decorator_shares_one_bucket_and_works_on_methods(make_guard):
    partner = make_guard().limiter("partner", "2/day")

    class Client:
        @partner
        def get(self):
            return self

        @partner
        @classmethod
        def make(cls):
            return cls()

    assert isinstance(Client.make().get(), Client)
    with pytest.raises(RateLimited):
        Client().get()


def test_decorators_mistakes_are_found_at_once(make_guard):
    sms = make_guard().limiter("sms", "4/day")
    with pytest.raises(ConfigError, match='limiter "sms": wait "soon"'):
        sms(wait="soon")
    with pytest.raises(ConfigError, match="cost -1"):
        sms(cost=-1)
    with pytest.raises(TypeError, match="a limiter decorates a callable, not str"):
        sms("ann")
