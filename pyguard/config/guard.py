"""A guard's settings."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pyguard._native.http.headers import STYLES
from pyguard._native.shm.records import MAX_NAMES
from pyguard.config import values
from pyguard.config.breaker import parse_breakers
from pyguard.config.clients import Exemptions, Trust, parse_exemptions, parse_trust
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
from pyguard.config.rule import Rule, check_adaptive, check_names_differ
from pyguard.testing import FakeClock

if TYPE_CHECKING:
    from pyguard._control.zookeeper.settings import Ensemble
    from pyguard._redis.settings import Deployment

MAX_KEYS = 100_000_000


class GuardSettings(NamedTuple):
    name: str
    rules: tuple[Rule, ...]
    breakers: dict[str, dict[str, Any]]
    exempt: Exemptions
    trusted_proxies: Trust
    ipv6_prefix: int
    state_dir: str | None
    max_keys: int
    headers: str
    redis: "Deployment | None"
    redis_timeout: int
    overload: Overload | None
    zookeeper: "Ensemble | None"
    on_refusal: Callable[..., object] | None
    enabled: bool
    clock: FakeClock | None


def _rules(value: object) -> tuple[Rule, ...]:
    rules = values.several(value, MAX_NAMES, "rules")
    if not all(isinstance(rule, Rule | Mapping) for rule in rules):
        raise ValueError("must be a list of Rule objects, or of dicts of their settings")
    return tuple(rule if isinstance(rule, Rule) else rule_from(rule) for rule in rules)


def _state_dir(value: object) -> str:
    path = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    if not path or "\0" in path:
        raise ValueError("must be a directory's path")
    return path


def _redis(value: object) -> "Deployment":
    # Now, and not in a first request that has only redis_timeout to spend.
    from pyguard._redis.settings import parse_deployment

    return parse_deployment(value)


def _zookeeper(value: object) -> "Ensemble":
    from pyguard._control.zookeeper.settings import parse_ensemble

    return parse_ensemble(value)


def _clock(value: object) -> FakeClock:
    if not isinstance(value, FakeClock):
        raise ValueError("must be a pyguard.testing.FakeClock")
    return value


_CHECKS: dict[str, Callable[[object], Any]] = {
    "name": values.name,
    "rules": _rules,
    "breakers": lambda tables: parse_breakers({} if tables is None else tables),
    "exempt": parse_exemptions,
    "trusted_proxies": parse_trust,
    "ipv6_prefix": values.whole(1, 128),
    "state_dir": values.optional(_state_dir),
    "max_keys": values.whole(1, MAX_KEYS),
    "headers": values.one_of(STYLES),
    "redis": values.optional(_redis),
    "redis_timeout": duration(MILLISECOND, 60 * SECOND),
    "zookeeper": values.optional(_zookeeper),
    "overload": values.optional(parse_overload),
    "on_refusal": values.optional(values.function("request", "refusal")),
    "enabled": values.flag,
    "clock": values.optional(_clock),
}


SETTINGS = tuple(_CHECKS)


def _read(owner: str, setting: str, value: object) -> Any:
    if value is not FROM_ENVIRONMENT or setting not in VARIABLES:
        return read(owner, setting, value, _CHECKS[setting])
    text = from_environment().get(setting)
    if text is None:
        return DEFAULTS[setting]
    try:
        return parse_flag(text) if setting == "enabled" else _CHECKS[setting](text)
    except ValueError as error:
        reason = str(error)
    # Raised out here, so that it does not carry the first error, which may quote a secret.
    raise ConfigError(f"{owner}: {VARIABLES[setting]}: {reason}")


def parse_guard(name: object, **given: object) -> GuardSettings:
    owner = f"guard {show(name)}"
    reject_unknown(owner, given, _CHECKS)
    given["name"] = name
    settings = GuardSettings(**{key: _read(owner, key, given[key]) for key in _CHECKS})
    check_names_differ(settings.rules)
    check_adaptive(settings.rules, has_overload=settings.overload is not None)
    return settings
