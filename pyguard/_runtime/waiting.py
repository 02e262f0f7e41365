"""Waiting for tokens, slots and Redis.

The logic is written once, as generators that yield how long to sleep. ``run`` drives them in a
thread or a greenlet, and ``run_async`` on an event loop.
"""

import _thread
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

from pyguard._native.gate.permit import Permit
from pyguard._native.gate.waiter import Waiter
from pyguard._native.ratelimit.limiter import Reservation
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.host import Attachment

Sleeps = Generator[float, None, None]
Plan = Callable[[Callable[[], object]], Sleeps]  # given a function that cuts a sleep short

# Other processes free slots, and tests move a fake clock, without telling anyone.
_POLL = 0.002
_CHEAP_QUEUE = 100
_COSTLY_QUEUE = 1  # where a waiter holds a worker


def _pause(attachment: Attachment, until: int) -> Sleeps:
    """Under a fake clock it ends when that is moved far enough, or after as much real time."""
    real_until = until - attachment.now() + time.monotonic_ns()
    while (left := min(until - attachment.now(), real_until - time.monotonic_ns())) > 0:
        yield left / 1e9 if attachment.is_real_time else _POLL


def _take_turn(permit: Permit, queue: int, wake: Callable[[], object]) -> Sleeps:
    waiter = Waiter(permit, queue, wake)
    try:
        if waiter.is_early:
            yield from waiter.first_sync()
            if not permit.waiting:
                return
        waiter.reserve()
        if waiter.script_call is not None:
            yield from waiter.store.await_reply(waiter.script_call, wake)
        if due := waiter.settle():
            yield from _pause(waiter.store.attachment, due)
        while left := waiter.advance():
            may_wait = waiter.store.attachment.is_real_time and not waiter.is_first
            yield left / 1e9 if may_wait else min(left / 1e9, _POLL)
    finally:
        waiter.leave()


def redeem(reservation: Reservation, store: Store, wake: Callable[[], object]) -> Sleeps:
    try:
        if reservation.script_call is not None:
            yield from store.await_reply(reservation.script_call, wake)
            reservation.settle()
        if reservation.due:
            yield from _pause(store.attachment, reservation.due)
    except GeneratorExit:
        reservation.cancel()
        raise


def in_greenlet() -> bool:
    gevent = sys.modules.get("gevent")
    monkey = sys.modules.get("gevent.monkey")
    return gevent is not None and (
        isinstance(gevent.getcurrent(), gevent.Greenlet)
        or (monkey is not None and monkey.is_module_patched("socket"))
    )


def _new_event() -> Any:
    """A lock that is held: releasing it wakes the sleeper, at a tenth of an Event's cost."""
    if in_greenlet():
        import gevent.lock

        return gevent.lock.Semaphore(0)
    event = _thread.allocate_lock()
    event.acquire()
    return event


def run(plan: Plan) -> None:
    event = _new_event()

    def wake() -> None:
        with suppress(RuntimeError):  # it has been rung already
            event.release()

    sleeps = plan(wake)
    try:
        for seconds in sleeps:
            event.acquire(True, seconds)
    finally:
        sleeps.close()


def on_asyncio() -> bool:
    """If not, the event loop is trio's."""
    import asyncio

    return asyncio._get_running_loop() is not None


class _AsyncioEvent:
    def __init__(self) -> None:
        import asyncio

        self._loop, self._rung = asyncio.get_running_loop(), asyncio.Event()

    def ring(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._rung.set)

    async def sleep(self, seconds: float) -> None:
        alarm = self._loop.call_later(seconds, self._rung.set)
        try:
            await self._rung.wait()
        finally:
            alarm.cancel()
        self._rung.clear()


class _TrioEvent:
    def __init__(self) -> None:
        self._trio = sys.modules["trio"]
        self._loop, self._rung = self._trio.lowlevel.current_trio_token(), self._trio.Event()

    def ring(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.run_sync_soon(lambda: self._rung.set())

    async def sleep(self, seconds: float) -> None:
        with self._trio.move_on_after(seconds):
            await self._rung.wait()
        self._rung = self._trio.Event()


async def run_async(plan: Plan) -> None:
    event = _AsyncioEvent() if on_asyncio() else _TrioEvent()
    with closing(plan(event.ring)) as sleeps:
        for seconds in sleeps:
            await event.sleep(seconds)


def wait(permit: Permit) -> None:
    """Return once a waiting permit is admitted or refused."""
    queue = _CHEAP_QUEUE if in_greenlet() else _COSTLY_QUEUE
    run(lambda wake: _take_turn(permit, queue, wake))


async def wait_async(permit: Permit) -> None:
    await run_async(lambda wake: _take_turn(permit, _CHEAP_QUEUE, wake))
