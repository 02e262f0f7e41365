"""Semaphores: limits on how much runs at once, on a host or across the fleet."""

import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from pyguard._native.shm.records import Record
from pyguard._native.shm.semaphore import Slot, Slots
from pyguard._runtime import waiting
from pyguard._runtime.libraries import in_greenlet
from pyguard.config.durations import SECOND, Duration
from pyguard.config.errors import ConfigError, read, reject_conflicts, show
from pyguard.config.rule import parse_wait
from pyguard.config.semaphore import Settings

if TYPE_CHECKING:
    from pyguard._redis.semaphores import FleetSlots

__all__ = ["Semaphore", "Slot"]

# Other processes free slots without telling anyone. A process's first waiter looks for all of its
# waiters, less often when they are many. The others look too, in case its event loop is blocked.
_POLL, _POLL_PER_WAITER, _SLOW_POLL = 0.002, 0.00002, 0.5
# In a queue this long, a waiter that comes or goes makes no call to Redis: the next poll tells it.
_LONG_QUEUE = 16


class Semaphore(Slots):
    """A cap on work in progress on a host, or with Redis on all. See ``Guard.semaphore``.

    engine = guard.semaphore("engine", 6, per_key=2)
    with engine.slot(device, wait="30s"):
        scan(sample)
    """

    _fleet: "FleetSlots | None"

    def __init__(
        self, record: Record, fleet: "FleetSlots | None", published: Callable[[], Settings | None]
    ) -> None:
        super().__init__(record, fleet)
        self._given: Settings = {}
        self._published = published

    @property
    def name(self) -> str:
        """The name under which it appears in statistics, and can be published."""
        return self._record.name

    def slot(self, key: object = "", wait: Duration = 0) -> Slot:
        """Return a slot, to hold in a ``with`` or an ``async with`` block.

            async with engine.slot(device, wait="30s"):
                await scan(sample)

        Entering the block waits for up to ``wait``, in order of arrival, and then raises
        ``Overloaded``. By default it does not wait. It takes the same keys as a ``Limiter``.
        """
        if wait:
            return Slot(self, key, read(_owner(self.name), "wait", wait, parse_wait))
        return Slot(self, key, 0)

    def __repr__(self) -> str:
        return f"<Semaphore {self.name!r}>"

    def _adopt(self, given: Settings) -> None:
        reject_conflicts("semaphore", self.name, self._given, given)
        self._fill_in(given)

    def _fill_in(self, defaults: Settings) -> None:
        if not defaults.keys() <= self._given.keys():
            self._given = defaults | self._given

    def _catch_up(self) -> None:
        """Put the code's settings in force, under any published ones."""
        while (latest := (self._given, self._published())) != self._applied:
            if not (settings := latest[0] | (latest[1] or {})):
                raise ConfigError(
                    f"{_owner(self.name)}: has neither limit nor per_key; give one where this "
                    "process makes the semaphore, or in the guard's settings"
                )
            self._configure(settings.get("limit"), settings.get("per_key"), latest)

    def _wait(self, slot: Slot) -> None:
        waiting.run(partial(self._take_turn, slot, blocks=not in_greenlet()))

    async def _wait_async(self, slot: Slot) -> None:
        await waiting.run_async(partial(self._take_turn, slot, blocks=False))

    def _take_turn(self, slot: Slot, wake: Callable[[], object], *, blocks: bool) -> waiting.Sleeps:
        """Wait in the queue until the slot is held, or its time is up.

        However short that time, Redis's answer is waited for. A caller that ``blocks`` may read it.
        """
        attachment, fleet, tickets = self._attachment, self._fleet, self._tickets
        slot._join(wake)
        until, version, reply_due = attachment.now() + slot._max_wait, 0, 0.0
        if fleet and slot._is_waiting and not (slot._max_wait >= SECOND and self._is_crowded()):
            version, reply_due = fleet.ask(tickets, wake, blocks=blocks)
        while slot._is_waiting and attachment.enabled:
            left = (until - attachment.now()) / 1e9
            hosts = fleet.hosts_in_outage(tickets) if fleet else 1
            if fleet and not hosts and tickets.answered < version:
                left = max(left, reply_due - time.monotonic())
                if left <= 0:
                    fleet.time_out(tickets, version)
            attachment.refresh()
            self._catch_up()
            self._advance(hosts)
            if left <= 0 or not slot._is_waiting:
                return
            if fleet:
                fleet.poll(tickets, wake)
            polls = slot._is_first or not attachment.is_real_time
            yield min(left, _POLL + _POLL_PER_WAITER * self._own_waiters if polls else _SLOW_POLL)

    def _tell_fleet(self, was_waiter: bool) -> None:
        if self._fleet and not (was_waiter and self._is_crowded()):
            self._fleet.send(self._tickets)

    def _is_crowded(self) -> bool:
        return self._tickets.waiters > _LONG_QUEUE


@lru_cache(64)
def _owner(name: str) -> str:
    return f"semaphore {show(name)}"
