"""One outbound call and its retries, the same for every HTTP library."""

import random
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from pyguard._native.base.refusals import Refused, out_of_time
from pyguard._native.breaker.calls import CallPermit
from pyguard._native.http.timeouts import TIMEOUT_HEADER
from pyguard._rules.upstreams import Upstream
from pyguard._runtime.logs import fields, logger
from pyguard.breaker import BreakerState
from pyguard.clients import retries
from pyguard.clients.libraries import Library
from pyguard.clients.pacing import Pacer
from pyguard.clients.settings import parse_client
from pyguard.clients.time_limits import TimeLimit
from pyguard.clients.upstreams import upstream_name
from pyguard.clients.waits import BLOCKING, ON_LOOP, Waits, run_blocking
from pyguard.config.errors import ConfigError, show
from pyguard.guard import Guard, parts_of

R = TypeVar("R")
Headers = dict[str, str]  # to add to one attempt

# Forked workers must not draw the same pauses, nor may we disturb a program's seeded numbers.
_random = random.SystemRandom()

# What any library raises for a bad argument or a missing file.
_CALLER_ERRORS = (Refused, ValueError, TypeError, OSError)


class Caller:
    """The settings and state that an adapter or a transport keeps between calls."""

    def __init__(
        self, owner: str, guard: Guard, library: Library, options: Mapping[str, object]
    ) -> None:
        if not isinstance(guard, Guard):
            raise ConfigError(f"{owner}: needs a Guard, not {type(guard).__name__}")
        self.guard = guard
        self.library = library
        self.settings = parse_client(owner, options)
        self.pacer = None if self.settings.rate is None else Pacer(guard, self.settings.rate)
        self._has_warned = False

    def find(self, name: str) -> Upstream | None:
        parts = parts_of(self.guard)
        upstream = parts.registry.upstreams.find(name, self.settings.breaker, parts.manifest)
        if upstream is None and not self._has_warned:
            self._has_warned = True
            logger().warning(
                "guard %s: too many upstreams are open or busy; "
                "until one can be evicted, calls to further ones get no breaker and no retries",
                show(self.guard.name),
                extra=fields("upstreams.full", guard=self.guard.name),
            )
        return upstream


class Call:
    """One outbound call, of one or more attempts. The last response keeps its slot until ``end``.

    ``request`` has a method, a URL and headers. An attempt must fit its time-outs into ``limit``.
    """

    def __init__(
        self, caller: Caller, request: Any, timeout: float | None, *, is_replayable: bool
    ) -> None:
        self._caller = caller
        self._settings = caller.settings
        self._library = caller.library
        self._name = upstream_name(str(request.url))  # None if the library will reject the URL
        self._upstream: Upstream | None = None
        asked = request.headers.get(TIMEOUT_HEADER) if self._settings.propagate else None
        self.limit = TimeLimit(timeout, asked if isinstance(asked, str) else None)
        self._is_repeatable = is_replayable and str(request.method).upper() in retries.IDEMPOTENT
        self._runs_callers_code = not is_replayable  # to produce the request's body
        self._is_event_stream = False
        self._attempts = 0
        self._permit: CallPermit | None = None
        self._is_judged = False  # by its status, whatever becomes of its body

    def send(self, attempt: Callable[[Headers], R], close: Callable[[R], object]) -> R:
        """Call ``attempt`` until it needs no retry. Return its last response, or raise."""
        return run_blocking(self._send(BLOCKING, attempt, close))  # type: ignore[no-any-return]

    async def send_async(
        self, attempt: Callable[[Headers], Awaitable[R]], close: Callable[[R], Awaitable[object]]
    ) -> R:
        if first_sync := parts_of(self._caller.guard).attachment.first_sync:
            await first_sync.wait_async()
        return await self._send(ON_LOOP, attempt, close)  # type: ignore[no-any-return]

    async def _send(
        self, waits: Waits, attempt: Callable[[Headers], Any], close: Callable[[Any], Any]
    ) -> Any:
        self._upstream = self._caller.find(self._name) if self._name else None
        while True:
            try:
                await self._begin(waits)
            except Refused as refusal:
                raise self._library.refusals.translate(refusal, self._name) from None
            left = self.limit.header() if self._settings.propagate else None
            try:
                response = await waits.call(attempt, {TIMEOUT_HEADER: left} if left else {})
            except BaseException as error:
                self._end_with(error)
                is_transient = isinstance(error, self._library.upstream_errors)
                is_transient &= not isinstance(error, self._library.read_timeout)
                if not is_transient or (pause := await self._plan_retry(waits, None)) is None:
                    raise
            else:
                try:
                    pause = await self._answered(waits, response)
                except BaseException:  # cancelled while it waited for Redis
                    self.end()
                    await waits.call(close, response)
                    raise
                if pause is None:
                    return response
                self.end()
                await waits.call(close, response)
            await waits.sleep(pause)

    async def _begin(self, waits: Waits) -> None:
        """Wait for the attempt's turn, and take its slot. Or else raise a refusal."""
        pacer = self._caller.pacer
        if pacer and self._name and not self.limit.is_past_deadline():
            if self._upstream and self._upstream.breaker.state is BreakerState.OPEN:
                with CallPermit(self._upstream.breaker) as permit:  # refuses, before any wait
                    permit._count_as("neither")
            await pacer.take_turn(waits, self._name, self.limit)
        if self.limit.is_past_deadline():
            raise out_of_time()
        if pacer or self._attempts:
            if self.limit.is_past_timeout():
                raise self._library.read_timeout("the call's timeout passed while it waited")
            self.limit.shorten_steps()
        self._attempts += 1
        self._is_judged = False
        if self._upstream is not None:
            has_timeout = self.limit.timeout is not None
            self._permit = CallPermit(
                self._upstream.breaker, has_timeout=has_timeout, should_end=True
            )
            if self._attempts == 1:
                self._upstream.budget.note_call()

    async def _answered(self, waits: Waits, response: Any) -> float | None:
        """Judge an answer. Return the seconds to sleep before a retry, or ``None`` for none."""
        status, headers = getattr(response, self._library.status), response.headers
        asked = None
        if status >= 300:
            asked = retries.parse_retry_after(headers.get("Retry-After"), time.time())
        is_transient = retries.is_transient(self._settings, status, asked)
        if self._upstream and (permit := self._permit):
            verdict = retries.judge_status(self._settings, status, asked)
            self._is_judged = verdict != "success"
            if verdict == "success":
                permit.answered()
                if not is_transient:
                    self._upstream.budget.note_success()
            elif verdict != "neither" and self.limit.was_cut_short():
                # The upstream gave up when we told it to.
                permit._count_as("neither" if self._runs_callers_code else "cut_short")
            elif verdict == "failure":
                permit.fail()
            else:
                permit._count_as(verdict)
        self.limit.restore_steps()
        self._runs_callers_code = False
        content_type = headers.get("Content-Type", "").lower()
        self._is_event_stream = content_type.startswith("text/event-stream")
        if status == 429 and asked and self._caller.pacer and self._name:
            pause = min(asked, self._settings.max_pause)
            await self._caller.pacer.hold_back(waits, self._name, pause)
        return await self._plan_retry(waits, asked) if is_transient else None

    async def _plan_retry(self, waits: Waits, asked: float | None) -> float | None:
        """Pay for a retry and return the pause before it, or return ``None`` for no retry."""
        upstream, pacer = self._upstream, self._caller.pacer
        if upstream is None or not self._is_repeatable:
            return None
        pause = retries.pause_before_retry(self._settings, self._attempts, asked, _random.random())
        longest = self.limit.longest_wait()
        if pause is None or pause >= longest or upstream.breaker.state is not BreakerState.CLOSED:
            return None
        if pacer and not await pacer.has_turn_within(waits, upstream.breaker.name, longest):
            return None
        return pause if upstream.budget.take_retry() else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap reads of the response's body. An error in them ends the call."""
        try:
            self.note_reading()
            yield
        except GeneratorExit:  # the reader stopped early, and may yet read the rest or close
            raise
        except BaseException as error:
            self._end_with(error)
            raise

    def note_reading(self) -> None:
        """Call before each read of the body, so that the reader's own time is not a stall."""
        if (permit := self._permit) is not None:
            permit.answered()
        if self.limit.is_past_deadline():
            raise self._library.read_timeout("the body did not arrive in time")

    def end(self, error: BaseException | None = None) -> None:
        """Free the slot, and tell the breaker. Safe to repeat."""
        permit, self._permit = self._permit, None
        if permit is not None:
            permit.__exit__(None, error, None)

    def cancelled(self) -> None:
        """End the call as one that was cancelled, whatever the library raises for that."""
        self.end(self._for_breaker(BaseException()))

    def _end_with(self, error: BaseException) -> None:
        """End an attempt that raised. Raise a refusal if the deadline was the cause."""
        was_cut_short = self.limit.was_cut_short()
        if self._permit and was_cut_short and self._runs_callers_code:
            self._permit._count_as("neither")  # a client's slow upload may have taken the time
        if not (was_cut_short and isinstance(error, self._library.timeouts)):
            self.end(self._for_breaker(error))
            return
        if self._permit and not (
            self._is_judged or self._is_event_stream or self._runs_callers_code
        ):
            is_upstreams = isinstance(error, self._library.upstream_errors)
            self._permit._count_as("cut_short" if is_upstreams else "neither")
        self.end(GeneratorExit())
        if self.limit.has_met_deadline():
            raise self._library.refusals.translate(out_of_time(), self._name) from error

    def _for_breaker(self, error: BaseException) -> BaseException:
        """Translate a library's error into one that the breaker classifies correctly."""
        if isinstance(error, self._library.upstream_errors):
            return error
        is_caller_error = self._runs_callers_code or isinstance(
            error, _CALLER_ERRORS + self._library.caller_errors
        )
        if is_caller_error and isinstance(error, Exception):
            return Refused()  # which counts as neither
        if self._is_event_stream:
            return GeneratorExit()  # counts as a reader that stopped early
        # What is left came from outside, as from a signal's handler, so it is a cancellation.
        return BaseException() if isinstance(error, Exception) else error
