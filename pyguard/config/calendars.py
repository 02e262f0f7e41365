"""Calendar windows: a limit's ``window`` and ``timezone``, and where each window begins."""

import difflib
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache, partial

from pyguard._native.ratelimit.rate import Calendar
from pyguard.config import values
from pyguard.config.durations import SECOND, parse_span
from pyguard.config.errors import ConfigError, read, show

UNITS = {
    parse_span(unit): unit for unit in ("second", "minute", "hour", "day", "week", "month", "year")
}
NOT_A_UNIT = 'a calendar window is one second, minute, hour, day, week, month or year: "1000/month"'
_EPOCH = datetime(1970, 1, 1)


def _time_zone(value: object) -> tzinfo:
    name = str(value) if isinstance(value, tzinfo) else value
    if not isinstance(name, str) or len(name) > values.MAX_NAME_BYTES:
        raise ValueError('must be a name such as "Europe/Berlin"')
    return UTC if name.strip().upper() == "UTC" else _named_zone(name.strip())


@lru_cache(64)
def _named_zone(name: str) -> tzinfo:
    import zoneinfo  # few guards need it

    # Each host would have its own "localtime".
    if name != "localtime":
        with suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            return zoneinfo.ZoneInfo(name)
    known = {each.lower(): each for each in zoneinfo.available_timezones() - {"localtime"}}
    if not known:
        raise ValueError("this machine has no database of time zones; pip install tzdata")
    if (spelling := name.lower().replace(" ", "_")) in known:
        return zoneinfo.ZoneInfo(known[spelling])
    close = difflib.get_close_matches(spelling, known, n=1)
    advice = f'did you mean "{known[close[0]]}"?' if close else 'write one such as "Europe/Berlin"'
    raise ValueError(f"unknown time zone; {advice}")


def read_zone(owner: str, window: object, timezone: object, burst: object) -> tzinfo | None:
    """Return the time zone of a limit's calendar, or None if its window is rolling."""
    zone = read(owner, "timezone", timezone, values.optional(_time_zone))
    if read(owner, "window", window, values.one_of(("rolling", "calendar"))) == "rolling":
        if zone is not None:
            raise ConfigError(f'{owner}: timezone {show(timezone)}: needs window="calendar"')
        return None
    if burst is not None:
        raise ConfigError(f"{owner}: burst {show(burst)}: a calendar window has only its count")
    return zone or UTC


def _days_of(unit: str, day: datetime) -> tuple[datetime, datetime]:
    """The first day of the window that has this day, and the first of the next window."""
    if unit == "year":
        return day.replace(month=1, day=1), day.replace(day.year + 1, 1, 1)
    if unit == "month":
        return day.replace(day=1), (day.replace(day=1) + timedelta(32)).replace(day=1)
    first = day - timedelta(day.weekday() if unit == "week" else 0)
    return first, first + timedelta(7 if unit == "week" else 1)


def window_at(period: int, zone: tzinfo, second: int) -> tuple[int, int, int]:
    """The start, the end and the number of the window that holds a second since 1970.

    A day or more is numbered by its date, so a new ``timezone`` keeps what was used of it. A
    shorter window is numbered by its start: an hour that summer time repeats is two windows.
    """
    local, unit = datetime.fromtimestamp(second, zone), UNITS[period]
    if unit in ("second", "minute", "hour"):
        start = second - (local.minute * 60 + local.second) % (period // SECOND)
        return start, start + period // SECOND, start % 2**64
    following = datetime(local.year, local.month, local.day)
    start = end = second
    while end <= second:  # twice, where clocks go back across midnight
        first, following = _days_of(unit, following)
        start, end = (int(day.replace(tzinfo=zone).timestamp()) for day in (first, following))
    return start, end, (first - _EPOCH).days % 2**64


@lru_cache(256)
def calendar_of(period: int, zone: tzinfo) -> Calendar:
    if period not in UNITS:
        raise ValueError(NOT_A_UNIT)
    return Calendar(partial(window_at, period, zone))
