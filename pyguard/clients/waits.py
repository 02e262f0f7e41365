"""The two ways in which a call waits: by blocking, or on an event loop.

A call's logic is written once, as a coroutine. Given ``BLOCKING`` it never suspends, so
``run_blocking`` can run it to its end with no event loop.
"""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from pyguard._runtime import waiting

T = TypeVar("T")


def _once(seconds: float) -> waiting.Sleeps:
    yield seconds


class Waits:
    """Waits by blocking the thread or the greenlet."""

    async def sleep(self, seconds: float) -> None:
        waiting.run(lambda _: _once(seconds))

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    async def method(self, owner: object, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method that has an ``_async`` form, such as a limiter's."""
        return getattr(owner, name)(*args, **kwargs)


class _LoopWaits(Waits):
    """Waits on asyncio's or trio's loop."""

    async def sleep(self, seconds: float) -> None:
        await waiting.run_async(lambda _: _once(seconds))

    async def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return await function(*args)

    async def method(self, owner: object, name: str, *args: Any, **kwargs: Any) -> Any:
        return await getattr(owner, f"{name}_async")(*args, **kwargs)


BLOCKING, ON_LOOP = Waits(), _LoopWaits()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call awaited an event loop")
