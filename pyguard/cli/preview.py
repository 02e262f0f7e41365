"""Says what a push would change: each setting in force, against what the pushed rules give."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pyguard._native.gate.snapshot import find_records
from pyguard._rules.given_keys import per_key_by_hash
from pyguard._state.manifest import describe_rule, to_json
from pyguard.cli.target import ReadOnlyGuard
from pyguard.cli.text import setting_text
from pyguard.config.breaker import CODE_ONLY, BreakerSettings
from pyguard.config.durations import SECOND
from pyguard.config.errors import show
from pyguard.config.limiter import DEFAULTS as LIMITER_DEFAULTS
from pyguard.config.published import RULE_DEFAULTS, Published, Table
from pyguard.config.rule import Rule

_BREAKER_DURATIONS = {"window", "recovery", "max_recovery", "slow"}
_MAX_PLANS = 20  # lines for one rule's per_key


def _in_seconds(breaker: Table) -> dict[str, Any]:
    return {
        name: f"{value / SECOND:.15g}s" if name in _BREAKER_DURATIONS and value else value
        for name, value in breaker.items()
        if name not in CODE_ONLY
    }


DEFAULTS: dict[str, Table] = {
    "rule": {**to_json(RULE_DEFAULTS), "key": ["ip"]},
    "limiter": LIMITER_DEFAULTS,
    "breaker": _in_seconds(BreakerSettings()._asdict()),
    "semaphore": {},
}


class _Item(NamedTuple):
    """The settings of a rule, limiter, breaker or semaphore, as JSON."""

    settings: Table
    rule: Rule | None = None
    per_key: Mapping[Any, object] = {}  # a rule's, which `settings` leaves out
    is_used: bool = True  # False if it is published, but this host's code lacks its name


def comparable(kind: str, table: Table) -> dict[str, Any]:
    """A table from the manifest, without its name and the settings that are at their defaults."""
    found = _in_seconds(table) if kind == "breaker" else dict(table)
    if kind == "rule" and isinstance(found.get("breaker"), dict):
        found["breaker"] = True  # its settings are those of the breaker of that name
    defaults = DEFAULTS[kind]
    return {
        each: its for each, its in found.items() if each != "name" and its != defaults.get(each)
    }


def _items(guard: ReadOnlyGuard, published: Published) -> dict[tuple[str, str], _Item]:
    """All that would be in force with these published settings, by kind and name."""
    registry, found = guard.registry, {}
    for rule in (*published.rules, *registry.view_rules_under(published)):
        settings = comparable("rule", describe_rule(rule) | {"per_key": None})
        found["rule", rule.name] = _Item(settings, rule, rule.per_key or {})
    loaded = {*registry.views, *(name.partition("@")[0] for name in registry.views)}
    for name in sorted(published.views.keys() - loaded):
        table = {each: its for each, its in published.views[name].items() if each != "name"}
        keys = table.pop("per_key", None) or {}
        found["rule", name] = _Item(table, per_key=keys, is_used=False)
    for name, limiter in guard.limiters_under(published).items():
        found["limiter", name] = _Item(comparable("limiter", limiter))
    described = guard.description.get("breakers", {})
    known = {*find_records(guard.attachment.host, "breaker", ()), *described}
    known |= {name for (_, name), its in found.items() if its.settings.get("breaker")}
    for name in sorted({*known, *published.breakers}):
        settings = comparable("breaker", published.breaker_settings(name, described.get(name, {})))
        found["breaker", name] = _Item(settings, is_used=name in known)
    described = guard.description.get("semaphores", {})
    known = {*find_records(guard.attachment.host, "semaphore", ()), *described}
    for name in sorted({*known, *published.semaphores}):
        settings = described.get(name, {}) | published.semaphores.get(name, {})
        found["semaphore", name] = _Item(comparable("semaphore", settings), is_used=name in known)
    return found


def _plans(guard: ReadOnlyGuard, item: _Item, other: _Item) -> dict[Any, str]:
    """A rule's ``per_key``, as each key's rate. The code's keys are known only by their hashes."""
    rates = item.per_key
    # Hashing takes a record in the state file, which a rule that is not in force must not.
    if item.rule and item.per_key and other.per_key:
        rates = per_key_by_hash(guard.gate, item.rule)
    return {key: json.dumps(rate) for key, rate in rates.items() if rate is not False}


def _per_key_lines(guard: ReadOnlyGuard, old: _Item, new: _Item) -> Iterator[str]:
    """Count the keys that go from one rate to another. None is shown, since it may be a secret."""
    before, after, usual = _plans(guard, old, new), _plans(guard, new, old), "the rule's rate"
    moves = Counter((before.get(key, usual), after.get(key, usual)) for key in before | after)
    changed = [(count, *move) for move, count in moves.most_common() if move[0] != move[1]]
    for count, was, becomes in changed[:_MAX_PLANS]:
        yield f"per_key, {count:,} key{'s' * (count != 1)}: {was} -> {becomes}"
    if others := sum(count for count, _, _ in changed[_MAX_PLANS:]):
        yield f"per_key: {others:,} more changed"


def _lines(kind: str, old: _Item | None, new: _Item | None, code: _Item | None) -> Iterator[str]:
    before, after = (each.settings if each else {} for each in (old, new))
    for setting in {**before, **after}:
        if before.get(setting) == after.get(setting):
            continue
        texts = [
            setting_text(each.settings.get(setting, DEFAULTS[kind].get(setting)))
            for each in (old, new)
            if each
        ]
        is_undone = code and code.settings.get(setting) == after.get(setting)
        yield f"{setting}: {' -> '.join(texts)}" + (" (back to the code's)" if is_undone else "")


def preview(guard: ReadOnlyGuard, pushed: Published) -> list[str]:
    """The lines that describe the change. There are none if nothing would change."""
    code = _items(guard, Published(guard.settings.rules))
    before, after, found = _items(guard, guard.published), _items(guard, pushed), []
    for kind, name in sorted(before | after, key=lambda each: list(DEFAULTS).index(each[0])):
        old, new = before.get((kind, name)), after.get((kind, name))
        lines = [*_lines(kind, old, new, code.get((kind, name)))]
        lines += _per_key_lines(guard, old or _Item({}), new or _Item({}))
        if lines:
            mark = "~" if old and new else "+" if new else "-"
            note = " (no such name on this host)" if new and not new.is_used else ""
            found += [f"{mark} {kind} {show(name)}{note}", *(f"    {line}" for line in lines)]
    return found
