"""Waiting for tokens, slots and Redis.

The logic is written once, as generators that yield how long to sleep. ``run`` drives them in a
thread or a greenlet, and ``run_async`` on an event loop.
"""

import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

from pyguard._native.gate.permit import Permit
from pyguard._native.gate.waiter import Waiter
from pyguard._native.ratelimit.reservation import Reservation
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.host import Attachment
from pyguard._runtime.libraries import in_greenlet

Sleeps = Generator[float, None, None]
Wait = Callable[[Callable[[], object]], Sleeps]  # given a function that cuts a sleep short

# Other processes free slots, and tests move a fake clock, without telling anyone.
_POLL = 0.002
_CHEAP_QUEUE = 100  # the default queue length where a waiter is a task or a greenlet
_COSTLY_QUEUE = 1  # and where a waiter blocks a worker


def _pause(attachment: Attachment, until: int) -> Sleeps:
    """Sleep until a time. With a fake clock, the same amount of real time also ends the sleep."""
    real_until = until - attachment.now() + time.monotonic_ns()
    while (left := min(until - attachment.now(), real_until - time.monotonic_ns())) > 0:
        yield left / 1e9 if attachment.is_real_time else _POLL


def _take_turn(permit: Permit, queue: int, wake: Callable[[], object], *, blocks: bool) -> Sleeps:
    """Wait for a permit's tokens and slots. A caller that ``blocks`` may read Redis itself."""
    waiter = Waiter(permit, queue, wake)
    try:
        if waiter.awaits_first_sync:
            yield from waiter.first_sync()
            if not permit.waiting:
                return
        while True:
            waiter.reserve()
            if waiter.script_call is not None and blocks:
                waiter.store.call(waiter.script_call)
            elif waiter.script_call is not None:
                yield from waiter.store.await_reply(waiter.script_call, wake)
            if due := waiter.settle():
                yield from _pause(waiter.store.attachment, due)
            if not waiter.tries_again:
                break
        while left := waiter.advance():
            can_skip_polling = waiter.store.attachment.is_real_time and not waiter.is_first
            yield left / 1e9 if can_skip_polling else min(left / 1e9, _POLL)
    finally:
        waiter.leave()


def wait_for_reservation(
    reservation: Reservation, store: Store, wake: Callable[[], object]
) -> Sleeps:
    """Wait for Redis, and until a limiter's tokens are due. Cancelling the wait refunds them."""
    try:
        while True:
            if reservation.script_call is not None:
                yield from store.await_reply(reservation.script_call, wake)
                reservation.settle()
            if reservation.due:
                yield from _pause(store.attachment, reservation.due)
            if not reservation.tries_again:
                return
            reservation.take()
    except GeneratorExit:
        reservation.cancel()
        raise


def _new_event() -> Any:
    """Return a held lock to use as an event: a release wakes the sleeper, at a tenth the cost."""
    if in_greenlet():
        import gevent.lock

        return gevent.lock.Semaphore(0)
    event = threading.Lock()
    event.acquire()
    return event


def run(waiting: Wait) -> None:
    event = _new_event()

    def wake() -> None:
        with suppress(RuntimeError):  # it is set already
            event.release()

    sleeps = waiting(wake)
    try:
        for seconds in sleeps:
            event.acquire(True, seconds)
    finally:
        sleeps.close()


def on_asyncio() -> bool:
    """Whether the running event loop is asyncio's. If not, it is trio's."""
    import asyncio  # it imports ssl, which must not be loaded before gevent patches it

    return asyncio._get_running_loop() is not None


class _AsyncioEvent:
    def __init__(self) -> None:
        import asyncio

        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()

    def set(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._event.set)

    async def sleep(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._event.set)
        try:
            await self._event.wait()
        finally:
            timer.cancel()
        self._event.clear()


class _TrioEvent:
    def __init__(self) -> None:
        self._trio = sys.modules["trio"]
        self._loop, self._event = self._trio.lowlevel.current_trio_token(), self._trio.Event()

    def set(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.run_sync_soon(lambda: self._event.set())

    async def sleep(self, seconds: float) -> None:
        with self._trio.move_on_after(seconds):
            await self._event.wait()
        self._event = self._trio.Event()


async def run_async(waiting: Wait) -> None:
    event = _AsyncioEvent() if on_asyncio() else _TrioEvent()
    with closing(waiting(event.set)) as sleeps:
        for seconds in sleeps:
            await event.sleep(seconds)


def wait(permit: Permit) -> None:
    """Return once a waiting permit is admitted or refused."""
    queue = _CHEAP_QUEUE if in_greenlet() else _COSTLY_QUEUE
    run(lambda wake: _take_turn(permit, queue, wake, blocks=True))


async def wait_async(permit: Permit) -> None:
    await run_async(lambda wake: _take_turn(permit, _CHEAP_QUEUE, wake, blocks=False))
