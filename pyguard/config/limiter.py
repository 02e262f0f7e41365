"""A limiter's settings."""

from typing import NamedTuple

from pyguard._native.ratelimit.rate import Rate
from pyguard.config import values
from pyguard.config.errors import ConfigError, read, show
from pyguard.config.published import Table, merged
from pyguard.config.rates import parse_rates
from pyguard.config.rule import parse_on_outage

_SETTINGS = ("rate", "burst", "on_outage", "exact")


class LimiterSettings(NamedTuple):
    rates: tuple[Rate, ...]
    on_outage: str | None
    exact: bool


def parse_limiter(name: str, given: Table) -> LimiterSettings:
    owner = f"limiter {show(name)}"
    burst = read(owner, "burst", given.get("burst"), values.optional(values.integer(1)))
    return LimiterSettings(
        read(owner, "rate", given.get("rate"), lambda text: parse_rates(text, name, burst)),
        read(owner, "on_outage", given.get("on_outage"), parse_on_outage),
        read(owner, "exact", given.get("exact", True), values.flag),
    )


def change_limiter(name: str, given: Table, published: Table) -> LimiterSettings:
    for setting in published.keys() - {"name", *_SETTINGS}:
        raise ConfigError(
            f"limiter {show(name)}: has no setting {show(setting)}, only {', '.join(_SETTINGS)}; "
            "to add a rule of this name, give it a path"
        )
    return parse_limiter(name, merged(given, published))
