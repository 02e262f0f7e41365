"""Durations: seconds, a ``timedelta``, or text such as ``"250ms"``. The result is nanoseconds."""

import math
import re
from collections.abc import Callable
from datetime import timedelta

from pyguard.config.errors import suggest

Duration = float | timedelta | str

MILLISECOND = 10**6
SECOND = 10**9
DAY = 86400 * SECOND

_NAMED = {
    "microsecond": 1000,
    "millisecond": MILLISECOND,
    "second": SECOND,
    "minute": 60 * SECOND,
    "hour": 3600 * SECOND,
    "day": DAY,
    "week": 7 * DAY,
    "month": 30 * DAY,
    "year": 365 * DAY,
}
_SHORT = {
    "us": "microsecond",
    "ms": "millisecond",
    "s": "second",
    "sec": "second",
    "m": "minute",
    "min": "minute",
    "h": "hour",
    "hr": "hour",
    "d": "day",
    "w": "week",
}
_MAX_TEXT = 100


def _nanoseconds(amount: float, unit: int) -> int:
    if not 0 <= amount < math.inf:
        raise ValueError("must be finite, and not negative")
    numerator, denominator = amount.as_integer_ratio()
    return (2 * numerator * unit + denominator) // (2 * denominator)


def _unit(word: str) -> int:
    for spelling in (word, re.sub("(?<=.[^s])s$", "", word)):
        if (name := _SHORT.get(spelling, spelling)) in _NAMED:
            return _NAMED[name]
    raise ValueError(f"unknown unit; {suggest(word, _NAMED)}")


def parse_span(text: str) -> int:
    """Parse a unit with an optional amount, such as "30 seconds" or "minute"."""
    found = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)?\s*([a-z]+)", text.lower()[: _MAX_TEXT + 1])
    if not found or len(text) > _MAX_TEXT:
        raise ValueError('write a time such as "250ms", "30 seconds" or "1h"')
    return _nanoseconds(float(found[1] or 1), _unit(found[2]))


def parse_duration(value: object) -> int:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _nanoseconds(value, SECOND)
    if isinstance(value, str):
        text = value.strip()
        return parse_span(text + "s" if text[-1:].isdigit() else text)
    if not isinstance(value, timedelta):
        raise ValueError('must be seconds, a timedelta, or text such as "250ms"')
    return _nanoseconds(value // timedelta(microseconds=1), 1000)


def duration(least: int, most: int) -> Callable[[object], int]:
    def check(value: object) -> int:
        nanoseconds = parse_duration(value)
        if not least <= nanoseconds <= most:
            raise ValueError(f"must be from {least / SECOND:g} to {most // SECOND:,} seconds")
        return nanoseconds

    return check
