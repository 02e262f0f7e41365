"""Reads the rules to replay, and says which of them no log can."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pyguard._control.stored_rules import check_without_code
from pyguard._native.http.methods import WEBSOCKET
from pyguard._native.http.request import Request
from pyguard.cli.replay.formats import header_field
from pyguard.config.errors import ConfigError, reject_unknown, show
from pyguard.config.guard import SETTINGS, GuardSettings
from pyguard.config.published import VIEW, Changes, Table, changed, name_of, overlay
from pyguard.config.rule import Rule
from pyguard.config.text import PUBLISHED_PARTS, read_file
from pyguard.guard import parse_guard

# These win over the file and the environment, so that nothing live is reached.
_PRIVATE = {"redis": None, "zookeeper": None, "state_dir": None, "enabled": True, "overload": None}
_CODE = "(code)"  # as `rules show` writes a callable
# These depend on how long requests took, how they ended, or how loaded the host was.
_NEED_A_SERVER = (
    *("concurrency", "concurrency_per_key", "breaker", "priority", "max_wait", "deadline"),
    "adaptive",
)


class Plan(NamedTuple):
    settings: GuardSettings  # with no rules
    rules: list[Rule]
    left_out: dict[str, str]  # why, by the rule's name
    notes: list[str]


def _why_not_table(table: Table, *, may_be_partial: bool) -> str | None:
    for setting, value in table.items():
        is_function = setting in ("when", "charge_when") and value is not False
        if is_function or _CODE in (value if isinstance(value, list) else [value]):
            return f"its {setting} is a callable, which only the service can run"
    if name_of(table).startswith(VIEW):
        return "it is a view's limit, and only the app can route"
    if may_be_partial:
        try:
            changed(None, table)
        except ConfigError:
            check_without_code({"rules": [table]})
            return "it only changes a rule of the service; give that one's config file as --base"
    return None


def _unreplayed(rule: Rule) -> str:
    return ", ".join(setting for setting in _NEED_A_SERVER if getattr(rule, setting))


def _why_not_rule(rule: Rule) -> str | None:
    if rule.rate is None:
        return f"it has no rate, and a log cannot replay {_unreplayed(rule) or 'a breaker'}"
    if rule._parsed.wait and not rule.shadow:
        return "it has a wait, whose queue depends on the server"
    if WEBSOCKET in rule._parsed.methods:
        return "a log does not say which requests were WebSocket handshakes"
    return None


def _read(path: str) -> dict[str, Any]:
    given = read_file(path)
    reject_unknown(f"file {show(path)}", given, SETTINGS)
    return given


def read_plan(path: str, base_path: str | None) -> Plan:
    """Read a config file or published rules. With a base, they are published over its rules."""
    files = [_read(each) for each in (base_path, path) if each is not None]
    others = {"rules": (), "breakers": None, "semaphores": None}
    settings = parse_guard(**{"name": "replay"} | files[0] | others | _PRIVATE)
    plan = Plan(settings, [], {}, [])
    rules: tuple[Rule, ...] = ()
    for given in files:
        tables, known = [], {rule.name for rule in rules}
        for table in given.get("rules", ()):
            name = name_of(table)
            may_be_partial = name not in known and "name" not in given and base_path is None
            if why := plan.left_out.get(name) or _why_not_table(
                table, may_be_partial=may_be_partial
            ):
                plan.left_out[name] = why
            else:
                tables.append(table)
        rules = overlay(rules, Changes(tables), (), ()).rules
    if not rules and not plan.left_out and not settings.blocks:
        raise ConfigError(f"file {show(path)}: has no rules; start each with [[rules]]")
    if base_path is None and "name" not in files[0]:
        plan.notes.append(
            f"{path} names no guard, so each rule is taken as it stands. If it changes the rules "
            "of a config file, give that as --base."
        )
    if base_path and (unused := ", ".join(sorted(files[1].keys() - {"name", *PUBLISHED_PARTS}))):
        plan.notes.append(f"Left out of {path}, since they cannot be published: {unused}.")
    for rule in rules:
        if why := plan.left_out.get(rule.name) or _why_not_rule(rule):
            plan.left_out[rule.name] = why
            continue
        plan.rules.append(rule)
        if settings_left := _unreplayed(rule):
            plan.notes.append(f"Rule {rule.name}: its rate is replayed, but not {settings_left}.")
    return plan


def fields_needed(rule: Rule) -> frozenset[str]:
    """The fields that a log must have for this rule, besides the time and the path."""
    sources = {"ip": "client", "query": "query", "cookie": header_field("Cookie")}
    found = {
        header_field(key.name) if key.source == "header" else sources.get(key.source)
        for key in rule._parsed.key
    }
    return frozenset(filter(None, {*found, "method" if rule._parsed.methods else None}))


def for_the_gate(rule: Rule, when: Callable[[Request], bool]) -> Rule:
    """The rule with only its rate, and a ``when`` by which the replay sees what it matches."""
    given, unwanted = rule._given(), {*_NEED_A_SERVER, "wait", "queue"}
    return Rule(**{each: given[each] for each in given.keys() - unwanted}, when=when)
