"""Checks published rules against the code, and converts them to and from their stored form.

Workers of release 0.1 read the same state file and ZooKeeper node. They treat each table as a
complete rule, apply one with an unknown name to every request, and reject unknown fields. So the
stored form has only tables that they cannot misread, completed from the publisher's code. One more
table, named for a view that does not exist, has notes on how the text differed. Those workers
validate it and pass it on, but never apply it. docs/internals/formats.md describes the form.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from pyguard._state.later_settings import OF_BREAKERS, OF_RULES, is_a_released_rule
from pyguard._state.manifest import describe_rule, with_placeholders
from pyguard.config.durations import SECOND
from pyguard.config.errors import ConfigError, brief, show, suggest
from pyguard.config.guard import GuardSettings
from pyguard.config.limiter import change_limiter
from pyguard.config.published import (
    RULE_DEFAULTS,
    VIEW,
    Changes,
    Published,
    Table,
    changed,
    has_callable,
    has_path,
    merged,
    name_of,
    overlay,
    rule_from,
)
from pyguard.config.rule import Rule, check_adaptive, check_view_rule
from pyguard.config.text import MAX_BYTES, check_shape

NOTES = f"{VIEW}#changes"
_MARK = "v1."
# Ends a table, or a name's entry in the notes. The notes' list of names costs nothing to apply.
# A search for the list's end stops at the next start, or many starts would take quadratic time.
_TABLE_END = re.compile(r"\}, |%7D%5D|%22existing%22(?:(?!%22existing%22).)*?%5D")
_MAX_STORED = MAX_BYTES - 100  # ZooKeeper's node adds a format number and a time

_DURATIONS = {"window", "recovery", "slow"}  # among the settings of breakers that release 0.1 knows


class Code(NamedTuple):
    """The rules, view rules, limiters and breakers that the host's workers define in code."""

    rules: Mapping[str, Rule | None]  # None where only the name is known
    views: Mapping[str, Rule | None]
    limiters: Mapping[str, Table]
    breakers: Mapping[str, Table]  # checked settings
    has_overload: bool


def _rule_described(table: Table) -> Rule | None:
    """Rebuild a rule from the manifest, for validation only: its callables are placeholders."""
    with suppress(ConfigError):  # a later release may have written it
        return rule_from(with_placeholders(table))
    return None


def known_code(
    settings: GuardSettings,
    manifest: Table,
    rule_names: Collection[str],
    views: Mapping[str, Rule],
    breakers: Mapping[str, Table],
    breaker_names: Collection[str],
) -> Code:
    """Combine this process's definitions with other workers', which come from the state file."""
    described = manifest.get("arguments", {}).get("rules", ())
    rules = dict.fromkeys(rule_names) | {its["name"]: _rule_described(its) for its in described}
    rules |= {rule.name: rule for rule in settings.rules}
    elsewhere = {name: _rule_described(its) for name, its in manifest.get("views", {}).items()}
    given = manifest.get("breakers", {})
    return Code(
        rules,
        elsewhere | dict(views),
        manifest.get("limiters", {}),
        {
            name: {**given.get(name, {}), **breakers.get(name, {})}
            for name in {*breaker_names, *given}
        },
        has_overload=settings.overload is not None,
    )


def _check_without_base(table: Table) -> Rule:
    """Validate a change to an unknown rule, against a dummy that suits every setting."""
    needs: dict[str, Any] = {"rate": "1/second", "wait": 1, "breaker": True}
    if "ban_after" in table:
        needs["ban"] = 1
    if "timezone" in table:
        needs["window"] = "calendar"
    if "per_key" in table:  # it may be any text, and have any number of parts
        needs["key"] = str
    return changed(Rule(name_of(table), **needs), table)


def _changes(tables: Table, existing: Collection[str]) -> Changes:
    rules, breakers = tables.get("rules", ()), tables.get("breakers", {})
    return Changes(rules, breakers, existing, semaphores=tables.get("semaphores", {}))


def check_without_code(tables: Table) -> Changes:
    """Validate a text as far as is possible when the rules that it changes are unknown."""
    rules = tables.get("rules", ())
    changes = _changes(tables, dict.fromkeys(map(name_of, rules)))
    overlay((), changes, (), ())
    for table in rules:
        _check_without_base(table)
    return changes


def _is_a_rule_for_its_path(table: Table) -> bool:
    with suppress(ConfigError):
        return has_path(table) and bool(changed(None, table))
    return False


def changes_to(code: Code, tables: Table) -> Changes:
    """Find which tables change something in the code, and which add a rule.

    Raises ``ConfigError`` for a table that does neither.
    """
    known, existing = {*code.rules, *code.views, *code.limiters}, set()
    by_lower_case = {name.lower(): name for name in (*code.views, *code.limiters)}
    for table in tables.get("rules", ()):
        if (name := name_of(table)) == NOTES:
            raise ConfigError(f"rule {show(name)}: name is reserved")
        if name in code.views or (name in known and not _is_a_rule_for_its_path(table)):
            existing.add(name)
        elif known and name not in known and not name.startswith(VIEW):
            _check_without_base(table)
            if not has_path(table) and (alike := by_lower_case.get(name.lower())):
                raise ConfigError(
                    f"rule {show(name)}: would apply to every path; did you mean {show(alike)}?"
                )
            try:
                changed(None, table)
            except ConfigError as error:
                advice = suggest(name, sorted(known))
                raise ConfigError(brief(f"{error}. To change one in the code: {advice}")) from None
    return _changes(tables, existing)


def _only(known: Collection[str], table: Table) -> dict[str, Any]:
    return {setting: value for setting, value in table.items() if setting in known}


def _complete_rule(table: Table, code: Code) -> dict[str, Any] | None:
    """The complete table to store for release 0.1, if any. Raises ``ConfigError``."""
    name = table["name"]
    base = code.rules.get(name) or code.views.get(name)
    is_view = not code.rules.get(name) and (name in code.views or name.startswith(VIEW))
    if not (base or is_view or has_path(table)) and name in code.limiters:
        change_limiter(name, code.limiters[name], table)
        return None
    is_unknown = base is None and (is_view or name in code.rules)
    rule = _check_without_base(table) if is_unknown else changed(base, table)
    check_adaptive([rule], has_overload=code.has_overload)
    if is_view:
        check_view_rule(rule)
    if is_unknown or (is_view and not name.startswith(VIEW)):
        return None
    full = describe_rule(rule)
    # Release 0.1 keeps the callables that a table omits.
    full = {each: full[each] for each, value in rule._given().items() if not has_callable(value)}
    for setting, value in table.items():
        if setting != "breaker":
            full[setting] = RULE_DEFAULTS[setting] if value is False else value
    if isinstance(rate := full.get("rate"), list):  # release 0.1 cannot read a pair
        full["rate"] = f"{rate[0]}/{rate[1]:f}s"
    if isinstance(breaker := full.get("breaker"), dict):
        full["breaker"] = _only(OF_BREAKERS, breaker)
    return _only(OF_RULES, full) if is_a_released_rule(full) else None


def _complete_breaker(settings: Table, table: Table) -> dict[str, Any]:
    found = {
        setting: value / SECOND if setting in _DURATIONS and value else value
        for setting, value in settings.items()
    }
    return _only(OF_BREAKERS, found | merged({}, table))


def _differences(given: Mapping[str, Table], full: Mapping[str, Table]) -> dict[str, Any]:
    """By name: the settings that were filled in, and those that the full table lacks or alters."""
    found = {}
    for name in {**given, **full}:
        table, other = given.get(name, {}), full.get(name, {})
        own = {
            setting: value
            for setting, value in table.items()
            if setting not in other or json.dumps(value) != json.dumps(other[setting])
        }
        if (copied := [setting for setting in other if setting not in table]) or own:
            found[name] = [copied, own]
    return found


def _as_given(full: Mapping[str, Table], differences: Table) -> dict[str, Table]:
    """Undo ``_differences``: recover the tables as they were published."""
    found = dict(full)
    for name, (copied, own) in differences.items():
        found[name] = {each: its for each, its in full.get(name, {}).items() if each not in copied}
        found[name] |= own
    return {name: table for name, table in found.items() if table}


def stored_form(changes: Changes, published: Published, code: Code) -> dict[str, Any]:
    """The JSON to store. ``published`` is what the changes give. Raises ``ConfigError``."""
    given = {table["name"]: table for table in changes.rules}
    rules = {name: its for name, table in given.items() if (its := _complete_rule(table, code))}
    routes = [name for name, table in rules.items() if table.get("breaker", False) is not False]
    # Leave out a breaker whose settings are unknown here: release 0.1 would reset them.
    breakers = {
        name: _complete_breaker(
            {**code.breakers.get(name, {}), **published.breakers.get(name, {})},
            changes.breakers.get(name, {}),
        )
        for name in {**changes.breakers, **dict.fromkeys(routes)}
        if name in code.breakers or (name in routes and name in changes.breakers)
    }
    notes = {
        "existing": sorted(changes.existing),
        "rules": _differences(given, rules),
        "breakers": _differences(changes.breakers, breakers),
        "semaphores": changes.semaphores,
    }
    text = json.dumps({part: its for part, its in notes.items() if its}, separators=(",", ":"))
    note = {"name": NOTES, "concurrency": 1, "methods": _MARK + quote(text, safe="")}
    stored = {"rules": [*rules.values(), note]} | ({"breakers": breakers} if breakers else {})
    if len(json.dumps(stored, ensure_ascii=False).encode()) > _MAX_STORED:
        raise ConfigError(
            f"published text: its rules come to more than {_MAX_STORED:,} bytes as they are stored"
        )
    return stored


def size_of_change(old: str, new: str) -> int:
    """Estimate how many characters of tables differ between the reprs of two stored forms."""
    before, after = set(_TABLE_END.split(old)), set(_TABLE_END.split(new))
    return max(sum(map(len, after - before)), sum(map(len, before - after)))


def read_changes(stored: Table) -> Changes:
    """Recover the published tables from their stored form. Raises ``ConfigError``."""
    tables, breakers = stored.get("rules", ()), stored.get("breakers", {})
    rules = {name_of(table): table for table in tables}
    if (note := rules.pop(NOTES, None)) is None:
        return Changes(tables, breakers, is_legacy_format=True)
    try:
        notes = json.loads(unquote(note["methods"].removeprefix(_MARK)))
        existing: Collection[str] = frozenset(notes.get("existing", ()))
        given = {
            "rules": [*_as_given(rules, notes.get("rules", {})).values()],
            "breakers": _as_given(breakers, notes.get("breakers", {})),
            "semaphores": notes.get("semaphores", {}),
        }
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ConfigError(f"rule {show(NOTES)}: is damaged, or of a later release") from None
    check_shape(given, "published text")
    return _changes(given, existing)
