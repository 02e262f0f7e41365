"""Applies the host's live config to the rule registry, and validates rules to be published."""

import logging
import os
import threading
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pyguard._control import stored_rules
from pyguard._control.publisher import Publisher
from pyguard._native.gate.gate import Gate
from pyguard._native.gate.snapshot import find_records
from pyguard._native.ratelimit.limiter import PublishedTable
from pyguard._native.shm.records import MAX_NAMES
from pyguard._rules.registry import TOO_MANY, Registry, ViewRule
from pyguard._runtime.logs import catch_errors, logger
from pyguard._state.live_config import RULES, bump_config_version, read_live_config
from pyguard._state.manifest import Manifest
from pyguard.config.errors import ConfigError, show
from pyguard.config.guard import GuardSettings
from pyguard.config.published import VIEW, Changes, Published, Table, name_of, overlay
from pyguard.config.rule import Rule, check_adaptive

_UNKNOWN = {"rules": ()}  # equal to no stored tables, so that the next are put in force


class _Targets(NamedTuple):
    """The names in a published text that this worker, or another of the host, uses for these."""

    views: frozenset[str]
    limiters: frozenset[str]


class LiveRegistry(Registry):
    def __init__(self, settings: GuardSettings, gate: Gate, publisher: Publisher) -> None:
        super().__init__(settings, gate, publisher)
        self._is_behind = self._has_followed = False
        self._following: dict[int, threading.Lock] = {}  # by process, for the sake of forks
        reading = f"guard {show(settings.name)}: reading published rules and overrides"
        self._try_to_follow = catch_errors(
            LiveRegistry._follow, reading, False, "it will be tried again"
        )
        self._tables: Mapping[str, Any] | None = None
        self._changes = Changes()  # what those tables say
        self._mentioned: Collection[str] = ()  # the names of their rules
        self._targets = _Targets(frozenset(), frozenset())  # of those changes, when last followed
        self.manifest = Manifest(publisher.control)
        self._checked_views: set[str] = set()

    def limiter_change(self, name: str) -> PublishedTable:
        is_new, cell = name not in self._limiters, super().limiter_change(name)
        if is_new:
            self._retarget(name)
        return cell

    def add_view_rule(self, rule: Rule) -> ViewRule:
        view_rule = super().add_view_rule(rule)
        if rule.name not in self._checked_views and not rule.name.startswith(VIEW):
            self._checked_views.add(rule.name)
            self._retarget(rule.name)
        return view_rule

    def _retarget(self, name: str) -> None:
        """The name proves to be a view's or a limiter's, so its table adds no rule after all."""
        if not self._gate.attachment.enabled or any(name in names for names in self._targets):
            return
        control = self._publisher.control
        with suppress(OSError):  # this may be in a request
            if (
                name in self._mentioned
                or self._publisher.applied_version != control.read_live_config()[0]
            ):
                self.catch_up()
        if name in self._mentioned and name not in self._changes.existing:
            bump_config_version(control)  # other workers may have added that rule

    def prepare(self, tables: Table) -> dict[str, Any]:
        """The stored form of a text's tables. Raises ``ConfigError``."""
        code = stored_rules.known_code(
            self._settings,
            self.manifest.read(),
            find_records(self._gate.attachment.host, "rule", ()),
            dict(self.views),
            {name: breaker._given for name, breaker in list(self.breakers.items())},
            find_records(self._gate.attachment.host, "breaker", ()),
        )
        changes = stored_rules.changes_to(code, tables)
        published = self._check(changes, self._find_targets(set(map(name_of, changes.rules))))
        return stored_rules.stored_form(changes, published, code)

    def check(self, stored: Table) -> Published:
        """What would be in force if these were stored. Raises ``ConfigError``."""
        changes = stored_rules.read_changes(stored)
        return self._check(changes, self._find_targets(set(map(name_of, changes.rules))))

    def _check(self, changes: Changes, targets: _Targets) -> Published:
        published = overlay(self._settings.rules, changes, *targets)
        check_adaptive(published.rules, has_overload=self._settings.overload is not None)
        if len(self._names(published)) > MAX_NAMES:
            raise ConfigError(TOO_MANY)
        return published

    def _find_targets(self, names: Collection[str]) -> _Targets:
        manifest = self.manifest.read() if names else {}
        return _Targets(
            frozenset(n for n in names if n in self.views or n in manifest.get("views", ())),
            frozenset(n for n in names if n in self._limiters or n in manifest.get("limiters", ())),
        )

    def catch_up(self) -> None:
        """Follow the host's orders. Threads take turns, and none waits for another."""
        self._is_behind = True
        if os.getpid() not in self._following and any(
            its.locked() for its in list(self._following.values())
        ):
            self._tables = _UNKNOWN  # the fork came half-way through some
        lock = self._following.setdefault(os.getpid(), threading.Lock())
        while self._is_behind and lock.acquire(blocking=False):
            try:
                self._is_behind = False
                if not self._try_to_follow(self):
                    self._tables = _UNKNOWN
                    self._gate.attachment.start_again()
            finally:
                lock.release()

    def _follow(self) -> bool:
        version, config = read_live_config(self._publisher.control)
        if config is None:  # a worker that starts now cannot know them, and all must agree
            guard, config = show(self._settings.name), {}
            logger().error("guard %s: published rules and overrides are damaged and lost", guard)
        tables = config[RULES].content if RULES in config else None
        if tables != self._tables or self._targets != self._find_targets(self._mentioned):
            self._tables = tables
            self._follow_rules(tables)
        self._config, self._has_followed = (version, config), True
        for breaker in [*self.breakers.values(), *self.upstreams.breakers()]:
            self._apply_live_config(breaker)
        self._publisher.applied_version = version
        return True

    def _follow_rules(self, tables: Mapping[str, Any] | None) -> None:
        guard = show(self._settings.name)
        try:
            self._changes = stored_rules.read_changes(tables or {})
            self._mentioned = set(map(name_of, self._changes.rules))
            self._targets = self._find_targets(self._mentioned)
            self._install(self._check(self._changes, self._targets))
        except ConfigError as error:  # they may suit another release of the service
            logger().error("guard %s: published rules are ignored: %s", guard, error)
        else:
            if self._is_news(tables):
                source = "the rules in the code" if tables is None else "published rules"
                logger().warning("guard %s: %s apply", guard, source)

    def _is_news(self, tables: Mapping[str, Any] | None) -> bool:
        """To each worker as it starts; and after that, to the first that follows and can log."""
        checksum = 0 if tables is None else zlib.crc32(ascii(tables).encode()) + 1
        can_log = logger().isEnabledFor(logging.WARNING)
        return (can_log and self._publisher.control.announce(checksum)) or not self._has_followed
