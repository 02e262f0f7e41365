"""A limiter's settings."""

from typing import NamedTuple

from pyguard._native.ratelimit.rate import Rate
from pyguard.config import values
from pyguard.config.calendars import read_zone
from pyguard.config.errors import ConfigError, read, show
from pyguard.config.published import Table, merged, without_stale_window
from pyguard.config.rates import parse_rates
from pyguard.config.rule import parse_on_outage

DEFAULTS: Table = {"exact": True, "window": "rolling", "timezone": None}  # of the later settings
_SETTINGS = ("rate", "burst", "on_outage", *DEFAULTS)


class LimiterSettings(NamedTuple):
    rates: tuple[Rate, ...]
    on_outage: str | None
    exact: bool


def parse_limiter(name: str, given: Table) -> LimiterSettings:
    owner, given = f"limiter {show(name)}", {**DEFAULTS, **given}
    burst = read(owner, "burst", given.get("burst"), values.optional(values.integer(1)))
    zone = read_zone(owner, given["window"], given["timezone"], burst)
    return LimiterSettings(
        read(owner, "rate", given.get("rate"), lambda text: parse_rates(text, name, burst, zone)),
        read(owner, "on_outage", given.get("on_outage"), parse_on_outage),
        read(owner, "exact", given["exact"], values.flag),
    )


def limiter_in_force(given: Table, published: Table) -> Table:
    return without_stale_window(merged(given, published), published)


def change_limiter(name: str, given: Table, published: Table) -> LimiterSettings:
    for setting in published.keys() - {"name", *_SETTINGS}:
        raise ConfigError(
            f"limiter {show(name)}: has no setting {show(setting)}, only {', '.join(_SETTINGS)}; "
            "to add a rule of this name, give it a path"
        )
    return parse_limiter(name, limiter_in_force(given, published))
