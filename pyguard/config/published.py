"""Rules that come as tables, and how published ones are laid over those in the code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyguard._native.records import MAX_NAMES
from pyguard.config import values
from pyguard.config.breaker import CODE_ONLY, parse_breakers
from pyguard.config.errors import ConfigError, reject_unknown, show
from pyguard.config.rule import Rule, check_names_differ

_SETTINGS = ("name", *(Rule.__init__.__kwdefaults__ or ()))


class Published(NamedTuple):
    rules: tuple[Rule, ...]  # all that are in force
    breakers: dict[str, dict[str, Any]]  # the settings that were published


def rule_from(table: Mapping[str, Any], kept: Mapping[str, Any] | None = None) -> Rule:
    if not isinstance(table.get("name"), str):
        raise ConfigError('each rule needs a name, as in name = "login"')
    reject_unknown(f"rule {show(table['name'])}", table, _SETTINGS)
    return Rule(**{**(kept or {}), **table})


def _callables(rule: Rule) -> dict[str, Any]:
    given = rule._given().items()
    return {name: value for name, value in given if any(map(callable, values.several(value)))}


def overlay(code: tuple[Rule, ...], tables: Mapping[str, Any]) -> Published:
    """A table replaces the rule of its name, but for its callables; the others are added."""
    if len(tables.get("rules", ())) > MAX_NAMES:
        raise ConfigError(f"give at most {MAX_NAMES:,} rules")
    rules = {rule.name: rule for rule in code}
    breakers = parse_breakers(tables.get("breakers", {}))
    new = []
    for table in tables.get("rules", ()):
        old = rules.get(str(table.get("name")))
        new.append(rule_from(table, _callables(old) if old else None))
    check_names_differ(new)
    for rule in new:
        rules[rule.name] = rule
        if (settings := rule._parsed.breaker) is not None:
            breakers[rule.name] = settings | breakers.get(rule.name, {})
    check_names_differ(rules.values())
    for settings in breakers.values():
        for setting in CODE_ONLY:
            settings.pop(setting, None)
    return Published(tuple(rules.values()), breakers)
