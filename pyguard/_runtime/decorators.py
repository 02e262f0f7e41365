"""Wraps each kind of function, so that a breaker or a limiter acts when the function really runs.

That is when it is called, awaited or iterated.
"""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, nullcontext
from typing import Any

from pyguard._native.base.refusals import Refused
from pyguard._native.breaker.calls import CallPermit, Guarded
from pyguard._native.breaker.state_machine import StateMachine

Function = Callable[..., Any]


def decorate(function: Any, wrap: Callable[[Function], Function], who: str) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(function.__func__, wrap, who))
    if not callable(function):
        raise TypeError(f"{who} decorates a callable, not {type(function).__name__}")
    return functools.wraps(function)(wrap(function))


def _is(kind: Callable[[object], bool], function: Function) -> bool:
    is_function_or_class = inspect.isroutine(function) or inspect.isclass(function)
    return kind(function) or (not is_function_or_class and kind(type(function).__call__))


def limited(acquire: Function, acquire_async: Function, function: Function) -> Function:
    """Wrap a function for a limiter. The other two are given its ``args`` and its ``kwargs``."""

    def call(*args: Any, **kwargs: Any) -> Any:
        acquire(args, kwargs)
        return function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from call(*args, **kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        await acquire_async(args, kwargs)
        return await function(*args, **kwargs)

    async def admit(args: Any, kwargs: Any) -> tuple[_NoPermit, None]:
        await acquire_async(args, kwargs)
        return _NoPermit(), None

    if _is(inspect.isasyncgenfunction, function):
        return _async_generator(admit, function)
    if _is(inspect.iscoroutinefunction, function):
        return call_async
    return iterate if _is(inspect.isgeneratorfunction, function) else call


class _NoPermit(nullcontext[None]):
    """A limiter need not be told how a call goes."""

    def answered(self) -> None:
        pass


def guarded(breaker: StateMachine, function: Function) -> Function:
    """Wrap a function for a breaker."""

    async def admit(args: Any, kwargs: Any) -> tuple[CallPermit | None, Any]:
        if first_sync := breaker._first_sync:
            await first_sync.wait_async()
        return _admit(breaker, args, kwargs)

    if _is(inspect.isasyncgenfunction, function):
        return _async_generator(admit, function)
    if _is(inspect.iscoroutinefunction, function):
        return _coroutine(breaker, function)
    if _is(inspect.isgeneratorfunction, function):
        return _generator(breaker, function)
    return _function(breaker, function)


def _function(breaker: StateMachine, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:  # what introspection sees: see `Guarded`
        return _function(breaker, function)(*args, **kwargs)

    return Guarded(breaker, function, _finish_later, call)


def _admit(breaker: StateMachine, args: Any, kwargs: Any) -> tuple[CallPermit | None, Any]:
    """Return (permit, None), or (None, the fallback's result) if the call is refused."""
    try:
        return CallPermit(breaker), None
    except Refused as refusal:
        if breaker._fallback is None:
            raise
        return None, breaker._fallback(refusal, *args, **kwargs)


async def _await_if_needed(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _finish_later(permit: CallPermit, awaitable: Awaitable[Any]) -> Any:
    with permit:
        return await awaitable


def _coroutine(breaker: StateMachine, function: Function) -> Function:
    async def call(*args: Any, **kwargs: Any) -> Any:
        if first_sync := breaker._first_sync:
            await first_sync.wait_async()
        permit, fallback_result = _admit(breaker, args, kwargs)
        if permit is None:
            return await _await_if_needed(fallback_result)
        with permit:
            return await function(*args, **kwargs)

    return call


def _generator(breaker: StateMachine, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        permit, fallback_result = _admit(breaker, args, kwargs)
        if permit is None:
            return (yield from fallback_result or ())
        with permit:
            return (yield from _Stream(function(*args, **kwargs), permit))

    return call


class _Stream(Generator[Any, Any, Any]):
    """Reports each item to a permit, so that the reader's own time does not count as a stall."""

    def __init__(self, items: Generator[Any, Any, Any], permit: CallPermit) -> None:
        self._items = items
        self._permit = permit
        self._has_begun = False

    def send(self, value: Any) -> Any:
        if self._has_begun:
            self._permit.answered()
        item = self._items.send(value)
        self._has_begun = True
        self._permit.answered()
        return item

    def throw(self, *error: Any) -> Any:
        return self._items.throw(*error)


def _async_generator(admit: Function, function: Function) -> Function:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        permit, fallback_result = await admit(args, kwargs)
        if permit is None:
            if hasattr(fallback_result, "__aiter__"):
                async for item in fallback_result:
                    yield item
            else:
                for item in await _await_if_needed(fallback_result) or ():
                    yield item
            return
        with permit:
            # Async generators have no `yield from`: values and errors are passed in by hand.
            async with aclosing(function(*args, **kwargs)) as items:
                step = items.asend(None)
                while True:
                    try:
                        item = await step
                    except StopAsyncIteration:
                        return
                    permit.answered()
                    try:
                        step = items.asend((yield item))
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        step = items.athrow(error)
                    else:
                        permit.answered()  # the reader's time is not a stall

    return call
