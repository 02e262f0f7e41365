"""Circuit breakers."""

import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pyguard._native.breaker import Machine
from pyguard._native.calls import CallPermit
from pyguard._native.records import Record
from pyguard.config.breaker import BreakerSettings
from pyguard.config.errors import ConfigError, show
from pyguard.logs import forgiving, logger

F = TypeVar("F", bound=Callable[..., Any])


class BreakerState(enum.StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


_STATES = list(BreakerState)  # in the order of the compiled core's numbers


class Breaker(Machine):
    """Stops calling what keeps failing, for all of the host's workers. See ``Guard.breaker``.

    @guard.breaker("engine", concurrency=2)
    def ask_engine(sample): ...
    """

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self._has_settings = False
        self._use(BreakerSettings())

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def state(self) -> BreakerState:
        return _STATES[self._state]

    def permit(self) -> CallPermit:
        """Admit one call, or raise ``BreakerOpen`` or ``Overloaded``.

        with breaker.permit() as permit:
            if send(sample).status_code >= 500:
                permit.fail()
        """
        return CallPermit(self)

    def __call__(self, function: F) -> F:
        """Guard a function, a coroutine function, a generator or an async generator."""
        from pyguard.decorating import guarded  # it needs inspect, which is slow to import

        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"a breaker decorates a callable, not {type(function).__name__}")
        return cast(F, functools.wraps(function)(guarded(self, function)))

    def __repr__(self) -> str:
        return f"<Breaker {self.name!r}>"

    def _adopt(self, given: dict[str, Any]) -> None:
        """The first settings given for a name stand, whichever module is imported first."""
        if given and not self._has_settings:
            self._has_settings = True
            self._use(BreakerSettings(**given))
        for setting, value in given.items():
            if value != getattr(self._settings, setting):
                raise ConfigError(
                    f"breaker {show(self.name)}: {setting} differs from the settings that this "
                    "breaker has already; give them in one place, and elsewhere only its name"
                )

    def _use(self, settings: BreakerSettings) -> None:
        self._settings = settings
        self._listener = settings.on_change and forgiving(
            settings.on_change, f"breaker {show(self.name)}: on_change", None, "the change stands"
        )
        self._configure(settings)

    def _changed(self, old: int, new: int) -> None:
        state = _STATES[new]
        # A dependency that stays down opens its breaker again after each probe.
        is_news = state is BreakerState.OPEN and _STATES[old] is BreakerState.CLOSED
        log = logger().warning if is_news else logger().info
        log("breaker %s is %s", show(self.name), state)
        if self._listener:
            self._listener(self.name, _STATES[old], state)
