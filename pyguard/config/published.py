"""Rules that come as tables, and how published ones are laid over those in the code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyguard._native.records import MAX_NAMES
from pyguard.config import values
from pyguard.config.breaker import CODE_ONLY, parse_breakers
from pyguard.config.errors import ConfigError, read, reject_unknown, show
from pyguard.config.rule import Rule, check_names_differ, check_suits_a_view

_SETTINGS = ("name", *(Rule.__init__.__kwdefaults__ or ()))
VIEW = "view:"  # a rule with such a name is some view's, even if this process has not met it


class Published(NamedTuple):
    rules: tuple[Rule, ...]  # all that are in force, but for those of views
    breakers: dict[str, dict[str, Any]]  # the settings that were published
    views: Mapping[str, Mapping[str, Any]] = {}  # the tables that were published for views


def rule_from(table: Mapping[str, Any], kept: Mapping[str, Any] | None = None) -> Rule:
    if not isinstance(table.get("name"), str):
        raise ConfigError('each rule needs a name, as in name = "login"')
    reject_unknown(f"rule {show(table['name'])}", table, _SETTINGS)
    return Rule(**{**(kept or {}), **table})


def _callables(rule: Rule) -> dict[str, Any]:
    given = rule._given().items()
    return {name: value for name, value in given if any(map(callable, values.several(value)))}


def outline(rule: Rule) -> dict[str, Any]:
    """Its settings, for comparing. An app factory makes its lambdas anew, so all count as one."""

    def blur(value: object) -> object:
        if isinstance(value, Mapping):
            return {name: blur(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [blur(each) for each in value]
        return callable if callable(value) else value

    return {name: blur(value) for name, value in rule._given().items()}


def replaced(rule: Rule | None, table: Mapping[str, Any]) -> Rule:
    """A table replaces the rule of its name, but for those of its callables that still apply."""
    kept = _callables(rule) if rule else {}
    if (kept | dict(table)).get("rate") is None:
        still = ("when", "key") if table.get("concurrency_per_key") else ("when",)
        kept = {name: kept[name] for name in still if name in kept}
    return rule_from(table, kept)


def overlay(
    code: tuple[Rule, ...], tables: Mapping[str, Any], views: Mapping[str, Rule]
) -> Published:
    """Tables replace the rules of their names, of the guard or of views; the others are added."""
    if len(tables.get("rules", ())) > MAX_NAMES:
        raise ConfigError(f"give at most {MAX_NAMES:,} rules")
    rules = {rule.name: rule for rule in code}
    breakers = read("published text", "breakers", tables.get("breakers", {}), parse_breakers)
    new, for_views = [], {}
    for table in tables.get("rules", ()):
        name = str(table.get("name"))
        new.append(replaced(rules.get(name) or views.get(name), table))
        if name not in rules and (name in views or name.startswith(VIEW)):
            check_suits_a_view(new[-1])
            for_views[name] = table
    check_names_differ(new)
    for rule in new:
        if rule.name not in for_views:
            rules[rule.name] = rule
        if (settings := rule._parsed.breaker) is not None:
            breakers[rule.name] = settings | breakers.get(rule.name, {})
    check_names_differ(rules.values())
    for settings in breakers.values():
        for setting in CODE_ONLY:
            settings.pop(setting, None)
    return Published(tuple(rules.values()), breakers, for_views)
