"""Rate limits for use outside a request."""

from pyguard import waiting
from pyguard._native.limiter import Buckets, Decision, Reservation
from pyguard._native.refusals import rate_limited
from pyguard.config.durations import Duration
from pyguard.config.errors import read, show
from pyguard.config.rule import parse_wait


class Limiter(Buckets):
    """A bucket for each key, shared by the host's workers. Get one from ``Guard.limiter``.

        sms = guard.limiter("sms", "5/hour")
        if sms.allow(phone_number):
            send_code(phone_number)

    A key is text, bytes, a number, an object with a ``str()`` of its own, or a tuple of these.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        return self._record.name

    def acquire(self, key: object = "", cost: float = 1, *, wait: Duration = 0) -> Decision:
        """Take the tokens, sleeping for up to ``wait`` until they come, in order of arrival.

        Raises ``RateLimited`` at once if they would come later than that.
        """
        reservation = self._reserve_or_raise(key, cost, wait)
        if reservation.delay:
            waiting.run(lambda _: waiting.redeem(reservation, self._record.attachment))
        return reservation.decision

    async def acquire_async(
        self, key: object = "", cost: float = 1, *, wait: Duration = 0
    ) -> Decision:
        """Like ``acquire``, without blocking the event loop."""
        reservation = self._reserve_or_raise(key, cost, wait)
        if reservation.delay:
            await waiting.run_async(lambda _: waiting.redeem(reservation, self._record.attachment))
        return reservation.decision

    async def check_async(self, key: object = "", cost: float = 1) -> Decision:
        """Like ``check``, for async code."""
        return self.check(key, cost)

    def _reserve_or_raise(self, key: object, cost: float, wait: Duration) -> Reservation:
        patience = read(f"limiter {show(self.name)}", "wait", wait, parse_wait) if wait else 0
        reservation = self._reserve(key, cost, patience)
        if not reservation.decision:
            raise rate_limited(self.name, reservation.decision.retry_after)
        return reservation

    def __repr__(self) -> str:
        return f"<Limiter {self.name!r}>"
