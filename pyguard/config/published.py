"""Builds rules from tables (dicts), and applies published tables over the rules in the code."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pyguard._native.shm.records import MAX_NAMES
from pyguard.config import values
from pyguard.config.breaker import CODE_ONLY, BreakerSettings, parse_breakers
from pyguard.config.errors import ConfigError, read, reject_unknown, show
from pyguard.config.frozen import Frozen
from pyguard.config.rule import NEED_A_RATE, Rule, check_names_differ, check_view_rule
from pyguard.config.semaphore import Settings, published_semaphores

Table = Mapping[str, Any]
Build = Callable[[Rule | None, Table], Rule]  # applies a table to the code's rule, if there is one

VIEW = "view:"  # the prefix of view rules' names, even of views this process has not loaded
RULE_DEFAULTS: Table = Rule.__init__.__kwdefaults__ or {}
_BREAKER_DEFAULTS = BreakerSettings()._asdict()
_ON_BY_DEFAULT = {setting for setting, default in RULE_DEFAULTS.items() if default is True}
_MORE_SLOTS_THAN_ANY_HOST = 1_000_000


class Changes(NamedTuple):
    """The tables of a published config."""

    rules: Sequence[Table] = ()
    breakers: Mapping[str, Table] = {}
    existing: Collection[str] = ()  # names that the publisher found in the code: they add no rule
    is_legacy_format: bool = False  # release 0.1's format: omitted settings take their defaults
    semaphores: Mapping[str, Table] = {}


class Published(NamedTuple):
    """The result of applying ``Changes`` to one process's rules."""

    rules: tuple[Rule, ...]  # every rule in force, except view rules
    breakers: Mapping[str, dict[str, Any]] = {}  # validated settings that override the code's
    views: Mapping[str, Table] = {}
    limiters: Mapping[str, Table] = {}
    build: Build | None = None
    semaphores: Mapping[str, Settings] = {}  # validated; None lifts a setting

    def view_rule(self, rule: Rule) -> Rule:
        """Apply the published table, if any, to a view rule. Raises ``ConfigError``."""
        if (table := table_for(self.views, rule.name)) is None:
            return rule
        rule = (self.build or changed)(rule, {**table, "name": rule.name})
        check_view_rule(rule)
        return rule

    def breaker_settings(self, name: str, given: Table) -> dict[str, Any]:
        """``given``, or else the published settings merged over it, without its callables."""
        if (settings := table_for(self.breakers, name)) is None:
            return dict(given)
        return {each: its for each, its in given.items() if each not in CODE_ONLY} | dict(settings)


def table_for(tables: Mapping[str, Table], name: str) -> Table | None:
    """Find a name's table. Views made by one factory are "NAME@...", and share NAME's table."""
    if name in tables or not name.startswith(VIEW):
        return tables.get(name)
    return tables.get(name.partition("@")[0])


def name_of(table: Table) -> str:
    if not isinstance(name := table.get("name"), str):
        raise ConfigError('each rule needs a name, as in name = "login"')
    return name


def rule_from(table: Table) -> Rule:
    reject_unknown(f"rule {show(name_of(table))}", table, ("name", *RULE_DEFAULTS))
    return Rule(**table)


def outline(value: object) -> Any:
    """Return settings in a form for comparing, in which all callables are equal.

    An app factory makes new lambdas at each call, and so does unpickling.
    """
    if isinstance(value, Frozen):
        value = value._given()
    if isinstance(value, Mapping):
        return {name: outline(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [outline(each) for each in value]
    return callable if callable(value) else value


def merged(base: Table, table: Table) -> dict[str, Any]:
    """Return ``base`` updated by ``table``, in which ``false`` removes a setting.

    It turns off one that is on by default.
    """
    found = dict(base)
    for setting, value in table.items():
        if value is False and setting not in _ON_BY_DEFAULT:
            found.pop(setting, None)
        elif setting == "breaker" and (value is True or isinstance(value, Mapping)):
            old = base[setting] if isinstance(base.get(setting), Mapping) else {}
            found[setting] = merged(old, {} if value is True else value) or True
        elif setting == "per_key" and isinstance(value, Mapping):  # the table's entries come last
            old = base.get(setting) or {}
            found[setting] = {key: old[key] for key in old if key not in value} | dict(value)
        else:
            found[setting] = value
    return found


def without_stale_window(found: Table, table: Table) -> dict[str, Any]:
    """Drop the settings that belong to the other kind of window, unless ``table`` gives them."""
    is_calendar = str(found.get("window")).strip().lower() == "calendar"
    stale = {"burst", "adaptive"} if is_calendar else {"timezone"}
    return {each: its for each, its in found.items() if each in table or each not in stale}


def changed(rule: Rule | None, table: Table) -> Rule:
    """Apply a table to a rule. Omitted settings stay, unless they depend on a removed one."""
    reject_unknown(f"rule {show(name_of(table))}", table, ("name", *RULE_DEFAULTS))
    found = without_stale_window(merged(rule._given() if rule else {}, table), table)

    def drop(*settings: str) -> None:
        for setting in set(settings) - table.keys():
            found.pop(setting, None)

    if "rate" not in found:
        drop(*NEED_A_RATE)
        if "concurrency_per_key" not in found:
            drop("key", *(() if "concurrency" in found else ("wait",)))
    if "ban" not in found:
        drop("ban_after")
    if "wait" not in found or found["wait"] == 0:
        drop("queue")
    if found.get("shadow") and found.get("concurrency") == "auto" and "concurrency" not in table:
        found["concurrency"] = _MORE_SLOTS_THAN_ANY_HOST  # a shadow rule cannot try limits
    return Rule(**found)


def has_callable(value: object) -> bool:
    return any(map(callable, values.as_list(value)))


def _replaced(rule: Rule | None, table: Table) -> Rule:
    """Replace a rule by a table in release 0.1's format, keeping callables that still apply."""
    given = rule._given() if rule else {}
    kept = {name: value for name, value in given.items() if has_callable(value)}
    if (kept | dict(table)).get("rate") is None:
        still = ("when", "key") if table.get("concurrency_per_key") else ("when",)
        kept = {name: kept[name] for name in still if name in kept}
    return rule_from(kept | dict(table))


def has_path(table: Table) -> bool:
    return table.get("path", False) not in (False, None)


def _parse_breakers(
    tables: Mapping[str, Table], *, is_legacy_format: bool
) -> dict[str, dict[str, Any]]:
    """Validate breakers' tables. A setting that is ``false`` returns to its default.

    In release 0.1's format, so does one that is omitted.
    """
    given = {name: merged({}, table) for name, table in tables.items()}
    found = read("published text", "breakers", given, parse_breakers)
    for name, table in tables.items():
        reject_unknown(f"breaker {show(name)}", table, _BREAKER_DEFAULTS)
        settings = _BREAKER_DEFAULTS | found[name]
        wanted = settings if is_legacy_format else table
        found[name] = {each: settings[each] for each in wanted if each not in CODE_ONLY}
    return found


def overlay(
    code: tuple[Rule, ...],
    changes: Changes,
    views: Collection[str],
    limiters: Collection[str],
    memoize: Callable[[Build], Build] = lambda build: build,
) -> Published:
    """Apply each table to the rule, view rule or limiter of its name, or else add a rule.

    A table for a view rule or a limiter is validated later, when it is applied to one.
    """
    if len(changes.rules) > MAX_NAMES:
        raise ConfigError(f"give at most {MAX_NAMES:,} rules")
    rules, is_legacy_format = {rule.name: rule for rule in code}, changes.is_legacy_format
    build = memoize(_replaced if is_legacy_format else changed)
    breakers, for_views, for_limiters, seen = dict(changes.breakers), {}, {}, set()
    for table in changes.rules:
        if (name := name_of(table)) in seen:
            raise ConfigError(f"rule {show(name)}: name is taken by another of the text's rules")
        seen.add(name)
        if name not in rules and (name in views or name.startswith(VIEW)):
            for_views[name] = table
        elif name not in rules and name in limiters and not (is_legacy_format or has_path(table)):
            for_limiters[name] = table
            continue
        elif name in rules or name not in changes.existing:
            rules[name] = build(rules.get(name), table)
        if (own := table.get("breaker")) is True or isinstance(own, Mapping):
            breakers[name] = {**({} if own is True else own), **breakers.get(name, {})}
    check_names_differ(rules.values())
    settings = _parse_breakers(breakers, is_legacy_format=is_legacy_format)
    semaphores = published_semaphores(changes.semaphores)
    return Published(tuple(rules.values()), settings, for_views, for_limiters, build, semaphores)
