"""Applies the host's live config to the rule registry, and validates rules to be published.

A worker learns of a change at its next decision, which is usually in a request. Overrides apply
there, and so does a small change to the rules. A large one is compiled in a short-lived thread,
while the old rules serve.
"""

import logging
import os
import weakref
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pyguard._control import stored_rules
from pyguard._control.publisher import Publisher
from pyguard._native.gate.gate import Gate
from pyguard._native.gate.snapshot import find_records
from pyguard._native.ratelimit.limiter import PublishedTable
from pyguard._native.shm.records import MAX_NAMES
from pyguard._rules.given_keys import per_key_by_hash
from pyguard._rules.key_forms import normalizer
from pyguard._rules.pacing import pace, start_paced
from pyguard._rules.registry import TOO_MANY, Registry, ViewRule
from pyguard._runtime.background import is_uwsgi_parent, is_uwsgi_without_threads
from pyguard._runtime.logs import catch_errors, fields, logger
from pyguard._runtime.threads import unpatched
from pyguard._state.live_config import RULES, bump_config_version, read_live_config
from pyguard._state.manifest import Manifest, rules_of, running_programs
from pyguard.config.errors import ConfigError, show
from pyguard.config.guard import GuardSettings
from pyguard.config.published import (
    VIEW,
    Build,
    Changes,
    Published,
    Table,
    name_of,
    overlay,
    table_for,
)
from pyguard.config.rule import Rule, check_adaptive

# The work of a change is estimated in characters of changed tables. Unchanged rules add a little,
# as they are validated and indexed again, and so do published breaker settings and `per_key`.
_SMALL_CHANGE = 1000  # 1 to 2 ms: 10 to 20 new rules, or one among 180
_PER_RULE, _PER_BREAKER, _PER_KEY = 5, 15, 3


class _Targets(NamedTuple):
    """Which published names belong to a view rule or a limiter, in any worker of the host."""

    views: frozenset[str] = frozenset()
    limiters: frozenset[str] = frozenset()


class _Job:
    """Work that one thread does at a time. A second caller leaves it to the first to repeat."""

    def __init__(self, work: Callable[[], object], what: str, retry: Callable[[], None]) -> None:
        failed: object = True  # what the wrapped work returns if it raises
        self._work = catch_errors(work, what, failed, "it will be tried again")
        self._retry = retry
        self._is_due = False
        self._locks: dict[int, Any] = {}  # by process: a fork may copy a held lock

    def run(self) -> None:
        self._is_due = True
        # Not gevent's lock, which switches greenlets when it is busy.
        lock = self._locks.setdefault(os.getpid(), unpatched("_thread", "allocate_lock")())
        while self._is_due and lock.acquire(blocking=False):
            self._is_due, has_failed = False, True
            try:
                has_failed = bool(self._work())
            finally:
                lock.release()
                if has_failed:
                    self._retry()


class LiveRegistry(Registry):
    """A registry that installs whatever is published for the host."""

    def __init__(self, settings: GuardSettings, gate: Gate, publisher: Publisher) -> None:
        super().__init__(settings, gate, publisher)
        self.manifest = Manifest(publisher.control, partial(per_key_by_hash, gate))
        what, retry = f"guard {show(settings.name)}", gate.attachment.refresh_next_time
        self._reading = _Job(self._read, f"{what}: reading published rules and overrides", retry)
        self._compiling = _Job(self._update_rules, f"{what}: compiling published rules", retry)
        self._latest: tuple[int, Table | None, str] = (0, None, "None")  # version, tables, repr
        self._text: str | None = "None"  # the installed tables' repr; None during an install
        self._changes = Changes()  # what those tables say
        self._mentioned: Collection[str] = ()  # the names of their rules
        self._targets = _Targets()
        self._built: dict[object, tuple[Rule | None, Rule]] = {}  # see _check
        self._checked_views: set[str] = set()
        self._started_in = 0  # the last process that has applied the config at least once
        publisher.apply_now = self.catch_up_now
        _registries.add(self)

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules in force, after waiting for any that are being compiled."""
        if self._latest[0] != self._publisher.applied_version:
            self._publisher.wait_until_applied()
        return self.published.rules

    def showing_keys(self) -> set[str]:
        """The rules in force that have ``show_keys``, with those that only other workers have."""
        own, manifest = (*self.rules, *self.view_rules), self.manifest.read()
        tables = rules_of(running_programs(manifest, self._gate.attachment.host))
        changes = {name_of(table): table for table in self._changes.rules}
        found = {
            name: {**table, **(table_for(changes, name) or {})}.get("show_keys")
            for name, table in (manifest.get("views", {}) | tables).items()
        }
        found |= {rule.name: rule.show_keys for rule in own}
        return {name for name, shows in found.items() if shows}

    def limiter_table(self, name: str) -> PublishedTable:
        is_new, cell = name not in self._limiters, super().limiter_table(name)
        if is_new:
            self._retarget(name)
        return cell

    def add_view_rule(self, rule: Rule) -> ViewRule:
        view_rule = super().add_view_rule(rule)
        self._gate.attachment.refresh_next_time()  # so that the next decision flushes the manifest
        if rule.name not in self._checked_views and not rule.name.startswith(VIEW):
            self._checked_views.add(rule.name)
            self._retarget(rule.name)
        return view_rule

    def _retarget(self, name: str) -> None:
        """Give a new view rule or limiter its published table, if that was applied as a rule."""
        if not self._gate.attachment.enabled or any(name in names for names in self._targets):
            return
        publisher, control = self._publisher, self._publisher.control
        with suppress(OSError):  # this may be in a request
            is_behind = publisher.applied_version != control.read_live_config()[0]
            if is_behind or name in self._mentioned:
                self.catch_up()
        is_compiling = self._latest[0] != publisher.applied_version  # so its names are unknown
        if is_compiling or (name in self._mentioned and name not in self._changes.existing):
            self.manifest.flush()
            bump_config_version(control)  # other workers may have added that rule

    def prepare(self, tables: Table) -> dict[str, Any]:
        """Validate a text's tables, and return their stored form. Raises ``ConfigError``."""
        code = stored_rules.known_code(
            self._settings,
            self.manifest.read(),
            find_records(self._gate.attachment.host, "rule", ()),
            dict(self.views),
            {name: breaker._given for name, breaker in list(self.breakers.items())},
            find_records(self._gate.attachment.host, "breaker", ()),
        )
        changes = stored_rules.changes_to(code, tables)
        published = self._check(changes, self._find_targets(set(map(name_of, changes.rules))), {})
        return stored_rules.stored_form(changes, published, code)

    def check(self, stored: Table) -> Published:
        """What would be in force if these tables were stored. Raises ``ConfigError``."""
        changes = stored_rules.read_changes(stored)
        return self._check(changes, self._find_targets(set(map(name_of, changes.rules))), {})

    def _check(self, changes: Changes, targets: _Targets, built: dict[Any, Any]) -> Published:
        """Parse and validate the changes, reusing the installed rules whose tables are the same.

        ``built`` receives each rule, with its base in the code, whose id must stay in use.
        """
        installed = self._built

        def memoize(build: Build) -> Build:
            def build_once(base: Rule | None, table: Table) -> Rule:
                key = build, id(base), repr(table)  # the text, since 0 == False
                if key not in built:
                    pace()
                    built[key] = installed.get(key) or (base, build(base, table))
                rule: Rule = built[key][1]
                return rule

            return build_once

        published = overlay(self._settings.rules, changes, *targets, memoize)
        pace()
        check_adaptive(published.rules, has_overload=self._settings.overload is not None)
        if len(self._names(published)) > MAX_NAMES:
            raise ConfigError(TOO_MANY)
        return published

    def _find_targets(self, names: Collection[str]) -> _Targets:
        manifest = self.manifest.read() if names else {}
        return _Targets(
            frozenset({*self.views, *manifest.get("views", ())}).intersection(names),
            frozenset({*self._limiters, *manifest.get("limiters", ())}).intersection(names),
        )

    def catch_up(self) -> None:
        """Apply the live config before a decision, leaving a large change to a thread."""
        self._reading.run()
        if self._needs_thread():
            with suppress(Exception):  # if no thread can be started, the caller does the work
                return start_paced(self._compiling.run)
        return self._compiling.run()

    def catch_up_now(self) -> None:
        """Apply the live config in this thread, unless another is already doing so."""
        if self._gate.attachment.enabled:
            self._reading.run()
            self._compiling.run()

    def _needs_thread(self) -> bool:
        old, (_, tables, new) = self._text, self._latest
        if old == new or tables is None:  # a reset between tests must withdraw the rules at once
            return False
        is_starting = self._started_in != os.getpid() or self._gate.attachment.first_sync
        if is_starting or is_uwsgi_parent() or is_uwsgi_without_threads():
            return False
        if old is None:
            return True
        in_force = len(self.published.rules) + len(self.published.views)
        size = _PER_RULE * max(in_force, len(self._mentioned))  # more, if the old were ignored
        size += sum(_PER_KEY * len(rule._parsed.per_key) for rule in self.in_code)
        size += _PER_BREAKER * len(self.published.breakers)
        return size > _SMALL_CHANGE or size + stored_rules.size_of_change(old, new) > _SMALL_CHANGE

    def _read(self) -> None:
        """Apply the overrides, and note the published rules' version, tables and text."""
        self.manifest.flush()
        version, config = read_live_config(self._publisher.control)
        if config is None:  # a new worker could not read it either, and all workers must agree
            guard, config = self._settings.name, {}
            message = "guard %s: published rules and overrides are damaged and lost"
            logger().error(message, show(guard), extra=fields("live_config.damaged", guard=guard))
        self._config = version, config
        self._update_breakers()
        tables = config[RULES].content if RULES in config else None
        _, old, text = self._latest
        if tables != old and "cookie" in (text := ascii(tables)).lower():
            # Import its parser here. A child forked while a thread imports it would hang.
            normalizer("cookie")
        self._latest = version, tables, text

    def _update_rules(self) -> None:
        version, tables, text = self._latest
        if text != self._text or self._targets != self._find_targets(self._mentioned):
            self._text = None  # so that a failure or a fork half-way leads to another install
            self._install_tables(tables, text)
            self._text = text
        self._publisher.applied_version, self._started_in = version, os.getpid()

    def _install_tables(self, tables: Table | None, text: str) -> None:
        guard, built = show(self._settings.name), dict[object, tuple[Rule | None, Rule]]()
        try:
            self._changes = stored_rules.read_changes(tables or {})
            self._mentioned = set(map(name_of, self._changes.rules))
            self._targets = self._find_targets(self._mentioned)
            self._install(self._check(self._changes, self._targets, built))
        except ConfigError as error:  # they may suit another release of the service
            extra = fields("rules.ignored", guard=self._settings.name, error=str(error))
            logger().error("guard %s: published rules are ignored: %s", guard, error, extra=extra)
            return
        self._built = built
        # Each worker logs this as it starts. Afterwards, only the first that can log does.
        checksum = 0 if tables is None else zlib.crc32(text.encode()) + 1
        can_log = logger().isEnabledFor(logging.WARNING)
        if (can_log and self._publisher.control.announce(checksum)) or not self._started_in:
            source = "the rules in the code" if tables is None else "published rules"
            event = "rules.withdrawn" if tables is None else "rules.published"
            extra = fields(event, guard=self._settings.name)
            logger().warning("guard %s: %s apply", guard, source, extra=extra)


def _catch_up_after_fork() -> None:
    """A preloading server's parent may be behind, and the worker's first request must not pay."""
    for registry in list(_registries):
        registry.catch_up_now()


_registries: weakref.WeakSet[LiveRegistry] = weakref.WeakSet()
os.register_at_fork(after_in_child=_catch_up_after_fork)
