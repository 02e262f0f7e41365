"""Rate limits for use outside a request."""

from collections.abc import Sequence
from functools import lru_cache, partial

from pyguard._native.base.refusals import rate_limited, redis_unavailable
from pyguard._native.ratelimit.limiter import (
    Buckets,
    Decision,
    PublishedTable,
    Reservation,
    called_directly,
)
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.records import Record
from pyguard._runtime import waiting
from pyguard._runtime.logs import logger
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError, read, show
from pyguard.config.limiter import LimiterSettings, change_limiter
from pyguard.config.published import Table
from pyguard.config.rule import parse_wait


@lru_cache(64)  # a limiter or a view's limit may be made anew for each request
def log_ignored_settings(reason: str) -> None:
    logger().error("published settings are ignored: %s", reason)


def _settings_for(name: str, given: Table, published: Table | None) -> LimiterSettings:
    try:
        return change_limiter(name, given, published or {})
    except ConfigError as error:
        log_ignored_settings(str(error))
        return change_limiter(name, given, {})


@called_directly
class Limiter(Buckets):
    """A bucket for each key, shared by the host or the fleet. Get one from ``Guard.limiter``.

        sms = guard.limiter("sms", "5/hour")
        if sms.allow(phone_number):
            send_code(phone_number)

    A key is text, bytes, a number, an object with a ``str()`` of its own, or a tuple of these.
    """

    __slots__ = ("_given",)

    def __init__(
        self,
        record: Record,
        store: Store,
        rates: Sequence[Rate],
        on_outage: str | None,
        exact: bool = True,
        given: Table | None = None,
        published: PublishedTable | None = None,
    ) -> None:
        self._given = given or {}
        published = published or PublishedTable()
        settings_for = partial(_settings_for, record.name, self._given)
        super().__init__(record, store, rates, on_outage, exact, published, settings_for)

    @property
    def name(self) -> str:
        return self._record.name

    def acquire(self, key: object = "", cost: float = 1, *, wait: Duration = 0) -> Decision:
        """Take the tokens, sleeping for up to ``wait`` until they come, in order of arrival.

            partner.acquire(wait="2s")
            call_partner()

        Raises ``RateLimited`` at once if they would come later than that, and ``Overloaded`` if
        Redis is unavailable and ``on_outage`` is ``"deny"``. By default it does not wait.
        """
        reservation = self._reserve(key, cost, self._max_delay(wait))
        reservation.wait_for_redis()
        if reservation.due:
            waiting.run(partial(waiting.wait_for_reservation, reservation, self._store))
        return self._granted(reservation)

    async def acquire_async(
        self, key: object = "", cost: float = 1, *, wait: Duration = 0
    ) -> Decision:
        """Like ``acquire``, without blocking the event loop."""
        return self._granted(await self._reserve_async(key, cost, self._max_delay(wait)))

    async def check_async(self, key: object = "", cost: float = 1) -> Decision:
        """Like ``check``, without blocking the event loop while Redis replies."""
        return (await self._reserve_async(key, cost, 0)).decision

    def _max_delay(self, wait: Duration) -> int:
        return read(f"limiter {show(self.name)}", "wait", wait, parse_wait) if wait else 0

    async def _reserve_async(self, key: object, cost: float, max_delay: int) -> Reservation:
        if first_sync := self._store.attachment.first_sync:
            await first_sync.wait_async()
        reservation = self._reserve(key, cost, max_delay)
        if reservation.script_call or reservation.due:
            await waiting.run_async(partial(waiting.wait_for_reservation, reservation, self._store))
        return reservation

    def _granted(self, reservation: Reservation) -> Decision:
        if reservation.denied:
            raise redis_unavailable(self.name)
        if not reservation.decision:
            raise rate_limited(self.name, reservation.decision.retry_after)
        return reservation.decision

    def __repr__(self) -> str:
        return f"<Limiter {self.name!r}>"
