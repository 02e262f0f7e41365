"""Paces the calls to each upstream, and holds them back after a 429.

Both are buckets with the upstream's name as their key, so any number of upstreams uses two of the
guard's names, and Redis shares them across the fleet.
"""

from pyguard._native.base.refusals import RateLimited
from pyguard.clients.time_limits import TimeLimit
from pyguard.clients.waits import Waits
from pyguard.config.durations import SECOND
from pyguard.guard import Guard, parts_of
from pyguard.limiter import Limiter

# Calls are spaced evenly, since any burst could overfill an upstream's window. They are also spaced
# this much wider than the rate, so that one which is delayed on its way does not crowd the next.
_MARGIN = 1.06
_SLACK = 0.02  # seconds by which two readings of one pause may differ


class Pacer:
    def __init__(self, guard: Guard, rate: tuple[int, float] | Limiter) -> None:
        if isinstance(rate, tuple):
            count, period = rate
            name = f"outbound:{count}/{period:.15g}s"
            rate = guard.limiter(name, (count, period * _MARGIN), 1, on_outage="share")
        self._tokens = rate
        # A token is a second, so a bucket's debt is what is left of its upstream's pause.
        self._pauses = guard.limiter("outbound:pauses", "1/second", on_outage="local")
        self._guard = guard

    async def take_turn(self, waits: Waits, upstream: str, limit: TimeLimit) -> None:
        """Wait until a call may be sent. Raise ``RateLimited`` at once if that is too far off."""
        has_token, waited_until = False, 0.0
        while True:
            pause = await self._pause_left(waits, upstream)
            ends_at = self._now() + pause
            if pause and ends_at > waited_until + _SLACK:
                if pause > limit.longest_wait():
                    message = f"upstream {upstream!r} has asked for a pause"
                    raise RateLimited(message, retry_after=pause, name=upstream)
                await waits.sleep(pause)
                waited_until = ends_at
            elif has_token:
                return
            # After a pause the call queues again, or all that it held back would go at once.
            queued_at = self._now()
            await waits.method(self._tokens, "acquire", upstream, wait=limit.longest_wait())
            if self._now() - queued_at < _SLACK:  # too soon to ask Redis for the pause again
                return
            has_token = True

    async def has_turn_within(self, waits: Waits, upstream: str, seconds: float) -> bool:
        delay = (await waits.method(self._tokens, "peek", upstream)).retry_after
        return delay is not None and max(delay, await self._pause_left(waits, upstream)) <= seconds

    async def hold_back(self, waits: Waits, upstream: str, seconds: float) -> None:
        """Lengthen the upstream's pause to ``seconds`` from now.

        Of pauses that race, a shorter one may win. The next 429 then lengthens it.
        """
        missing = seconds - await self._pause_left(waits, upstream)
        if missing > _SLACK:
            pause = (await waits.method(self._pauses, "charge", upstream, missing)).reset_after
            # Others may have charged since we looked. Each takes back its own part of the excess.
            if (excess := min(pause - seconds, missing)) > _SLACK:
                await waits.method(self._pauses, "refund", upstream, excess)

    def _now(self) -> float:
        return parts_of(self._guard).attachment.now() / SECOND

    async def _pause_left(self, waits: Waits, upstream: str) -> float:
        return float((await waits.method(self._pauses, "peek", upstream)).reset_after)
