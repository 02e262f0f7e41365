"""Wraps each kind of function so that a breaker judges its real outcome: awaited, or iterated."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing
from typing import Any

from pyguard._native.base.refusals import Refused
from pyguard._native.breaker.calls import CallPermit, Guarded
from pyguard._native.breaker.state_machine import StateMachine

Function = Callable[..., Any]


def guarded(breaker: StateMachine, function: Function) -> Function:
    is_function_or_class = inspect.isroutine(function) or inspect.isclass(function)
    for code in (function,) if is_function_or_class else (function, type(function).__call__):
        if inspect.isasyncgenfunction(code):
            return _async_generator(breaker, function)
        if inspect.iscoroutinefunction(code):
            return _coroutine(breaker, function)
        if inspect.isgeneratorfunction(code):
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


def _async_generator(breaker: StateMachine, function: Function) -> Function:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        if first_sync := breaker._first_sync:
            await first_sync.wait_async()
        permit, fallback_result = _admit(breaker, args, kwargs)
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
