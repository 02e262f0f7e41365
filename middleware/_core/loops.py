"""Timers and tasks on the running event loop, be it asyncio's or trio's."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

from pyguard._runtime.waiting import on_asyncio

Job = Callable[[], Coroutine[Any, Any, None]]


async def sleep(seconds: float) -> None:
    await (asyncio if on_asyncio() else sys.modules["trio"]).sleep(seconds)


async def run_for(seconds: float, job: Job) -> None:
    """Run a job, and cancel it after ``seconds``."""
    if on_asyncio():
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await job()
    else:
        with sys.modules["trio"].move_on_after(seconds):
            await job()


def start_task(job: Job, context: Context) -> Callable[[], object]:
    """Start a task and return its canceller. The job must not raise: that ends trio's loop."""
    if on_asyncio():  # not by ``context=``, which an app's task factory may not take
        return context.run(asyncio.create_task, job()).cancel
    trio = sys.modules["trio"]
    scope = trio.CancelScope()

    async def run() -> None:
        with scope:
            await job()

    trio.lowlevel.spawn_system_task(run, context=context)
    return scope.cancel  # type: ignore[no-any-return]


def call_later(seconds: float, callback: Callable[[], None]) -> None:
    """Schedule a callback in an empty context, so that it keeps no request alive."""

    async def sleep_and_call() -> None:
        await sleep(seconds)
        callback()

    if on_asyncio():  # a task would be reported if the loop were closed first
        asyncio.get_running_loop().call_later(seconds, callback, context=Context())
    else:
        start_task(sleep_and_call, Context())
