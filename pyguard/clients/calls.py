"""One outbound call and its attempts. It decides; each client's own loop sends and sleeps."""

import random
import time
from collections.abc import Mapping
from typing import NamedTuple

from pyguard._native.calls import CallPermit
from pyguard._native.refusals import BreakerOpen, Refused
from pyguard.breaker import BreakerState
from pyguard.clients.retries import IDEMPOTENT, parse_retry_after, pause_before_retry
from pyguard.clients.settings import parse_client
from pyguard.clients.upstreams import Upstream, Upstreams
from pyguard.config.errors import ConfigError
from pyguard.guard import Guard

# Forked workers must not draw the same pauses, nor may we disturb a program's seeded numbers.
_random = random.SystemRandom()


class Dialect(NamedTuple):
    """One library's exceptions."""

    faults: tuple[type[Exception], ...]  # those for which the upstream is to blame
    breaker_open: type[Refused]
    overloaded: type[Refused]


class Caller:
    """What an adapter or a transport keeps between calls."""

    def __init__(
        self, owner: str, guard: Guard, dialect: Dialect, options: Mapping[str, object]
    ) -> None:
        if not isinstance(guard, Guard):
            raise ConfigError(f"{owner}: needs a Guard, not {type(guard).__name__}")
        self.dialect = dialect
        self.settings = parse_client(owner, options)
        self._upstreams = Upstreams(guard, self.settings.breaker)

    def call(self, method: str, url: str, *, is_replayable: bool) -> "Call":
        return Call(self, self._upstreams.find(url), is_replayable and method.upper() in IDEMPOTENT)


class Call:
    """Each attempt is a ``begin``, then ``raised`` or ``answered``.

    Those return the seconds to sleep before the next one, or ``None`` if this was the last. The
    last answer keeps its slot until ``end``.
    """

    def __init__(self, caller: Caller, upstream: Upstream | None, is_repeatable: bool) -> None:
        self._settings = caller.settings
        self._dialect = caller.dialect
        self._upstream = upstream
        self._is_repeatable = is_repeatable
        self._attempts = 0
        self._permit: CallPermit | None = None

    def begin(self) -> None:
        """Raises ``BreakerOpen`` or ``Overloaded``."""
        if self._upstream is None:
            return
        try:
            self._permit = self._upstream.breaker.permit()
        except Refused as refusal:
            is_open = isinstance(refusal, BreakerOpen)
            kind = self._dialect.breaker_open if is_open else self._dialect.overloaded
            raise kind(str(refusal), retry_after=refusal.retry_after, name=refusal.name) from None
        self._attempts += 1
        if self._attempts == 1:
            self._upstream.budget.note_call()

    def raised(self, error: BaseException) -> float | None:
        self.end(error)
        return self._pause(None, None) if isinstance(error, self._dialect.faults) else None

    def answered(self, status: int, retry_after: str | None) -> float | None:
        if self._upstream is None or self._permit is None:
            return None
        if status >= 500:
            self._permit.fail()
        elif status != 429:
            self._upstream.budget.note_success()
            return None
        pause = self._pause(status, parse_retry_after(retry_after, time.time()))
        if pause is not None:
            self.end()
        return pause

    def end(self, error: BaseException | None = None) -> None:
        """Free the slot, and tell the breaker. Safe to repeat."""
        permit, self._permit = self._permit, None
        if permit is not None:
            if error is not None and not isinstance(error, self._dialect.faults):
                error = Refused()  # which counts as neither: the caller's mistake, or it gave up
            permit.__exit__(None, error, None)

    def _pause(self, status: int | None, asked: float | None) -> float | None:
        if self._upstream is None or not self._is_repeatable:
            return None
        pause = pause_before_retry(self._settings, self._attempts, status, asked, _random.random())
        if pause is None or self._upstream.breaker.state is not BreakerState.CLOSED:
            return None
        return pause if self._upstream.budget.take_retry() else None
