"""Reads the times in logs, as microseconds since 1970."""

from datetime import UTC, datetime
from functools import lru_cache

SECOND = 10**6

_FIRST, _LAST = 946_684_800 * SECOND, 4_102_444_800 * SECOND  # the years 2000 to 2099
# A log's months are English in any locale, so `strptime` will not do.
_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: f"{number:02}" for number, name in enumerate(_NAMES, 1)}


def _from_number(number: float) -> int:
    """Seconds, milliseconds, microseconds or nanoseconds: only one gives a year in range."""
    for scale in (SECOND, 1000, 1, 0.001):
        if _FIRST <= number * scale < _LAST:
            return round(number * scale)
    return 0


def _from_date(text: str) -> int:
    if text[2:3] == "/":  # 31/Dec/2026:21:11:49 +0100
        text = f"{text[7:11]}-{_MONTHS[text[3:6].lower()]}-{text[:2]}T{text[12:]}"
    date = datetime.fromisoformat(text.replace(" +", "+").replace(" -", "-"))
    return round((date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp() * SECOND)


@lru_cache(256)
def parse_time(text: str) -> int:
    """Read the common format's time, ISO 8601, or a number. With no zone, it is UTC."""
    try:
        time = _from_date(text.strip("[] ")) if ":" in text else _from_number(float(text))
    except (ValueError, KeyError):
        time = 0
    if not _FIRST <= time < _LAST:
        raise ValueError("its time is not a date in the years 2000 to 2099")
    return time


def as_date(time: int) -> datetime:
    return datetime.fromtimestamp(time / SECOND, UTC)
