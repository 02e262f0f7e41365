"""The working parts of a guard: the internal interface for adapters, clients and the command."""

import hashlib
import os
import weakref
from typing import Any

from pyguard._control.blocks import Blocks
from pyguard._control.goodbye import Goodbye
from pyguard._control.publisher import Publisher
from pyguard._native.ratelimit.store import Store
from pyguard._overload.stats import overload_stats
from pyguard._rules.buckets import RuleBuckets
from pyguard._rules.compiler import build_gate
from pyguard._rules.live_registry import LiveRegistry
from pyguard._rules.pacing import pace
from pyguard._rules.report import published_checksum, settings_in_code
from pyguard._rules.stats import semaphore_stats, snapshot
from pyguard._rules.top_keys import top_keys
from pyguard._runtime.background import Background
from pyguard._state.live_config import RULES
from pyguard._state.manifest import describe_limiter
from pyguard.breaker import Breaker
from pyguard.config.guard import GuardSettings
from pyguard.config.limiter import parse_limiter
from pyguard.config.published import Table
from pyguard.config.semaphore import Settings
from pyguard.config.text import published_tables
from pyguard.limiter import Limiter
from pyguard.semaphore import Semaphore


class Parts:
    """One guard's gate, rule registry, publisher and manifest, built on its store of buckets.

    Constructing it starts no thread and writes no manifest, so the command can use it to inspect
    a running service. A service opens its own with ``_startup.open_parts``.
    """

    def __init__(self, settings: GuardSettings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.attachment = attachment = store.attachment
        fleet = "ZooKeeper" if settings.zookeeper else "Redis" if attachment.prefix else None
        if fleet:
            attachment.fleet_secret = hashlib.sha256(
                f"fingerprints:{settings.name}".encode()
            ).digest()
        self.gate = build_gate(settings, store)
        self.publisher = Publisher(settings.name, attachment, fleet)
        self.blocks = Blocks(settings, self.gate, self.publisher)
        self.registry = LiveRegistry(settings, self.gate, self.publisher)
        self.manifest = self.registry.manifest
        self.goodbye = Goodbye()
        self.semaphores: dict[str, Semaphore] = {}
        self._buckets: dict[str, RuleBuckets] = {}
        self.guard: object = None  # the public Guard, kept alive while any part is in use
        # For pickling: a unique id, the state file's directory, and servers whose login is missing.
        self.token = os.urandom(16)
        self.directory: str | None = None
        self.without_login: frozenset[str] = frozenset()
        self._background: Background | None = None
        attachment.on_config_change = self.registry.catch_up
        if attachment.enabled:
            self.registry.catch_up()

    def run_in_background(self, background: Background) -> None:
        """Have each process start these tasks at its first decision."""
        self._background = background
        # Limiters, breakers and gates hold the attachment, so this callback keeps `self` alive.
        self.attachment.on_start = self._start_background
        weakref.finalize(self, background.close).atexit = False

    def _start_background(self) -> None:
        if self._background and not self._background.start():
            self.attachment.refresh_next_time()

    def write_manifest(self) -> None:
        """Describe the guard in its state file, for the command."""
        given = {name: breaker._given for name, breaker in self.registry.breakers.items()}
        self.manifest.write(self.settings, self.attachment.prefix, given)
        self.registry.on_view = self.manifest.note_view

    def limiter(self, name: str, given: Table) -> Limiter:
        settings = parse_limiter(name, given)
        record = self.registry.record("limiter", name)
        self.manifest.note("limiters", name, describe_limiter(given))
        return Limiter(record, self.store, *settings, given, self.registry.limiter_table(name))

    def buckets(self, name: str) -> RuleBuckets:
        if name not in self._buckets:
            self.attachment.refresh()  # the rule may have been published
            self._buckets[name] = RuleBuckets(name, self.registry, self.store, self.gate.proxies)
        return self._buckets[name]

    def breaker(self, name: str, parsed: dict[str, Any]) -> Breaker:
        breaker = self.registry.breaker(name, parsed)
        self.manifest.note("breakers", name, breaker._given)
        return breaker

    def semaphore(self, name: str, given: Settings) -> Semaphore:
        if (semaphore := self.semaphores.get(name)) is None:
            registry, fleet = self.registry, getattr(self.store, "semaphores", None)
            record = registry.record("semaphore", name)
            semaphore = Semaphore(record, fleet, lambda: registry.published.semaphores.get(name))
            semaphore._adopt(self.settings.semaphores.get(name, {}))
            semaphore = self.semaphores.setdefault(name, semaphore)
            if fleet:
                fleet.start_standby()
        semaphore._adopt(given)
        self.manifest.note("semaphores", name, semaphore._given)
        return semaphore

    def publish(self, text: str | None) -> bool:
        """See ``Guard.publish``."""
        if text is None:
            return self.publisher.publish(RULES, None)
        tables = published_tables(text, self.settings.name)
        return self.publisher.publish(RULES, self.registry.prepare(tables))

    def snapshot(self) -> dict[str, Any]:
        """Return the host's counters and states, without causing any breaker transition."""
        control, has_zookeeper = self.publisher.control, self.settings.zookeeper is not None
        found: dict[str, Any] = {"name": self.settings.name}
        has_votes = self.publisher.store is not None
        found |= snapshot(self.attachment, self.registry, self.manifest, has_votes=has_votes)
        given = {name: its._given for name, its in list(self.semaphores.items())}
        found["semaphores"] = semaphore_stats(self.attachment, self.registry, given)
        found["blocks"] = self.blocks.stats()
        found |= self.store.stats()
        if has_zookeeper:
            found["zookeeper"] = {
                "connected": control.connected,
                "in_outage": control.unavailable,
                "hosts": control.hosts,
            }
        if self.settings.overload is not None or self.gate.limits_queue_age:
            found["overload"] = overload_stats(self.gate)
        return found

    def snapshot_with_keys(self) -> dict[str, Any]:
        """Also read the top keys, which only some callers show."""
        found = self.snapshot()
        return found | {"top": top_keys(self.attachment, self.registry, found["rules"])}

    def report(self) -> dict[str, Any]:
        """What a full report to the fleet says of this host."""
        control, now = self.publisher.control, self.attachment.now()
        found = {"clock": now, "resets": control.host.resets, "stats": self.snapshot_with_keys()}
        pace()
        code = settings_in_code(self.manifest, control)
        return found | {"code": code, "published": published_checksum(control)}

    def close(self) -> None:
        self.blocks.flush()
        self.goodbye.say()
        self.attachment.first_sync = None
        if self._background:
            self._background.close()
        self.store.close()
        self.attachment.close()
