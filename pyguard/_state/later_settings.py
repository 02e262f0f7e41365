"""Keeps the settings that release 0.1 does not know out of the manifest's tables.

Its command rejects a table that has one. So they are stored apart, under "later", each with a
checksum of the rest of its table: a worker of that release may replace the table and leave them.
"""

import json
import zlib
from collections.abc import Callable
from typing import Any

Table = dict[str, Any]

# The settings that release 0.1 knows.
OF_RULES = frozenset(
    "name path methods when rate burst key cost charge_when concurrency concurrency_per_key wait "  # noqa: SIM905
    "queue breaker priority max_wait adaptive shadow on_outage".split()
)
OF_BREAKERS = frozenset(
    "failure_rate min_calls window recovery probes successes slow concurrency quorum".split()  # noqa: SIM905
)
_LIMITS = ("rate", "concurrency", "concurrency_per_key", "breaker", "priority", "max_wait")
_KNOWN = {
    "arguments": frozenset({"rules", "exempt", "trusted_proxies", "ipv6_prefix", "overload"}),
    "rules": OF_RULES,
    "views": OF_RULES,
    "limiters": frozenset({"rate", "burst"}),
    "breakers": OF_BREAKERS,
}


def is_a_released_rule(table: Table) -> bool:
    """Whether release 0.1 would accept it. It rejects a rule that has only later settings."""
    values = map(table.get, _LIMITS)
    return any(value is not None and value is not False for value in values)


def _checksum(table: Table) -> int:
    return zlib.crc32(json.dumps(table, sort_keys=True).encode())


def _with_tables(manifest: Table, convert: Callable[[str, str, Table], Table]) -> Table:
    """Copy a manifest, passing each table through ``convert`` with its kind and its name."""
    found = dict(manifest)
    for kind in manifest.keys() & {"views", "limiters", "breakers"}:
        found[kind] = {name: convert(kind, name, its) for name, its in manifest[kind].items()}
    if arguments := manifest.get("arguments"):
        rules = [convert("rules", its["name"], its) for its in arguments["rules"]]
        others = {name: its for name, its in arguments.items() if name != "rules"}
        found["arguments"] = {"rules": rules} | convert("arguments", "guard", others)
    return found


def set_apart(manifest: Table) -> Table:
    """Return the manifest as it is stored."""
    later: dict[str, Table] = {}

    def split(kind: str, name: str, table: Table) -> Table:
        known = {setting: its for setting, its in table.items() if setting in _KNOWN[kind]}
        others = {setting: its for setting, its in table.items() if setting not in known}
        if isinstance(breaker := table.get("breaker"), dict) and breaker.keys() - OF_BREAKERS:
            known["breaker"] = {each: its for each, its in breaker.items() if each in OF_BREAKERS}
            others["breaker"] = breaker
        if not others:
            return table
        if kind == "rules" and not is_a_released_rule(known):
            known["priority"], others["priority"] = "normal", None
        later.setdefault(kind, {})[name] = [_checksum(known), others]
        return known

    return _with_tables(manifest, split) | ({"later": later} if later else {})


def put_back(stored: Table) -> Table:
    """Undo ``set_apart``."""
    later = stored.pop("later", None)

    def join(kind: str, name: str, table: Table) -> Table:
        checksum, others = later.get(kind, {}).get(name, (None, None))
        return table | others if others and checksum == _checksum(table) else table

    return _with_tables(stored, join) if later else stored
