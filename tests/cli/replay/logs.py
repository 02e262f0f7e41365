"""Writes the lines of logs. A time is in seconds from noon on Monday 2 March 2026, UTC."""

import json
from datetime import UTC, datetime, timedelta

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)
ANN, BOB, CAT = "203.0.113.1", "203.0.113.2", "203.0.113.3"


def combined(at=0, client=ANN, target="/", method="GET", agent="curl", more=""):
    time = (NOON + timedelta(seconds=at)).strftime("%d/%b/%Y:%H:%M:%S %z")
    return f'{client} - - [{time}] "{method} {target} HTTP/1.1" 200 5 "-" "{agent}"{more}'


def as_json(at=0, client=ANN, target="/", method="GET", **more):
    time = (NOON + timedelta(seconds=at)).isoformat()
    return json.dumps({"time": time, "remote_addr": client, "method": method, "uri": target} | more)


def rule(name="r", rate="2/minute", **settings):
    given = {"name": name, "rate": rate} | settings
    lines = [f"{each} = {_toml(value)}" for each, value in given.items() if value is not None]
    return "\n".join(["[[rules]]", *lines, ""])


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def top(found, name="r"):
    return {row["key"]: row["count"] for row in found["rules"][name]["top"]}
