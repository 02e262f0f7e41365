"""Rate limits for use outside a request."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import EllipsisType
from typing import Any, TypeVar, overload

from pyguard._native.base.refusals import banned, of_key, rate_limited, redis_unavailable
from pyguard._native.ratelimit.decision import Decision
from pyguard._native.ratelimit.limiter import Buckets, PublishedTable, called_directly
from pyguard._native.ratelimit.rate import Rate
from pyguard._native.ratelimit.reservation import OPERATIONS, Reservation, Terms
from pyguard._native.ratelimit.store import Store
from pyguard._native.shm.records import Record
from pyguard._runtime import waiting
from pyguard._runtime.decorators import decorate, limited
from pyguard._runtime.logs import fields, logger
from pyguard.config import values
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError, read, show
from pyguard.config.limiter import change_limiter
from pyguard.config.published import Table
from pyguard.config.rule import Rates, parse_wait

F = TypeVar("F", bound=Callable[..., Any])
KeysRate = Rates | EllipsisType  # for ``Guard.buckets``: what the rule's callable gives the key


@lru_cache(64)  # a limiter or a view's limit may be made anew for each request
def log_ignored_settings(reason: str) -> None:
    extra = fields("rules.ignored", error=reason)
    logger().error("published settings are ignored: %s", reason, extra=extra)


def _terms_for(name: str, given: Table, published: Table | None) -> Terms:
    try:
        return Terms(*change_limiter(name, given, published or {}))
    except ConfigError as error:
        log_ignored_settings(str(error))
        return Terms(*change_limiter(name, given, {}))


@called_directly
class Limiter(Buckets):
    """A bucket for each key, shared by the host or the fleet. Get one from ``Guard.limiter``.

        sms = guard.limiter("sms", "5/hour")
        if sms.allow(phone_number):
            send_code(phone_number)

    A key is text, bytes, a number, an object with a ``str()`` of its own, or a tuple of these. With
    no key, all callers share one bucket. Each method has an ``_async`` form, which never blocks
    the event loop. ``rate=`` is only for ``Guard.buckets`` of a rule whose rate is a callable.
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
        locate: Callable[[object, object], tuple[Terms, int]] | None = None,
    ) -> None:
        self._given = given or {}
        terms, published = Terms(rates, on_outage, exact), published or PublishedTable()
        terms_for = partial(_terms_for, record.name, self._given)
        super().__init__(record, store, terms, published, terms_for, locate)

    @property
    def name(self) -> str:
        """The name under which it appears in statistics, and can be published."""
        return self._record.name

    def acquire(
        self, key: object = "", cost: float = 1, *, wait: Duration = 0, rate: KeysRate = ...
    ) -> Decision:
        """Take the tokens, sleeping for up to ``wait`` until they come, in order of arrival.

            partner.acquire(wait="2s")
            call_partner()

        Raises ``RateLimited`` at once if they would come later than that, and ``Overloaded`` if
        Redis is unavailable and ``on_outage`` is ``"deny"``. By default it does not wait.
        """
        return self._granted(self._run("take", key, cost, rate, wait), key)

    def charge(self, key: object = "", cost: float = 1, *, rate: KeysRate = ...) -> Decision:
        """Take the tokens whatever is left, into debt if need be: for a cost known after the work.

        tokens.acquire(api_key)
        tokens.charge(api_key, ask_model(prompt).usage.total_tokens)
        """
        return self._run("charge", key, cost, rate).decision

    def peek(self, key: object = "", cost: float = 1, *, rate: KeysRate = ...) -> Decision:
        """Return the ``Decision`` that ``check`` would give, without taking any tokens."""
        return self._run("peek", key, cost, rate).decision

    def refund(self, key: object = "", cost: float = 1, *, rate: KeysRate = ...) -> None:
        """Put tokens back, up to a full bucket."""
        self._run("refund", key, cost, rate)

    def reset(self, key: object = "", *, rate: KeysRate = ...) -> None:
        """Fill the key's bucket, and lift any ban."""
        self._run("refund", key, math.inf, rate)

    async def allow_async(self, key: object = "", cost: float = 1, *, rate: KeysRate = ...) -> bool:
        """``allow``, for an event loop."""
        return (await self._run_async("take", key, cost, rate)).decision.allowed

    async def check_async(
        self, key: object = "", cost: float = 1, *, rate: KeysRate = ...
    ) -> Decision:
        """``check``, for an event loop."""
        return (await self._run_async("take", key, cost, rate)).decision

    async def acquire_async(
        self, key: object = "", cost: float = 1, *, wait: Duration = 0, rate: KeysRate = ...
    ) -> Decision:
        """``acquire``, for an event loop."""
        return self._granted(await self._run_async("take", key, cost, rate, wait), key)

    async def charge_async(
        self, key: object = "", cost: float = 1, *, rate: KeysRate = ...
    ) -> Decision:
        """``charge``, for an event loop."""
        return (await self._run_async("charge", key, cost, rate)).decision

    async def peek_async(
        self, key: object = "", cost: float = 1, *, rate: KeysRate = ...
    ) -> Decision:
        """``peek``, for an event loop."""
        return (await self._run_async("peek", key, cost, rate)).decision

    async def refund_async(
        self, key: object = "", cost: float = 1, *, rate: KeysRate = ...
    ) -> None:
        """``refund``, for an event loop."""
        await self._run_async("refund", key, cost, rate)

    async def reset_async(self, key: object = "", *, rate: KeysRate = ...) -> None:
        """``reset``, for an event loop."""
        await self._run_async("refund", key, math.inf, rate)

    @overload
    def __call__(self, function: F, /) -> F: ...
    @overload
    def __call__(
        self,
        /,
        *,
        key: object = "",
        cost: float | Callable[..., float] = 1,
        wait: Duration = 0,
        rate: KeysRate | Callable[..., Rates] = ...,
    ) -> Callable[[F], F]: ...
    def __call__(
        self,
        function: Any = None,
        /,
        *,
        key: Any = "",
        cost: Any = 1,
        wait: Duration = 0,
        rate: Any = ...,
    ) -> Any:
        """Decorate a plain or async function, so that each call first does an ``acquire``.

            @sms(key=lambda number, text: number, wait="2s")
            def send(number, text): ...

        A ``key``, ``cost`` or ``rate`` that is a callable is given the function's arguments.
        """
        self._max_delay(wait)
        if not callable(cost):
            read(f"limiter {show(self.name)}", "cost", cost, values.cost)
        if function is None:
            return partial(self, key=key, cost=cost, wait=wait, rate=rate)
        settings = {"key": key, "cost": cost, "wait": wait, "rate": rate}

        def arguments(args: Any, kwargs: Any) -> dict[str, Any]:
            return {
                n: its(*args, **kwargs) if callable(its) else its for n, its in settings.items()
            }

        return decorate(
            function,
            partial(
                limited,
                lambda args, kwargs: self.acquire(**arguments(args, kwargs)),
                lambda args, kwargs: self.acquire_async(**arguments(args, kwargs)),
            ),
            "a limiter",
        )

    def _max_delay(self, wait: Duration) -> int:
        return read(f"limiter {show(self.name)}", "wait", wait, parse_wait) if wait else 0

    def _run(
        self, operation: str, key: object, cost: float, rate: KeysRate, wait: Duration = 0
    ) -> Reservation:
        reservation = self._start(OPERATIONS[operation], key, cost, rate, self._max_delay(wait))
        reservation.wait_for_redis()
        if reservation.due:
            waiting.run(partial(waiting.wait_for_reservation, reservation, self._store))
        return reservation

    async def _run_async(
        self, operation: str, key: object, cost: float, rate: KeysRate, wait: Duration = 0
    ) -> Reservation:
        if first_sync := self._store.attachment.first_sync:
            await first_sync.wait_async()
        reservation = self._start(OPERATIONS[operation], key, cost, rate, self._max_delay(wait))
        if reservation.script_call or reservation.due:
            await waiting.run_async(partial(waiting.wait_for_reservation, reservation, self._store))
        return reservation

    def _granted(self, reservation: Reservation, key: object) -> Decision:
        if reservation.denied:
            raise of_key(redis_unavailable(self.name), key)
        if not reservation.decision:
            refusal = banned if reservation.is_banned else rate_limited
            raise of_key(refusal(self.name, reservation.decision.retry_after), key)
        return reservation.decision

    def __repr__(self) -> str:
        return f"<Limiter {self.name!r}>"
