"""Circuit breakers."""

import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from pyguard._control.publisher import ReadState, parse_length
from pyguard._native.breaker.calls import CallPermit
from pyguard._native.breaker.state_machine import StateMachine
from pyguard._native.shm.records import Record
from pyguard._runtime.decorators import decorate, guarded
from pyguard._runtime.logs import catch_errors, fields, logger
from pyguard.config import values
from pyguard.config.breaker import BreakerSettings, Ignored
from pyguard.config.durations import Duration
from pyguard.config.errors import ConfigError, read, reject_conflicts, show

F = TypeVar("F", bound=Callable[..., Any])
Force = Callable[[str, str | None, int | None, ReadState], bool]


class BreakerState(enum.StrEnum):
    """A breaker's state. Each member equals its text: ``breaker.state == "open"``."""

    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


_STATES = list(BreakerState)  # in the order of the compiled core's numbers
_REASONS = {
    "failures": "{failures} of the last {calls} calls failed",
    "probe": "a probe failed",
    "following": "{votes} of the other hosts voted to open it",
    "forced": "an operator forced it",
}


class Breaker(StateMachine):
    """A circuit breaker, shared by all of the host's workers. See ``Guard.breaker``.

    @guard.breaker("engine", concurrency=2)
    def ask_engine(sample): ...
    """

    def __init__(self, record: Record, guard: str, force: Force) -> None:
        super().__init__(record)
        self._guard = guard
        self._force = force
        self._given: dict[str, Any] = {}
        self._published: Mapping[str, Any] | None = None
        self._apply()

    @property
    def name(self) -> str:
        """The name under which it appears in statistics, and can be forced."""
        return self._record.name

    @property
    def state(self) -> BreakerState:
        """Its state on this host now: closed, open or half-open."""
        return _STATES[self._state]

    def permit(self) -> CallPermit:
        """Admit one call, or raise ``BreakerOpen`` or ``Overloaded``.

        with breaker.permit() as permit:
            if send(sample).status_code >= 500:
                permit.fail()
        """
        return CallPermit(self)

    def force(self, state: str | None, duration: Duration | None = None) -> bool:
        """Force it ``"open"`` or ``"closed"`` on every host. ``None`` releases it, closed.

            breaker.force("open", duration="10m")

        Without a duration it lasts until it is released. It applies on this host at once. Returns
        False if ZooKeeper or Redis does not have it after 5 s.
        """
        owner = f"breaker {show(self.name)}"
        state = read(owner, "force", state, values.optional(values.one_of(("open", "closed"))))
        span = read(owner, "duration", duration, values.optional(parse_length))
        if state is None and span is not None:
            raise ConfigError(f'{owner}: a duration needs a state, "open" or "closed"')
        return self._force(self.name, state, span, lambda: self.state)

    def reset(self) -> None:
        """Close it on this host, and forget its failures. A forced breaker is not changed.

        guard.breaker("engine").reset()
        """
        self._reset()

    def __call__(self, function: F) -> F:
        """Decorate a function, a coroutine function, a generator or an async generator."""
        return cast(F, decorate(function, functools.partial(guarded, self), "a breaker"))

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"

    def _adopt(self, given: dict[str, Any]) -> None:
        reject_conflicts("breaker", self.name, self._given, given)
        self._fill_in(given)

    def _fill_in(self, defaults: dict[str, Any]) -> None:
        """Take those of the settings that it does not have yet."""
        if not defaults.keys() <= self._given.keys():
            self._given = defaults | self._given
            self._apply()

    def _publish(self, published: Mapping[str, Any] | None) -> None:
        if published != self._published:
            self._published = published
            self._apply()

    def _apply(self) -> None:
        given, published = self._given, self._published
        settings = BreakerSettings(**{**given, **(published or {})})
        listener = settings.on_change and catch_errors(
            settings.on_change,
            f"breaker {show(self.name)}: on_change",
            None,
            "the state still changes",
        )
        ignore = [_never_raising(self.name, each) for each in settings.ignore]
        settings = settings._replace(ignore=tuple(ignore))
        # Not a bound method: that cycle would keep a dropped breaker's record held.
        report = functools.partial(_report_transition, self._guard, self.name, listener)
        self._configure(settings, report)
        if (given, published) != (self._given, self._published):
            self._apply()  # another thread has changed them, and we may have overwritten its work


def _never_raising(name: str, ignored: Ignored) -> Ignored:
    if isinstance(ignored, type):
        return ignored
    what = f"breaker {show(name)}: ignore"
    return catch_errors(lambda error: bool(ignored(error)), what, False, "the error counts")


def _report_transition(
    guard: str,
    name: str,
    listener: Callable[..., Any] | None,
    old: int,
    new: int,
    why: dict[str, Any],
) -> None:
    before, after = _STATES[old], _STATES[new]
    # A dependency that stays down opens its breaker again after each probe.
    is_new_outage = before is BreakerState.CLOSED and after is BreakerState.OPEN
    log = logger().warning if is_new_outage else logger().info
    reason = f": {_REASONS[why['reason']].format_map(why)}" if why else ""
    extra = fields(f"breaker.{after}", guard=guard, breaker=name, previous=before.value, **why)
    log("breaker %s is %s%s", show(name), after, reason, extra=extra)
    if listener:
        listener(name, before, after)
