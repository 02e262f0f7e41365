"""The rule registry: one process's rules, limiters and breakers, and their compiled forms."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from pyguard._control.publisher import Publisher
from pyguard._native.gate.gate import Gate, RuleSet
from pyguard._native.gate.rule import CompiledRule
from pyguard._native.overload.adaptive_limit import AdaptiveLimit
from pyguard._native.ratelimit.limiter import PublishedTable
from pyguard._native.shm.records import MAX_NAMES, Record
from pyguard._overload.pools import pool_waiting
from pyguard._rules.compiler import compile_rule
from pyguard._rules.pacing import pace
from pyguard._rules.upstreams import UpstreamBreakers
from pyguard._state.live_config import OVERRIDE, LiveConfig
from pyguard.breaker import Breaker
from pyguard.config.errors import ConfigError, show
from pyguard.config.guard import GuardSettings
from pyguard.config.published import VIEW, Published, outline, table_for
from pyguard.config.rule import Rule, check_adaptive, check_names_differ
from pyguard.limiter import log_ignored_settings

TOO_MANY = f"a guard has at most {MAX_NAMES:,} rules, limiters and breakers"


class ViewRule:
    """A view's rule in one guard. ``rules`` is its compiled form, with any published change."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.in_force: Rule | None = None
        self.rules = RuleSet(())


class Registry:
    """Holds what the code defines, and compiles it with whatever ``_install`` is given.

    Any thread may add a name while another installs. ``LiveRegistry`` decides what to install.
    """

    def __init__(self, settings: GuardSettings, gate: Gate, publisher: Publisher) -> None:
        self._settings = settings
        self._gate = gate
        self._publisher = publisher
        self._records: dict[tuple[str, str], Record] = {}
        self._adaptive_limits: dict[str, AdaptiveLimit] = {}
        self._in_code: set[tuple[str, str]] = set()
        self._config: tuple[int, LiveConfig] = (0, {})  # with its version
        self.published = Published(settings.rules)
        self._compiled: dict[str, tuple[Rule, CompiledRule]] = {}  # the gate's rules, by name
        self._limiters: dict[str, PublishedTable] = {}
        self.views: dict[str, Rule] = {}  # by name, what its views have in common in the code
        self.on_view: Callable[[Rule], object] = lambda rule: None
        self._view_rule_refs: set[weakref.ref[ViewRule]] = set()
        self.breakers: dict[str, Breaker] = {}
        self._make_breaker = partial(Breaker, guard=settings.name, force=publisher.force)
        self.upstreams = UpstreamBreakers(
            gate.attachment, self.breakers, self._make_breaker, self._apply_live_config
        )
        for name, given in settings.breakers.items():
            self.breaker(name, given)
        for rule in settings.rules:
            if rule.name.startswith(VIEW):
                rule._fail("name", f'"{VIEW}" begins the names of the limits of views')
            self.record("rule", rule.name)
            if rule._parsed.breaker is not None:
                self.breaker(rule.name, rule._parsed.breaker)
        self._install(self.published)

    def record(self, kind: str, name: str) -> Record:
        """The shared-memory record of a name in the code, which no publish can remove."""
        if (kind, name) not in self._records and len(self._records) >= MAX_NAMES:
            raise ConfigError(f"{kind} {show(name)}: {TOO_MANY}; tell clients apart by key")
        return self._pin(kind, name)

    def _pin(self, kind: str, name: str) -> Record:
        if (kind, name) not in self._in_code:
            self._in_code.add((kind, name))
            self._record(kind, name).report_to_all()
        return self._record(kind, name)

    def breaker(self, name: str, given: dict[str, Any]) -> Breaker:
        self.record("breaker", name)
        breaker = self._breaker(name)
        breaker._adopt(given)
        return breaker

    def limiter_table(self, name: str) -> PublishedTable:
        """The cell with a limiter's published table. The manifest must already have its name."""
        if name not in self._limiters:
            self._update_limiter(name, self._limiters.setdefault(name, PublishedTable()))
        return self._limiters[name]

    def check_view(self, rule: Rule) -> None:
        """Raise ``ConfigError`` if a view's rule conflicts with the guard or with other rules."""
        check_adaptive([rule], has_overload=self._settings.overload is not None)
        check_names_differ([*self._settings.rules, rule])
        known = self.views.get(rule.name, rule)
        ours, theirs = outline(rule), outline(known)
        differing = {each for each in {*ours, *theirs} if ours.get(each) != theirs.get(each)}
        if conflicts := ", ".join(sorted(differing - {"cost", "when"})):
            rule._fail(
                "name",
                f"another view has it with other settings ({conflicts}); "
                "views that share it may differ only in cost and when",
            )
        self.record("rule", rule.name)
        if rule.name not in self.views and rule._parsed.breaker is not None:
            self.breaker(rule.name, rule._parsed.breaker)
        if differing & theirs.keys():  # keep what they share, which no order of views changes
            given = known._given()
            known = Rule(**{each: given[each] for each in given.keys() - differing})
        self.views[rule.name] = known

    def add_view_rule(self, rule: Rule) -> ViewRule:
        """Put a view's rule in force, even one that ``check_view`` has rejected."""
        self._pin("rule", rule.name)
        if rule._parsed.breaker is not None:
            self._pin("breaker", rule.name)
        self.on_view(self.views.setdefault(rule.name, rule))
        view_rule = ViewRule(rule)
        self._view_rule_refs.add(weakref.ref(view_rule, self._view_rule_refs.discard))
        self._update_view(view_rule)
        return view_rule

    @property
    def view_rules(self) -> list[Rule]:
        """The view rules in force, for the views that this worker has registered."""
        return self.view_rules_under(self.published)

    @property
    def in_code(self) -> list[Rule]:
        """The rules and view rules as the code has them."""
        return [*self._settings.rules, *self.views.values()]

    def view_in_force(self, rule: Rule) -> Rule:
        return self._view_rule(self.published, rule)[0]

    def view_rules_under(self, published: Published) -> list[Rule]:
        return [self._view_rule(published, rule)[0] for rule in list(self.views.values())]

    def _view_rule(self, published: Published, rule: Rule) -> tuple[Rule, ConfigError | None]:
        """The view rule with its published change; or, if that is invalid, as it is and why."""
        try:
            found = published.view_rule(rule)
            if found is not rule:
                check_adaptive([found], has_overload=self._settings.overload is not None)
        except ConfigError as error:
            return rule, error
        return found, None

    def has_adaptive_rules(self) -> bool:
        self._gate.attachment.refresh()
        return any(rule.adaptive for rule in (*self.published.rules, *self.view_rules))

    def auto_limits(self) -> dict[str, dict[str, Any]]:
        """The state of this worker's adaptive limits, by rule."""
        for adaptive_limit in list(self._adaptive_limits.values()):
            adaptive_limit.refresh(self._gate.attachment.host.resets)
        return {
            name: {"limit": its.limit or None, "in_flight": its.in_flight, "baseline": its.baseline}
            for name, its in list(self._adaptive_limits.items())
        }

    def names(self, kind: str) -> list[str]:
        """The names of one kind, after making sure that each has a record in host memory."""
        records = [record for (its, _), record in list(self._records.items()) if its == kind]
        for record in records:
            record.hold()
        return [record.name for record in records]

    def breaker_settings(self, name: str, described: dict[str, Any]) -> dict[str, Any]:
        """A breaker's published settings, over this worker's or else those in the manifest."""
        own = self.breakers.get(name)
        given = (own and own._given) or described
        return self.published.breaker_settings(name, given)

    def poll_breakers(self) -> None:
        """Make the breaker transitions that are due, so that ``on_change`` runs without traffic."""
        self._gate.attachment.refresh()
        for breaker in [*self.breakers.values(), *self.upstreams.placed()]:
            _ = breaker.state

    def _names(self, published: Published) -> set[tuple[str, str]]:
        rules = [*published.rules, *self.view_rules_under(published)]
        routes = [rule for rule in rules if rule._parsed.breaker is not None]
        return (
            self._in_code
            | {("rule", rule.name) for rule in rules}
            | {("breaker", rule.name) for rule in routes}
        )

    def _install(self, published: Published) -> None:
        """Compile the rules that have changed, and only then put any of them in force."""
        compiled = {}
        for rule in published.rules:
            pace()
            old = self._compiled.get(rule.name)
            compiled[rule.name] = old if old and old[0] is rule else (rule, self._compile(rule))
        self.published, self._compiled = published, compiled
        self._update_breakers()
        self._gate.install([each for _, each in compiled.values()])
        for reference in self._view_rule_refs.copy():
            if view_rule := reference():
                self._update_view(view_rule)
        for name, cell in list(self._limiters.items()):
            self._update_limiter(name, cell)
        pace()
        for kind, name in set(self._records) - self._names(published):
            if (kind, name) in self._in_code:  # another thread has added it meanwhile
                continue
            del self._records[kind, name]
            if kind == "breaker":
                del self.breakers[name]
            elif kind == "rule":
                self._adaptive_limits.pop(name, None)

    def _compile(self, rule: Rule) -> CompiledRule:
        breaker = None if rule._parsed.breaker is None else self._breaker(rule.name)
        record = self._record("rule", rule.name)
        return compile_rule(rule, record, self._gate.proxies, breaker, self._adaptive_limit(rule))

    def _adaptive_limit(self, rule: Rule) -> AdaptiveLimit | None:
        """The rule's adaptive limit. It is kept by name, so its estimate survives a publish."""
        if rule.concurrency != "auto":
            self._adaptive_limits.pop(rule.name, None)
            return None
        adaptive_limit = self._adaptive_limits.setdefault(
            rule.name, AdaptiveLimit(self._record("rule", rule.name), pool_waiting)
        )
        overload = self._settings.overload
        adaptive_limit.max_wait = rule._parsed.max_wait or (overload._parsed if overload else 0)
        return adaptive_limit

    def _update_view(self, view_rule: ViewRule) -> None:
        published = None
        while published is not self.published:  # another thread may install others meanwhile
            published = self.published
            rule, error = self._view_rule(published, view_rule.rule)
            if rule is not view_rule.in_force:
                view_rule.rules, view_rule.in_force = RuleSet([self._compile(rule)]), rule
            if error:
                log_ignored_settings(str(error))

    def _update_limiter(self, name: str, cell: PublishedTable) -> None:
        published = None
        while published is not self.published:  # as for a view
            published = self.published
            cell.table = published.limiters.get(name)

    def _record(self, kind: str, name: str) -> Record:
        if (kind, name) not in self._records:
            self._records.setdefault((kind, name), Record(self._gate.attachment, kind, name))
        return self._records[kind, name]

    def _breaker(self, name: str) -> Breaker:
        if name not in self.breakers:
            record = self._record("breaker", name)  # holding it marks the name as the user's
            breaker = self.upstreams.get(name) or self._make_breaker(record)
            self._apply_live_config(self.breakers.setdefault(name, breaker))
        return self.breakers[name]

    def _update_breakers(self) -> None:
        for breaker in [*self.breakers.values(), *self.upstreams.breakers()]:
            self._apply_live_config(breaker)

    def _apply_live_config(self, breaker: Breaker) -> None:
        seen = published = None
        while seen is not self._config or published is not self.published:  # as for a view
            version, config = seen = self._config
            published = self.published
            breaker._publish(table_for(published.breakers, breaker.name))
            entry = config.get(OVERRIDE + breaker.name)
            if entry is None or entry.content is None:
                breaker._override(False, 0, version)
            else:
                breaker._override(entry.content["state"] == "open", entry.expires, version)
