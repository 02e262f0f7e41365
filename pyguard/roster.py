"""A guard's rules, limiters and breakers in this process, kept in step with the host's orders."""

import _thread
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from pyguard._native.gate import Gate, RuleSet
from pyguard._native.governor import Governor
from pyguard._native.records import MAX_NAMES, Record
from pyguard._native.rule import CompiledRule
from pyguard.breaker import Breaker
from pyguard.compiler import compile_rule
from pyguard.config.errors import ConfigError, show
from pyguard.config.guard import GuardSettings
from pyguard.config.published import VIEW, Published, outline, overlay, replaced
from pyguard.config.rule import Rule, check_adaptive, check_names_differ
from pyguard.logs import logger
from pyguard.orders import OVERRIDE, RULES, Orders, read_orders
from pyguard.steering import Steering

_TOO_MANY = f"a guard has at most {MAX_NAMES:,} rules, limiters and breakers"


class Seat:
    """A view's rule in one guard. ``rules`` is what is in force: it, or what was published."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.rules = RuleSet(())


class Roster:
    def __init__(self, settings: GuardSettings, gate: Gate, steering: Steering) -> None:
        self._settings = settings
        self._gate = gate
        self._steering = steering
        self._records: dict[tuple[str, str], Record] = {}
        self._governors: dict[str, Governor] = {}
        self._in_code: set[tuple[str, str]] = set()
        self._followed: tuple[int, Orders] = (0, {})  # with their version
        self._is_behind = self._has_followed = False
        self._following: dict[int, _thread.LockType] = {}  # by process, for the sake of forks
        self._tables: Mapping[str, Any] | None = None
        self._published = Published(settings.rules, {})
        self._views: dict[str, Rule] = {}  # the first of each name
        self.on_view: Callable[[Rule], object] = lambda rule: None
        self._seats: set[weakref.ref[Seat]] = set()
        self.breakers: dict[str, Breaker] = {}
        for name, given in settings.breakers.items():
            self.breaker(name, given)
        for rule in settings.rules:
            if rule.name.startswith(VIEW):
                rule._fail("name", f'"{VIEW}" begins the names of the limits of views')
            self.record("rule", rule.name)
            if rule._parsed.breaker is not None:
                self.breaker(rule.name, rule._parsed.breaker)
        self._install(self._published)

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self._published.rules

    def record(self, kind: str, name: str) -> Record:
        """For a name that the code gives, which is kept whatever is published."""
        if (kind, name) not in self._records and len(self._records) >= MAX_NAMES:
            raise ConfigError(f"{kind} {show(name)}: {_TOO_MANY}; tell clients apart by key")
        return self._keep(kind, name)

    def _keep(self, kind: str, name: str) -> Record:
        if (kind, name) not in self._in_code:
            self._in_code.add((kind, name))
            self._record(kind, name).show_to_all()
        return self._record(kind, name)

    def breaker(self, name: str, given: dict[str, Any]) -> Breaker:
        self.record("breaker", name)
        breaker = self._breaker(name)
        breaker._adopt(given)
        return breaker

    def check_view(self, rule: Rule) -> None:
        """Raises ``ConfigError`` if a view's rule does not go with the others."""
        check_adaptive([rule], has_overload=self._settings.overload is not None)
        check_names_differ([*self._settings.rules, rule])
        if outline(self._views.get(rule.name, rule)) != outline(rule):
            rule._fail("name", "another view has it with other settings; to share, give the same")
        self.record("rule", rule.name)
        if rule.name not in self._views and rule._parsed.breaker is not None:
            self.breaker(rule.name, rule._parsed.breaker)
        self._views.setdefault(rule.name, rule)

    def seat(self, rule: Rule) -> Seat:
        """Put a view's rule in force, even one that ``check_view`` has found fault with."""
        self._keep("rule", rule.name)
        if rule._parsed.breaker is not None:
            self._keep("breaker", rule.name)
        self.on_view(self._views.setdefault(rule.name, rule))
        seat = Seat(rule)
        self._seats.add(weakref.ref(seat, self._seats.discard))
        self._fill(seat)
        if any(table.get("name") == rule.name for table in (self._tables or {}).get("rules", ())):
            self._tables = {}  # they read differently, now that the name is known to be a view's
            self.catch_up()
        return seat

    @property
    def view_rules(self) -> list[Rule]:
        """Those in force, of the views that this worker has met."""
        tables, views = self._published.views, list(self._views.items())
        return [replaced(rule, tables[name]) if name in tables else rule for name, rule in views]

    def has_adaptive_rules(self) -> bool:
        self._gate.attachment.heed()
        return any(rule.adaptive for rule in (*self.rules, *self.view_rules))

    def auto_limits(self) -> dict[str, dict[str, Any]]:
        """By rule. They are this worker's own."""
        for governor in list(self._governors.values()):
            governor.heed(self._gate.attachment.host.resets)
        return {
            name: {"limit": its.limit or None, "in_flight": its.in_flight, "baseline": its.baseline}
            for name, its in list(self._governors.items())
        }

    def names(self, kind: str) -> list[str]:
        """Each has a place in host memory."""
        records = [record for (its, _), record in list(self._records.items()) if its == kind]
        for record in records:
            record.hold()
        return [record.name for record in records]

    def breaker_settings(self, name: str, elsewhere: dict[str, Any]) -> dict[str, Any]:
        """Those published; else those given in this worker; else those given in another."""
        own = self.breakers.get(name)
        return self._published.breakers.get(name, (own and own._given) or elsewhere)

    def check(self, tables: Mapping[str, Any]) -> Published:
        """What would be in force if these were published. Raises ``ConfigError``."""
        published = overlay(self._settings.rules, tables, dict(self._views))
        check_adaptive(self._all_rules(published), has_overload=self._settings.overload is not None)
        if len(self._names(published)) > MAX_NAMES:
            raise ConfigError(_TOO_MANY)
        return published

    def catch_up(self) -> None:
        """Follow the host's orders. Threads take turns, and none waits for another."""
        self._is_behind = True
        if os.getpid() not in self._following and any(
            its.locked() for its in list(self._following.values())
        ):
            self._tables = {"rules": ()}  # like no others: the fork came half-way through some
        lock = self._following.setdefault(os.getpid(), _thread.allocate_lock())
        while self._is_behind and lock.acquire(blocking=False):
            try:
                self._is_behind = False
                self._follow(*read_orders(self._steering.board))
            except OSError as error:
                logger().error("guard %s: cannot read orders: %s", show(self._settings.name), error)
            finally:
                lock.release()

    def look_at_breakers(self) -> None:
        """Make the transitions that are due, so that ``on_change`` hears without any traffic."""
        self._gate.attachment.heed()
        for breaker in list(self.breakers.values()):
            _ = breaker.state

    def _follow(self, version: int, orders: Orders | None) -> None:
        if orders is None:  # a worker that starts now cannot know them, and all must agree
            guard, orders = show(self._settings.name), {}
            logger().error("guard %s: published rules and overrides are damaged and lost", guard)
        tables = orders[RULES].content if RULES in orders else None
        if tables != self._tables:
            self._tables = tables
            self._follow_rules(tables)
        self._followed, self._has_followed = (version, orders), True
        for breaker in list(self.breakers.values()):
            self._steer(breaker)
        self._steering.followed = version

    def _follow_rules(self, tables: Mapping[str, Any] | None) -> None:
        guard = show(self._settings.name)
        try:
            self._install(self.check(tables or {}))
        except ConfigError as error:  # they may suit another release of the service
            logger().error("guard %s: published rules are ignored: %s", guard, error)
        else:
            if self._is_news(tables):
                source = "the rules in the code" if tables is None else "published rules"
                logger().warning("guard %s: %s apply", guard, source)

    def _is_news(self, tables: Mapping[str, Any] | None) -> bool:
        """To each worker as it starts; and after that, to the first that follows and can log."""
        import logging
        import zlib

        checksum = 0 if tables is None else zlib.crc32(ascii(tables).encode()) + 1
        can_log = logger().isEnabledFor(logging.WARNING)
        return (can_log and self._steering.board.announce(checksum)) or not self._has_followed

    def _all_rules(self, published: Published) -> list[Rule]:
        tables = published.views.items()
        return [*published.rules, *(replaced(self._views.get(n), table) for n, table in tables)]

    def _names(self, published: Published) -> set[tuple[str, str]]:
        rules = self._all_rules(published)
        routes = [rule for rule in rules if rule._parsed.breaker is not None]
        return (
            self._in_code
            | {("rule", rule.name) for rule in rules}
            | {("breaker", rule.name) for rule in routes}
        )

    def _install(self, published: Published) -> None:
        self._published = published
        self._gate.install([self._compile(rule) for rule in published.rules])
        for reference in self._seats.copy():
            if seat := reference():
                self._fill(seat)
        for kind, name in set(self._records) - self._names(published):
            del self._records[kind, name]
            if kind == "breaker":
                del self.breakers[name]
            elif kind == "rule":
                self._governors.pop(name, None)

    def _compile(self, rule: Rule) -> CompiledRule:
        breaker = None if rule._parsed.breaker is None else self._breaker(rule.name)
        return compile_rule(rule, self._record("rule", rule.name), breaker, self._governor(rule))

    def _governor(self, rule: Rule) -> Governor | None:
        """It is kept by name, so that what it has learnt survives new rules."""
        if rule.concurrency != "auto":
            self._governors.pop(rule.name, None)
            return None
        governor = self._governors.setdefault(rule.name, Governor(self._record("rule", rule.name)))
        overload = self._settings.overload
        governor.max_wait = rule._parsed.max_wait or (overload._parsed if overload else 0)
        return governor

    def _fill(self, seat: Seat) -> None:
        published = None
        while published is not self._published:  # another thread may install others meanwhile
            published = self._published
            table = published.views.get(seat.rule.name)
            rule = replaced(seat.rule, table) if table else seat.rule
            seat.rules = RuleSet([self._compile(rule)])

    def _record(self, kind: str, name: str) -> Record:
        if (kind, name) not in self._records:
            self._records[kind, name] = Record(self._gate.attachment, kind, name)
        return self._records[kind, name]

    def _breaker(self, name: str) -> Breaker:
        if name not in self.breakers:
            breaker = Breaker(self._record("breaker", name), self._steering.force)
            self._steer(self.breakers.setdefault(name, breaker))
        return self.breakers[name]

    def _steer(self, breaker: Breaker) -> None:
        followed = None
        while followed is not self._followed:  # another thread may follow new orders meanwhile
            version, orders = followed = self._followed
            breaker._publish(self._published.breakers.get(breaker.name))
            order = orders.get(OVERRIDE + breaker.name)
            if order is None or order.content is None:
                breaker._override(False, 0, version)
            else:
                breaker._override(order.content["state"] == "open", order.expires, version)
