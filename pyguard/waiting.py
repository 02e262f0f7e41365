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

from pyguard._native.host import Attachment
from pyguard._native.ledger import Ledger
from pyguard._native.limiter import Reservation
from pyguard._native.permit import Permit
from pyguard._native.waiter import Waiter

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
        waiter.reserve()
        if waiter.question is not None:
            yield from waiter.ledger.consult(waiter.question, wake)
        if due := waiter.settle():
            yield from _pause(waiter.ledger.attachment, due)
        while left := waiter.advance():
            patient = waiter.ledger.attachment.is_real_time and not waiter.is_first
            yield left / 1e9 if patient else min(left / 1e9, _POLL)
    finally:
        waiter.leave()


def redeem(reservation: Reservation, ledger: Ledger, wake: Callable[[], object]) -> Sleeps:
    try:
        if reservation.question is not None:
            yield from ledger.consult(reservation.question, wake)
            reservation.settle()
        if reservation.due:
            yield from _pause(ledger.attachment, reservation.due)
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


def _new_bell() -> Any:
    """A lock that is held: releasing it wakes the sleeper, at a tenth of an Event's cost."""
    if in_greenlet():
        import gevent.lock

        return gevent.lock.Semaphore(0)
    bell = _thread.allocate_lock()
    bell.acquire()
    return bell


def run(plan: Plan) -> None:
    bell = _new_bell()

    def wake() -> None:
        with suppress(RuntimeError):  # it has been rung already
            bell.release()

    sleeps = plan(wake)
    try:
        for seconds in sleeps:
            bell.acquire(True, seconds)
    finally:
        sleeps.close()


async def run_async(plan: Plan) -> None:
    import asyncio

    loop, bell = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(bell.set)

    with closing(plan(wake)) as sleeps:
        for seconds in sleeps:
            alarm = loop.call_later(seconds, bell.set)
            try:
                await bell.wait()
            finally:
                alarm.cancel()
            bell.clear()


def wait(permit: Permit) -> None:
    """Return once a waiting permit is admitted or refused."""
    queue = _CHEAP_QUEUE if in_greenlet() else _COSTLY_QUEUE
    run(lambda wake: _take_turn(permit, queue, wake))


async def wait_async(permit: Permit) -> None:
    await run_async(lambda wake: _take_turn(permit, _CHEAP_QUEUE, wake))
