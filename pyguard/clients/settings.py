"""The settings that all HTTP clients share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pyguard.config import values
from pyguard.config.breaker import BreakerOptions, parse_breaker
from pyguard.config.durations import DAY, MILLISECOND, SECOND, Duration, duration
from pyguard.config.errors import ConfigError, read, reject_unknown

CONCURRENCY = 100


class ClientOptions(BreakerOptions, total=False):
    """The settings as users give them: these, and those of each upstream's breaker."""

    retries: int
    backoff: Duration
    max_pause: Duration


class ClientSettings(NamedTuple):
    """The validated settings. Times are in seconds."""

    breaker: dict[str, Any]
    timeout: float | None
    retries: int = 2
    backoff: float = 0.1
    max_pause: float = 2.0


def _seconds(least: int) -> Callable[[object], float]:
    return lambda value: duration(least, DAY)(value) / SECOND


_CHECKS: dict[str, Callable[[object], Any]] = {
    "timeout": values.optional(_seconds(MILLISECOND)),
    "retries": values.integer(0, 10),
    "backoff": _seconds(0),
    "max_pause": _seconds(0),
}


def parse_client(owner: str, options: Mapping[str, object]) -> ClientSettings:
    reject_unknown(owner, options, ClientOptions.__optional_keys__ | _CHECKS.keys())
    if options.get("fallback") is not None:
        raise ConfigError(f"{owner}: fallback is for decorated functions; catch Refused instead")
    own = {n: read(owner, n, value, _CHECKS[n]) for n, value in options.items() if n in _CHECKS}
    rest = {name: value for name, value in options.items() if name not in _CHECKS}
    return ClientSettings(parse_breaker(owner, {"concurrency": CONCURRENCY} | rest), **own)
