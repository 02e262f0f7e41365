"""Checks a report, which anyone who can write to the store may have made, and keeps what is known.

A shape is a type, a function that checks, a list of one shape, a dict of fields' shapes, or
``{str: shape}`` for any names. A missing field is empty or 0, and an unknown one is dropped.
"""

import math
from typing import Any

from pyguard._control.reports import State, unpack
from pyguard.cli.preview import comparable
from pyguard.cli.text import setting_text

_LONGEST_TEXT = 300
_MOST_ITEMS = 5000


def _limit(value: object) -> object:
    return value if value in (None, "auto") else conform(value, int)


def _breaker_state(value: object) -> object:
    if value not in ("closed", "half_open", "open"):
        raise ValueError("a breaker's state is unknown")
    return value


def _counts(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), int)


# The figures of `guard.stats()` that only rise, so that hosts' can be added and give rates.
COUNTERS: dict[str, Any] = {
    "requests": _counts("served refused shed exempt refused_by_view"),
    "abandoned": int,
    "rules": {str: _counts("served refused shadow")},
    "refusals": {
        str: {"causes": {str: int}} | _counts("shed refused_elsewhere refused_by_view errors bans")
    },
    "limiters": {str: _counts("served refused")},
    "breakers": {str: _counts("served refused failed") | {"transitions": {str: int}}},
    "semaphores": {str: _counts("served refused")},
    "blocks": _counts("refused"),
    "overload": {"shed": {str: int}, "queue_age": {"counts": [int], "sum": float}},
}

_SLOTS = _counts("in_use waiting") | {"limit": _limit}
_ROWS = [{"key": str, "count": int}]
_LISTS = {"heaviest": _ROWS, "refused": _ROWS}
_GAUGES = {
    "slots": {"rules": {str: _SLOTS}, "breakers": {str: _SLOTS}},
    "semaphores": {str: _SLOTS | {"per_key": _limit}},
    "breakers": {str: {"state": _breaker_state}},
    "blocks": _counts("ranges"),
    "overload": {"cpu": float, "memory": float, "scale": float, "queue_age": {"bounds": [float]}},
    "redis": {"in_outage": bool},
    "top": {"rules": {str: _LISTS}, "overload": _LISTS},
}
_HEAD = {"hostname": str, "clock": int, "resets": int, "published": int, "is_cut": bool}
# The parts of a report's "code", and the kind of what each holds.
KINDS = {
    "rules": "rule",
    "views": "rule",
    "limiters": "limiter",
    "breakers": "breaker",
    "semaphores": "semaphore",
}


def conform(value: Any, shape: Any) -> Any:
    """Return what ``shape`` describes of ``value``. Raises ``ValueError``."""
    if isinstance(shape, dict | list):
        kind: Any = type(shape)
        value = kind() if value is None else value
        if type(value) is not kind or len(value) > _MOST_ITEMS:
            raise ValueError("a field is of the wrong type or size")
        if isinstance(shape, list):
            return [conform(each, shape[0]) for each in value]
        if str in shape:
            return {conform(name, str): conform(its, shape[str]) for name, its in value.items()}
        return {name: conform(value.get(name), its) for name, its in shape.items()}
    if not isinstance(shape, type):
        return shape(value)
    if value is None:
        return shape()
    if type(value) is not shape and (shape, type(value)) != (float, int):
        raise ValueError("a field is of the wrong type")
    if shape is str:
        return value[:_LONGEST_TEXT]
    if not 0 <= value < 2**64 or not math.isfinite(value):
        raise ValueError("a number is out of range")
    return value


def _settings(code: Any) -> dict[str, Any]:
    """Each setting that is not at its default, as text, by part and name."""
    tables = conform(code, {part: {str: {str: lambda value: value}} for part in KINDS})
    try:
        return {
            part: {
                name: {each: setting_text(its) for each, its in comparable(kind, table).items()}
                for name, table in tables[part].items()
            }
            for part, kind in KINDS.items()
        }
    except (TypeError, OverflowError, RecursionError):
        raise ValueError("a setting is of the wrong type") from None


def read_report(data: bytes) -> dict[str, Any]:
    """Raises ``ValueError``. Only a full report has "counters", "gauges" and perhaps "code"."""
    report = unpack(data)
    if report.get("state") not in list(State):
        raise ValueError("its state is unknown")
    found: dict[str, Any] = conform(report, _HEAD) | {"state": report["state"]}
    if (stats := report.get("stats")) is not None:
        found |= {"counters": conform(stats, COUNTERS), "gauges": conform(stats, _GAUGES)}
        found["sections"] = {name for name in ("overload", "redis") if name in stats}
        if report.get("code") is not None:
            found["code"] = _settings(report["code"])
    return found
