"""Rates: ``"100/minute"``, ``"5 per 30 seconds"``, ``"10/second; 1000/day"``, ``(100, 60)``."""

import re
from collections.abc import Sequence
from datetime import tzinfo
from zlib import crc32

from pyguard._native.ratelimit.rate import MAX_COUNT, MAX_RATES, Rate
from pyguard.config.calendars import NOT_A_UNIT, calendar_of
from pyguard.config.durations import DAY, SECOND, parse_span

_MAX_TEXT = 500
_MAX_PERIOD = 3650 * DAY
_ADVICE = 'write a rate such as "100/minute", "5 per 30 seconds" or "10/second; 1000/day"'


def _parse_one(text: str, is_calendar: bool) -> tuple[int, int]:
    found = re.fullmatch(r"(-?[0-9][0-9.,_]*)\s*(?:/|per\b)\s*(.+)", text, re.DOTALL)
    if not found:
        raise ValueError(_ADVICE)
    if not re.fullmatch(r"[0-9]+|[1-9][0-9]{0,2}(?:[,_][0-9]{3})+", found[1]):
        raise ValueError('the count must be a whole number, 0 or more; 0.5 a second is "1/2s"')
    count, period = int(re.sub("[,_]", "", found[1])), parse_span(found[2])
    if count > MAX_COUNT:
        raise ValueError(f"the count must be at most {MAX_COUNT:,}")
    if not 1000 <= period <= _MAX_PERIOD:
        raise ValueError("the period must be from a microsecond to ten years")
    # A month is written as such: "30 days" would be a promise that February breaks.
    if is_calendar and period > 7 * DAY and not re.search("month|year", found[2]):
        raise ValueError(NOT_A_UNIT)
    return count, period


def _from_pair(count: object, seconds: object) -> str:
    if type(count) is not int or type(seconds) not in (int, float):
        raise ValueError("a pair must be (count, seconds), as in (100, 60)")
    return f"{count}/{seconds:f}s"


def _public_name(name: str) -> str:
    """Return the name for response headers, hiding a view rule's module and function."""
    return f"view-{crc32(name.encode()):08x}" if re.match(r"view:.*[.@]", name) else name


def _label(name: str) -> bytes:
    """Encode a name as a Structured Fields string, which holds printable ASCII only."""
    escaped = re.sub(rb"[^ -$&-~]", lambda byte: b"%%%02X" % byte[0][0], name.encode())
    return b'"%b"' % escaped.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def parse_plan(text: object, name: str, burst: int | None, zone: tzinfo | None) -> tuple[Rate, ...]:
    """Like ``parse_rates``, for the rate of one key. None and "unlimited" give no rates."""
    if text is None or (isinstance(text, str) and text.strip().lower() == "unlimited"):
        return ()
    return parse_rates(text, name, burst, zone)


def parse_rates(
    text: object, name: str, burst: int | None, zone: tzinfo | None = None
) -> tuple[Rate, ...]:
    """With a time zone, the rates are of calendar windows."""
    if type(text) in (int, str) and text in (0, "0"):  # a rate of zero needs no period
        text = "0/second"
    if isinstance(text, tuple | list) and len(text) == 2:
        text = _from_pair(*text)
    if not isinstance(text, str):
        raise ValueError(_ADVICE)
    if len(text) > _MAX_TEXT:
        raise ValueError(f"must be at most {_MAX_TEXT} characters")
    parts = re.split(r";|(?<=[a-z])\s*,", text.lower())
    rates = [_parse_one(part.strip(), zone is not None) for part in parts if part.strip()]
    if not rates:
        raise ValueError(_ADVICE)
    if len(rates) > MAX_RATES:
        raise ValueError(f"give at most {MAX_RATES} rates")
    if len({period for _, period in rates}) < len(rates):
        raise ValueError("two rates have the same period; keep the lower")
    return make_rates(rates, name, burst, zone)


def make_rates(
    rates: Sequence[tuple[int, int]], name: str, burst: int | None, zone: tzinfo | None
) -> tuple[Rate, ...]:
    """Build rates from pairs of a count and a period in nanoseconds."""
    if burst is not None and len(rates) > 1:
        raise ValueError("burst goes with one rate only")
    name = _public_name(name)
    return tuple(
        Rate(
            count,
            period,
            count if burst is None else burst,
            _label(name if len(rates) == 1 else f"{name}-{period / SECOND:.15g}s"),
            None if zone is None else calendar_of(period, zone),
        )
        for count, period in rates
    )
