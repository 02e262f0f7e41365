"""The settings that all HTTP clients share."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from pyguard.config import values
from pyguard.config.breaker import BreakerOptions, parse_breaker
from pyguard.config.durations import DAY, MILLISECOND, SECOND, Duration, duration
from pyguard.config.errors import ConfigError, read, reject_unknown
from pyguard.config.rates import parse_rates
from pyguard.limiter import Limiter

CONCURRENCY = 100


class ClientOptions(BreakerOptions, total=False):
    """The settings as users give them: these, and those of each upstream's breaker."""

    retries: int
    backoff: Duration
    max_pause: Duration
    retry_statuses: Collection[int] | None
    failure_statuses: Collection[int] | None
    rate: str | tuple[int, float] | Limiter | None
    propagate: bool


class ClientSettings(NamedTuple):
    """The validated settings. Times are in seconds."""

    breaker: dict[str, Any]
    timeout: float | None
    retries: int = 2
    backoff: float = 0.1
    max_pause: float = 2.0
    retry_statuses: frozenset[int] | None = None
    failure_statuses: frozenset[int] | None = None
    rate: tuple[int, float] | Limiter | None = None  # a pair is calls and seconds
    propagate: bool = False


def _seconds(least: int) -> Callable[[object], float]:
    return lambda value: duration(least, DAY)(value) / SECOND


def _statuses(value: object) -> frozenset[int]:
    listed = values.as_list(iter(value) if isinstance(value, range) else value)
    return frozenset(map(values.integer(100, 599), listed))


def _rate(value: object) -> tuple[int, float] | Limiter:
    if isinstance(value, Limiter):
        return value
    rate, *others = parse_rates(value, "outbound", None)
    if others:
        raise ValueError("must be one rate; for several, give a guard.limiter()")
    if not rate.count:
        raise ValueError("must be above zero")
    return rate.count, rate.period / SECOND


_CHECKS: dict[str, Callable[[object], Any]] = {
    "timeout": values.optional(_seconds(MILLISECOND)),
    "retries": values.integer(0, 10),
    "backoff": _seconds(0),
    "max_pause": _seconds(0),
    "retry_statuses": values.optional(_statuses),
    "failure_statuses": values.optional(_statuses),
    "rate": values.optional(_rate),
    "propagate": values.flag,
}


def parse_client(owner: str, options: Mapping[str, object]) -> ClientSettings:
    reject_unknown(owner, options, ClientOptions.__optional_keys__ | _CHECKS.keys())
    if options.get("fallback") is not None:
        raise ConfigError(f"{owner}: fallback is for decorated functions; catch Refused instead")
    own = {n: read(owner, n, value, _CHECKS[n]) for n, value in options.items() if n in _CHECKS}
    rest = {name: value for name, value in options.items() if name not in _CHECKS}
    return ClientSettings(parse_breaker(owner, {"concurrency": CONCURRENCY} | rest), **own)
