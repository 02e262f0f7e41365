"""Checks a published text against the code, and turns it into its stored form and back.

Workers of release 0.1 read the same state file and ZooKeeper node. They take each table for
a whole rule, apply one with an unknown name to every request, and refuse a field that they do not
know. So they are given only tables that they cannot misread, made whole from the publisher's code.
One more table, for a view that does not exist, says how the text differed from those. They check
it, pass it on and never apply it. docs/live-changes.md describes the form.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from pyguard._state.manifest import CODE, describe_rule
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
    has_path,
    holds_code,
    merged,
    name_of,
    overlay,
    rule_from,
)
from pyguard.config.rule import Rule, check_adaptive, check_suits_a_view
from pyguard.config.text import MAX_BYTES, check_shape

NOTES = f"{VIEW}#changes"
_MARK = "v1."
_MAX_STORED = MAX_BYTES - 100  # ZooKeeper's node adds a format number and a time

# The settings that release 0.1 knows.
_OF_RULES = frozenset(
    "name path methods when rate burst key cost charge_when concurrency concurrency_per_key wait "  # noqa: SIM905
    "queue breaker priority max_wait adaptive shadow on_outage".split()
)
_DURATIONS = {"window", "recovery", "slow"}
_OF_BREAKERS = {"failure_rate", "min_calls", "probes", "successes", "concurrency", "quorum"}
_OF_BREAKERS |= _DURATIONS


class Code(NamedTuple):
    """What the publisher knows of the service's code, its own and that of the host's workers."""

    rules: Mapping[str, Rule | None]  # None where only the name is known
    views: Mapping[str, Rule | None]
    limiters: Mapping[str, Table]
    breakers: Mapping[str, Table]  # checked settings
    has_overload: bool


def _rule_described(table: Table) -> Rule | None:
    """From the manifest. It serves for checking only: its callables are stand-ins."""
    with suppress(ConfigError):  # a later release may have written it
        return rule_from(
            {
                setting: bool if CODE in (value if isinstance(value, list) else [value]) else value
                for setting, value in table.items()
            }
        )
    return None


def known_code(
    settings: GuardSettings,
    manifest: Table,
    rule_names: Collection[str],
    views: Mapping[str, Rule],
    breakers: Mapping[str, Table],
    breaker_names: Collection[str],
) -> Code:
    """The manifest and the names tell of other workers' code. This process's own comes first."""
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


def _check_alone(table: Table) -> Rule:
    """Check the settings of a change to a rule that is not known, by giving it what they need."""
    needs = {"rate": "1/second", "wait": 1, "breaker": True}
    return changed(Rule(name_of(table), **needs), table)  # type: ignore[arg-type]


def check_without_code(tables: Table) -> Changes:
    """As far as a text can be checked when the rules that it changes are not known."""
    rules = tables.get("rules", ())
    changes = Changes(rules, tables.get("breakers", {}), dict.fromkeys(map(name_of, rules)))
    overlay((), changes, (), ())
    for table in rules:
        _check_alone(table)
    return changes


def _is_a_rule_for_its_path(table: Table) -> bool:
    with suppress(ConfigError):
        return has_path(table) and bool(changed(None, table))
    return False


def changes_to(code: Code, tables: Table) -> Changes:
    """Raises ``ConfigError`` for a table that is no rule by itself, and changes none."""
    known, existing = {*code.rules, *code.views, *code.limiters}, set()
    by_lower_case = {name.lower(): name for name in (*code.views, *code.limiters)}
    for table in tables.get("rules", ()):
        if (name := name_of(table)) == NOTES:
            raise ConfigError(f"rule {show(name)}: name is reserved")
        if name in code.views or (name in known and not _is_a_rule_for_its_path(table)):
            existing.add(name)
        elif known and name not in known and not name.startswith(VIEW):
            _check_alone(table)
            if not has_path(table) and (alike := by_lower_case.get(name.lower())):
                raise ConfigError(
                    f"rule {show(name)}: would apply to every path; did you mean {show(alike)}?"
                )
            try:
                changed(None, table)
            except ConfigError as error:
                advice = suggest(name, sorted(known))
                raise ConfigError(brief(f"{error}. To change one in the code: {advice}")) from None
    return Changes(tables.get("rules", ()), tables.get("breakers", {}), existing)


def _only(known: Collection[str], table: Table) -> dict[str, Any]:
    return {setting: value for setting, value in table.items() if setting in known}


def _whole_rule(table: Table, code: Code) -> dict[str, Any] | None:
    """The table that release 0.1 is given, if any. Raises ``ConfigError``."""
    name = table["name"]
    base = code.rules.get(name) or code.views.get(name)
    is_view = not code.rules.get(name) and (name in code.views or name.startswith(VIEW))
    if not (base or is_view or has_path(table)) and name in code.limiters:
        change_limiter(name, code.limiters[name], table)
        return None
    is_unknown = base is None and (is_view or name in code.rules)
    rule = _check_alone(table) if is_unknown else changed(base, table)
    check_adaptive([rule], has_overload=code.has_overload)
    if is_view:
        check_suits_a_view(rule)
    if is_unknown or (is_view and not name.startswith(VIEW)):
        return None
    whole = describe_rule(rule)
    # They keep the callables that a table omits.
    whole = {each: whole[each] for each, value in rule._given().items() if not holds_code(value)}
    for setting, value in table.items():
        if setting != "breaker":
            whole[setting] = RULE_DEFAULTS[setting] if value is False else value
    if isinstance(rate := whole.get("rate"), list):  # they know no pairs
        whole["rate"] = f"{rate[0]}/{rate[1]:f}s"
    if isinstance(breaker := whole.get("breaker"), dict):
        whole["breaker"] = _only(_OF_BREAKERS, breaker)
    return _only(_OF_RULES, whole)


def _whole_breaker(settings: Table, table: Table) -> dict[str, Any]:
    found = {
        setting: value / SECOND if setting in _DURATIONS and value else value
        for setting, value in settings.items()
    }
    return _only(_OF_BREAKERS, found | merged({}, table))


def _differences(given: Mapping[str, Table], whole: Mapping[str, Table]) -> dict[str, Any]:
    """By name: the settings that only the whole table has, and those that it lacks or alters."""
    found = {}
    for name in {**given, **whole}:
        table, other = given.get(name, {}), whole.get(name, {})
        own = {
            setting: value
            for setting, value in table.items()
            if setting not in other or json.dumps(value) != json.dumps(other[setting])
        }
        if (copied := [setting for setting in other if setting not in table]) or own:
            found[name] = [copied, own]
    return found


def _as_given(whole: Mapping[str, Table], differences: Table) -> dict[str, Table]:
    found = dict(whole)
    for name, (copied, own) in differences.items():
        found[name] = {each: its for each, its in whole.get(name, {}).items() if each not in copied}
        found[name] |= own
    return {name: table for name, table in found.items() if table}


def stored_form(changes: Changes, published: Published, code: Code) -> dict[str, Any]:
    """``published`` is what the changes come to here. Raises ``ConfigError``."""
    given = {table["name"]: table for table in changes.rules}
    rules = {name: its for name, table in given.items() if (its := _whole_rule(table, code))}
    routes = [name for name, table in rules.items() if table.get("breaker", False) is not False]
    # They would give a breaker whose settings are not known here the defaults in their place.
    breakers = {
        name: _whole_breaker(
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
    }
    text = json.dumps({part: its for part, its in notes.items() if its}, separators=(",", ":"))
    note = {"name": NOTES, "concurrency": 1, "methods": _MARK + quote(text, safe="")}
    stored = {"rules": [*rules.values(), note]} | ({"breakers": breakers} if breakers else {})
    if len(json.dumps(stored, ensure_ascii=False).encode()) > _MAX_STORED:
        raise ConfigError(
            f"published text: its rules come to more than {_MAX_STORED:,} bytes as they are stored"
        )
    return stored


def read_changes(stored: Table) -> Changes:
    """Raises ``ConfigError``."""
    tables, breakers = stored.get("rules", ()), stored.get("breakers", {})
    rules = {name_of(table): table for table in tables}
    if (note := rules.pop(NOTES, None)) is None:
        return Changes(tables, breakers, are_whole=True)
    try:
        notes = json.loads(unquote(note["methods"].removeprefix(_MARK)))
        existing: Collection[str] = frozenset(notes.get("existing", ()))
        given = {
            "rules": [*_as_given(rules, notes.get("rules", {})).values()],
            "breakers": _as_given(breakers, notes.get("breakers", {})),
        }
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ConfigError(f"rule {show(NOTES)}: is damaged, or of a later release") from None
    check_shape(given, "published text")
    return Changes(given["rules"], given["breakers"], existing)  # type: ignore[arg-type]
