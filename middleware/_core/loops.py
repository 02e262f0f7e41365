"""Timers on the running event loop, be it asyncio's or trio's."""

import asyncio
import contextvars
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from pyguard.waiting import on_asyncio

Job = Callable[[], Coroutine[Any, Any, None]]


async def sleep(seconds: float) -> None:
    await (asyncio if on_asyncio() else sys.modules["trio"]).sleep(seconds)


async def run_for(seconds: float, job: Job) -> None:
    """Cancels the job when the time is up."""
    if on_asyncio():
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await job()
    else:
        with sys.modules["trio"].move_on_after(seconds):
            await job()


class _AsyncioTimer:
    _task: asyncio.Task[None] | None = None

    def __init__(self, seconds: float, job: Job) -> None:
        self._handle = asyncio.get_running_loop().call_later(seconds, self._begin, job)

    def _begin(self, job: Job) -> None:
        self._task = asyncio.create_task(job())
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def cancel(self) -> None:
        self._handle.cancel()

    async def stop(self) -> None:
        """Cancel the job. If it has begun, wait for it, and raise what it raises."""
        self.cancel()
        if self._task is not None:
            await self._task


class _TrioTimer:
    _error: Exception | None = None

    def __init__(self, seconds: float, job: Job) -> None:
        trio = sys.modules["trio"]
        self._sleeping, self._done = trio.CancelScope(), trio.Event()
        trio.lowlevel.spawn_system_task(self._run, seconds, job, context=contextvars.copy_context())

    async def _run(self, seconds: float, job: Job) -> None:
        try:
            with self._sleeping:
                await sleep(seconds)
            if not self._sleeping.cancel_called:
                await job()
        except Exception as error:  # from a system task, it would end the loop
            self._error = error
        finally:
            self._done.set()

    def cancel(self) -> None:
        self._sleeping.cancel()

    async def stop(self) -> None:
        self.cancel()
        await self._done.wait()
        if self._error is not None:
            raise self._error


Timer = _AsyncioTimer | _TrioTimer


def call_later(seconds: float, job: Job) -> Timer | None:
    """None where the app is driven with no loop."""
    if on_asyncio():
        return _AsyncioTimer(seconds, job)
    with suppress(KeyError, RuntimeError):
        sys.modules["trio"].lowlevel.current_task()
        return _TrioTimer(seconds, job)
    return None
