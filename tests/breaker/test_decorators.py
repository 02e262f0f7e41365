"""A breaker judges the real outcome of every kind of callable."""

import asyncio
import contextlib
import copy
import functools
import inspect
import pickle
import types
import weakref
from unittest import mock

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from pyguard import BreakerOpen, Overloaded
from tests.support.clients import call_asgi, make_scope


def plain(work, *, extra=None):
    """Does the work."""
    return [work()]


async def coroutine(work, *, extra=None):
    await asyncio.sleep(0)
    return [work()]


def generator(work, *, extra=None):
    yield work()


async def async_generator(work, *, extra=None):
    await asyncio.sleep(0)
    yield work()


class AsyncCallable:
    async def __call__(self, work, *, extra=None):
        return [work()]


FUNCTIONS = [plain, coroutine, generator, async_generator]
CALLABLES = [
    *FUNCTIONS,
    *(functools.partial(function) for function in FUNCTIONS),
    AsyncCallable(),
    lambda work, extra=None: coroutine(work),
]


def outcome(result):
    async def drain():
        return [item async for item in result] if inspect.isasyncgen(result) else await result

    is_async = inspect.isasyncgen(result) or inspect.iscoroutine(result)
    return asyncio.run(drain()) if is_async else list(result)


def down():
    raise OSError("down")


@pytest.fixture
def make_breaker(make_guard):
    return functools.partial(make_guard().breaker, "b", min_calls=1, successes=1, concurrency=1)


@pytest.mark.parametrize("function", CALLABLES)
def test_outcome_is_the_awaited_or_iterated_one(make_breaker, clock, function):
    breaker = make_breaker()
    guarded = breaker(function)
    with pytest.raises(OSError, match="down"):
        outcome(guarded(down))
    with pytest.raises(BreakerOpen):
        outcome(guarded(pytest.fail))
    clock.advance(5)
    assert outcome(guarded(lambda: breaker.state)) == ["half_open"]
    assert breaker.state == "closed"


@pytest.mark.parametrize("function", FUNCTIONS)
def test_function_keeps_its_name_and_signature(make_breaker, function):
    guarded = make_breaker()(function)
    for look in (
        lambda each: (each.__name__, each.__qualname__, each.__module__, each.__doc__),
        inspect.signature,
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    ):
        assert look(guarded) == look(function)


@pytest.mark.parametrize(
    "bind", [lambda guard, f: guard(f), lambda guard, f: classmethod(guard(f))]
)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_method_gets_its_receiver(make_breaker, function, bind):
    class Client:
        ask = bind(make_breaker(), function)

        def __call__(self):
            return self

    assert isinstance(outcome(Client().ask())[0], Client)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_breaker_may_decorate_staticmethod_or_classmethod(make_breaker, function):
    class Client:
        static = make_breaker()(staticmethod(function))
        of_class = make_breaker()(classmethod(function))

    assert outcome(Client().static(lambda: 1)) == [1]
    assert isinstance(outcome(Client().of_class())[0], Client)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        *((function, plain) for function in FUNCTIONS),
        *((function, function) for function in FUNCTIONS[1:]),
        (async_generator, coroutine),
        (async_generator, generator),
    ],
)
def test_fallback_answers_refusals_but_not_failures(make_breaker, function, kind):
    def fallback(refusal, work, *, extra):
        return kind(lambda: (type(refusal), work, extra))

    breaker = make_breaker(fallback=fallback)
    guarded, held = breaker(function), breaker.permit()
    assert outcome(guarded(down, extra=1)) == [(Overloaded, down, 1)]
    del held
    with pytest.raises(OSError, match="down"):
        outcome(guarded(down))
    assert outcome(guarded(down, extra=2)) == [(BreakerOpen, down, 2)]


def test_generator_is_sent_values_and_errors_and_returns(make_breaker):
    @make_breaker()
    def echo():
        try:
            yield (yield)
        except KeyError:
            return "caught"

    items = echo()
    assert (next(items), items.send(1)) == (None, 1)
    with pytest.raises(StopIteration, match="caught"):
        items.throw(KeyError())


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
def test_async_generator_is_sent_values_and_errors(make_breaker, error):
    @make_breaker()
    async def echo():
        try:
            yield (yield)
        except error:
            yield "caught"

    async def main():
        async with contextlib.aclosing(echo()) as items:
            return await anext(items), await items.asend(1), await items.athrow(error())

    assert asyncio.run(main()) == (None, 1, "caught")


def test_generator_that_is_closed_after_an_item_has_succeeded(make_breaker, clock):
    breaker = make_breaker(probes=1)

    async def take_one():
        async with contextlib.aclosing(breaker(async_generator)(int)) as items:
            await anext(items)

    for take in (lambda: next(breaker(generator)(int)), lambda: asyncio.run(take_one())):
        with breaker.permit() as permit:
            permit.fail()
        clock.advance(5)
        take()
        assert breaker.state == "closed"


def test_call_that_is_interrupted_while_its_error_is_judged_gives_its_slot_back(make_breaker):
    breaker = make_breaker(concurrency=1, ignore=mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        breaker(lambda: 1 / 0)()
    permit = breaker.permit()
    with pytest.raises(KeyboardInterrupt), permit:
        raise KeyError
    assert breaker(lambda: "served")() == "served"


def test_only_callables_are_decorated(make_breaker):
    with pytest.raises(TypeError, match="decorates a callable, not str"):
        make_breaker()("engine")


def test_guarded_function_is_pickled_by_name_and_takes_any_keyword(make_breaker, monkeypatch):
    guarded = make_breaker()(plain)
    monkeypatch.setitem(globals(), "plain", guarded)
    assert pickle.loads(pickle.dumps(guarded)) is weakref.ref(guarded)() is guarded
    assert guarded.__call__(int, extra=1) == [0]
    assert make_breaker()(dict)(self=1, function=2) == {"self": 1, "function": 2}


@pytest.mark.parametrize("function", [plain, functools.partial(plain)])
def test_guarded_callable_passes_for_a_function(make_breaker, function):
    guarded = make_breaker()(function)
    assert inspect.isfunction(guarded)
    assert inspect.getfullargspec(guarded).varkw == "kwargs"
    assert copy.deepcopy(guarded) is guarded
    assert guarded.__name__ in ("plain", "call")
    remade = types.FunctionType(guarded.__code__, guarded.__globals__, closure=guarded.__closure__)
    assert remade(int) == [0]


def test_guarded_method_can_be_mocked_with_its_signature(make_breaker):
    class Client:
        ask = make_breaker()(plain)

    with mock.patch.object(Client, "ask", autospec=True) as ask:
        (client := Client()).ask(extra=1)
    ask.assert_called_once_with(client, extra=1)


def test_starlette_takes_a_guarded_view_for_a_view(make_breaker):
    view = make_breaker()(lambda request: PlainTextResponse("ok"))
    app = Starlette(routes=[Route("/", view)])
    assert asyncio.run(call_asgi(app, make_scope())).body == b"ok"
