"""A breaker's settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from pyguard._native.breaker.state_machine import MAX_DURATION
from pyguard.config import values
from pyguard.config.durations import MILLISECOND, SECOND, Duration, duration
from pyguard.config.errors import ConfigError, read, reject_unknown, show

CODE_ONLY = ("ignore", "fallback", "on_change")  # settings that TOML cannot express

Ignored = type[BaseException] | Callable[[Any], object]


class BreakerOptions(TypedDict, total=False):
    """A breaker's settings as users write them."""

    failure_rate: float
    min_calls: int
    window: Duration
    consecutive_failures: int | None
    recovery: Duration
    max_recovery: Duration | None
    probes: int
    successes: int
    slow: Duration | None
    concurrency: int | None
    quorum: int | None
    ignore: Ignored | Sequence[Ignored]
    fallback: Callable[..., Any] | None
    on_change: Callable[[str, Any, Any], object] | None


class BreakerSettings(NamedTuple):
    """A breaker's validated settings. Durations are in nanoseconds."""

    failure_rate: float = 0.5
    min_calls: int = 20
    window: int = 10 * SECOND
    consecutive_failures: int | None = None
    recovery: int = 5 * SECOND
    max_recovery: int | None = None
    probes: int = 2
    successes: int = 2
    slow: int | None = None
    concurrency: int | None = None
    quorum: int | None = None
    ignore: tuple[Ignored, ...] = ()
    fallback: Callable[..., Any] | None = None
    on_change: Callable[..., object] | None = None


def _ignored(value: object) -> Ignored:
    if isinstance(value, type) and issubclass(value, BaseException):
        return value
    if isinstance(value, type) or not callable(value):
        raise ValueError("must be exception classes, or predicates of the exception")
    return values.function("exception")(value)


_CHECKS: dict[str, Callable[[object], object]] = {
    "failure_rate": values.fraction(0, 1),
    "min_calls": values.integer(1),
    "window": duration(10 * MILLISECOND, MAX_DURATION),
    "consecutive_failures": values.optional(values.integer(1, 1_000_000)),
    "recovery": duration(MILLISECOND, MAX_DURATION),
    "max_recovery": values.optional(duration(MILLISECOND, MAX_DURATION)),
    "probes": values.integer(1, 1_000_000),
    "successes": values.integer(1, 1_000_000),
    "slow": values.optional(duration(MILLISECOND, MAX_DURATION)),
    "concurrency": values.optional(values.integer(1)),
    "quorum": values.optional(values.integer(1)),
    "ignore": lambda value: tuple(map(_ignored, values.as_list(value))),
    "fallback": values.optional(values.any_function),
    "on_change": values.optional(values.function("name", "old", "new")),
}


def parse_breaker(owner: str, options: Mapping[str, object]) -> dict[str, Any]:
    """Validate the given options, and return them as arguments for ``BreakerSettings``."""
    reject_unknown(owner, options, _CHECKS)
    found: dict[str, Any] = {n: read(owner, n, value, _CHECKS[n]) for n, value in options.items()}
    if (found.get("max_recovery") or MAX_DURATION) < found.get("recovery", 0):
        longest = show(options["max_recovery"])
        raise ConfigError(f"{owner}: max_recovery {longest}: must be at least its recovery")
    return found


parse_breakers = values.named_tables(
    "breaker", lambda name, options: parse_breaker(f"breaker {show(name)}", options)
)
