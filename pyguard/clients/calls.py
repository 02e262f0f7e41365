"""One outbound call and its retries, the same for every HTTP library."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from pyguard._native.base.refusals import BreakerOpen, Refused
from pyguard._native.breaker.calls import CallPermit
from pyguard._rules.upstreams import Upstream
from pyguard._runtime.logs import logger
from pyguard.breaker import BreakerState
from pyguard.clients.retries import IDEMPOTENT, parse_retry_after, pause_before_retry
from pyguard.clients.settings import parse_client
from pyguard.clients.upstreams import upstream_name
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard, parts_of

# Forked workers must not draw the same pauses, nor may we disturb a program's seeded numbers.
_random = random.SystemRandom()

# What any library raises for a bad argument or a missing file.
_CALLER_ERRORS = (Refused, ValueError, TypeError, OSError)


class LibraryErrors(NamedTuple):
    """The exception classes of one HTTP library."""

    upstream_errors: tuple[type[Exception], ...]  # failures of the upstream
    caller_errors: tuple[type[Exception], ...]  # the library's other errors
    breaker_open: type[Refused]
    overloaded: type[Refused]


class Caller:
    """The settings and state that an adapter or a transport keeps between calls."""

    def __init__(
        self, owner: str, guard: Guard, errors: LibraryErrors, options: Mapping[str, object]
    ) -> None:
        if not isinstance(guard, Guard):
            raise ConfigError(f"{owner}: needs a Guard, not {type(guard).__name__}")
        self.errors = errors
        self.settings = parse_client(owner, options)
        self._guard = guard
        self._has_warned = False

    def call(self, method: str, url: str, *, is_replayable: bool) -> "Call":
        name, parts = upstream_name(url), parts_of(self._guard)
        if name is None:  # the library will reject the URL
            return Call(self, None, method, is_replayable)
        upstream = parts.registry.upstreams.find(name, self.settings.breaker, parts.manifest)
        if upstream is None and not self._has_warned:
            self._has_warned = True
            logger().warning(
                "guard %s: too many upstreams are open or busy; "
                "until one can be evicted, calls to further ones get no breaker and no retries",
                show(self._guard.name),
            )
        return Call(self, upstream, method, is_replayable)


class Call:
    """One outbound call. Each attempt is a ``begin``, then ``raised`` or ``answered``.

    Those two return the seconds to sleep before the next attempt, or ``None`` if this was the last.
    The last response keeps its slot until ``end``.
    """

    def __init__(
        self, caller: Caller, upstream: Upstream | None, method: str, is_replayable: bool
    ) -> None:
        self._settings = caller.settings
        self._errors = caller.errors
        self._upstream = upstream
        self._is_repeatable = is_replayable and method.upper() in IDEMPOTENT
        self._runs_callers_code = not is_replayable  # to produce the request's body
        self._is_event_stream = False
        self._attempts = 0
        self._permit: CallPermit | None = None

    def send(self, attempt: Callable[[], Any]) -> Any:
        """Call ``attempt`` until it needs no retry. Return its last response, or raise."""
        while True:
            self.begin()
            try:
                response = attempt()
            except BaseException as error:
                if (pause := self.raised(error)) is None:
                    raise
            else:
                if (pause := self.answered(response.status_code, response.headers)) is None:
                    return response
                response.close()
            time.sleep(pause)

    def begin(self) -> None:
        """Start an attempt, or raise ``BreakerOpen`` or ``Overloaded``."""
        if self._upstream is None:
            return
        try:
            self._permit = CallPermit(
                self._upstream.breaker,
                has_timeout=self._settings.timeout is not None,
                should_end=True,
            )
        except Refused as refusal:
            is_open = isinstance(refusal, BreakerOpen)
            kind = self._errors.breaker_open if is_open else self._errors.overloaded
            raise kind(str(refusal), retry_after=refusal.retry_after, name=refusal.name) from None
        self._attempts += 1
        if self._attempts == 1:
            self._upstream.budget.note_call()

    def raised(self, error: BaseException) -> float | None:
        self.end(error)
        return self._pause(None, None) if isinstance(error, self._errors.upstream_errors) else None

    def answered(self, status: int, headers: Mapping[str, str]) -> float | None:
        if self._upstream is None or self._permit is None:
            return None
        if status >= 500:
            self._permit.fail()
        elif status != 429:
            self._upstream.budget.note_success()
            self._runs_callers_code = False
            content_type = headers.get("Content-Type", "").lower()
            self._is_event_stream = content_type.startswith("text/event-stream")
            self._permit.answered()
            return None
        pause = self._pause(status, parse_retry_after(headers.get("Retry-After"), time.time()))
        if pause is not None:
            self.end()
        return pause

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap reads of the response's body. An error in them ends the call."""
        try:
            self.note_reading()
            yield
        except GeneratorExit:  # the reader stopped early, and may yet read the rest or close
            raise
        except BaseException as error:
            self.end(error)
            raise

    def note_reading(self) -> None:
        """Call before each read of the body, so that the reader's own time is not a stall."""
        if (permit := self._permit) is not None:
            permit.answered()

    def end(self, error: BaseException | None = None) -> None:
        """Free the slot, and tell the breaker. Safe to repeat."""
        permit, self._permit = self._permit, None
        if permit is not None:
            permit.__exit__(None, None if error is None else self._for_breaker(error), None)

    def _for_breaker(self, error: BaseException) -> BaseException:
        """Translate a library's error into one that the breaker classifies correctly."""
        if isinstance(error, self._errors.upstream_errors):
            return error
        is_caller_error = self._runs_callers_code or isinstance(
            error, _CALLER_ERRORS + self._errors.caller_errors
        )
        if is_caller_error and isinstance(error, Exception):
            return Refused()  # which counts as neither
        if self._is_event_stream:
            return GeneratorExit()  # counts as a reader that stopped early
        # What is left came from outside, as from a signal's handler, so it is a cancellation.
        return BaseException() if isinstance(error, Exception) else error

    def _pause(self, status: int | None, asked: float | None) -> float | None:
        if self._upstream is None or not self._is_repeatable:
            return None
        pause = pause_before_retry(self._settings, self._attempts, status, asked, _random.random())
        if pause is None or self._upstream.breaker.state is not BreakerState.CLOSED:
            return None
        return pause if self._upstream.budget.take_retry() else None
