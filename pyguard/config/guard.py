"""A guard's settings."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pyguard._native.http.headers import STYLES
from pyguard._native.shm.records import MAX_NAMES
from pyguard.config import values
from pyguard.config.breaker import parse_breakers
from pyguard.config.clients import (
    Exemptions,
    Trust,
    parse_client_header,
    parse_exemptions,
    parse_trust,
)
from pyguard.config.clock import FakeClock
from pyguard.config.durations import MILLISECOND, SECOND, duration
from pyguard.config.environment import (
    DEFAULTS,
    FROM_ENVIRONMENT,
    VARIABLES,
    from_environment,
    parse_flag,
)
from pyguard.config.errors import ConfigError, read, reject_unknown, show
from pyguard.config.overload import Overload, parse_overload
from pyguard.config.published import rule_from
from pyguard.config.ranges import parse_ranges
from pyguard.config.rule import Rule, check_adaptive, check_names_differ
from pyguard.config.semaphore import Settings, parse_semaphores

MAX_KEYS = 100_000_000

Parser = Callable[[object], Any]


class GuardSettings(NamedTuple):
    name: str
    rules: tuple[Rule, ...]
    breakers: dict[str, dict[str, Any]]
    semaphores: dict[str, Settings]
    exempt: Exemptions
    trusted_proxies: Trust
    ipv6_prefix: int
    state_dir: str | None
    max_keys: int
    headers: str
    redis: Any  # a Deployment from pyguard._redis, or None
    redis_timeout: int
    overload: Overload | None
    zookeeper: Any  # an Ensemble from pyguard._control, or None
    on_refusal: Callable[..., object] | None
    enabled: bool
    clock: FakeClock | None
    client_header: str | None
    blocks: list[bytes]  # see ranges.py


def _rules(value: object) -> tuple[Rule, ...]:
    rules = values.as_list(value, MAX_NAMES, "rules")
    if not all(isinstance(rule, Rule | Mapping) for rule in rules):
        raise ValueError("must be a list of Rule objects, or of dicts of their settings")
    return tuple(rule if isinstance(rule, Rule) else rule_from(rule) for rule in rules)


def _state_dir(value: object) -> str:
    path = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    if not path or "\0" in path:
        raise ValueError("must be a directory's path")
    return path


def _clock(value: object) -> FakeClock:
    if not isinstance(value, FakeClock):
        raise ValueError("must be a pyguard.testing.FakeClock")
    return value


_CHECKS: dict[str, Parser] = {
    "name": values.name,
    "rules": _rules,
    "breakers": parse_breakers,
    "semaphores": parse_semaphores,
    "exempt": parse_exemptions,
    "trusted_proxies": parse_trust,
    "client_header": values.optional(parse_client_header),
    "ipv6_prefix": values.integer(1, 128),
    "state_dir": values.optional(_state_dir),
    "max_keys": values.integer(1, MAX_KEYS),
    "headers": values.one_of(STYLES),
    "redis_timeout": duration(MILLISECOND, 60 * SECOND),
    "overload": values.optional(parse_overload),
    "on_refusal": values.optional(values.function("request", "refusal")),
    "enabled": values.flag,
    "clock": values.optional(_clock),
}
SETTINGS = GuardSettings._fields


def read_setting(owner: str, setting: str, value: object, parse: Parser) -> Any:
    """Parse one of a guard's settings, taking it from the environment if it was not given."""
    if value is not FROM_ENVIRONMENT or setting not in VARIABLES:
        return read(owner, setting, value, parse)
    text = from_environment().get(setting)
    if text is None:
        return DEFAULTS[setting]
    try:
        return parse_flag(text) if setting == "enabled" else parse(text)
    except ValueError as error:
        reason = str(error)
    # Raised out here, so that it does not carry the first error, which may quote a secret.
    raise ConfigError(f"{owner}: {VARIABLES[setting]}: {reason}")


def parse_settings(given: Mapping[str, object], servers: Mapping[str, Parser]) -> GuardSettings:
    """Validate all of a guard's settings. ``servers`` has the parsers of redis and zookeeper."""
    owner = f"guard {show(given['name'])}"
    reject_unknown(owner, given, SETTINGS)
    parsers = _CHECKS | {name: values.optional(parse) for name, parse in servers.items()}
    ipv6_prefix = read(owner, "ipv6_prefix", given["ipv6_prefix"], _CHECKS["ipv6_prefix"])
    parsers["blocks"] = partial(parse_ranges, ipv6_prefix=ipv6_prefix)
    settings = GuardSettings(*(read_setting(owner, n, given[n], parsers[n]) for n in SETTINGS))
    if settings.client_header and not any(settings.trusted_proxies):
        raise ConfigError(
            f"{owner}: client_header {show(settings.client_header)}: any client could forge it; "
            "set trusted_proxies to the proxies that send it"
        )
    check_names_differ(settings.rules)
    check_adaptive(settings.rules, has_overload=settings.overload is not None)
    return settings
