"""Finds a running guard, and attaches to its state file as a read-only guard."""

import os
from contextlib import closing, suppress
from typing import Any, NamedTuple

from click import ClickException

from pyguard._native.gate.snapshot import find_records
from pyguard._native.ratelimit.store import Store
from pyguard._native.redis.fleet_store import FleetStore
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Attachment, Host
from pyguard._parts import Parts
from pyguard._state.directory import default_directory, file_name, given_directory
from pyguard._state.manifest import Manifest, rules_of, running_programs, with_placeholders
from pyguard._state.read_only import deleted_state_files, open_read_only, state_files
from pyguard.config import values
from pyguard.config.environment import DEFAULTS
from pyguard.config.errors import ConfigError, read, show, suggest
from pyguard.config.limiter import change_limiter, limiter_in_force
from pyguard.config.published import Published, Table, rule_from
from pyguard.config.rule import Rule
from pyguard.guard import parse_guard


class ReadOnlyGuard(Parts):
    """A running guard, rebuilt from its manifest. It serves no request and is never elected."""

    def __init__(self, host: Host, description: dict[str, Any]) -> None:
        self.name: str = description["name"]
        self.description = description
        settings = parse_guard(self.name, **DEFAULTS | with_placeholders(description["arguments"]))
        # Only whether there is one matters: changes reach it through the elected worker.
        settings = settings._replace(zookeeper=description["zookeeper"] or None)
        attachment, prefix = Attachment(host, None, True), description["prefix"]
        # A bare FleetStore hashes keys as the workers do, and never calls Redis.
        store = Store(attachment) if prefix is None else FleetStore(attachment, 0, prefix.encode())
        super().__init__(settings, store)
        known = find_records(host, "rule", ())
        for name, table in description.get("views", {}).items():
            if name in known and name not in {rule.name for rule in settings.rules}:
                self.registry.add_view_rule(rule_from(with_placeholders(table)))

    @property
    def all_rules(self) -> list[Rule]:
        return [*self.registry.rules, *self.registry.view_rules]

    @property
    def published(self) -> Published:
        """What is in force, after waiting for any rules that are being compiled."""
        self.publisher.wait_until_applied()
        return self.registry.published

    @property
    def limiters(self) -> dict[str, Table]:
        return self.limiters_under(self.registry.published)

    def limiters_under(self, published: Published) -> dict[str, Table]:
        """Each limiter's table in the manifest, or a copy with a valid published change."""
        found = dict(self.description.get("limiters", {}))
        for name in found.keys() & published.limiters.keys():
            with suppress(ConfigError):
                change_limiter(name, found[name], published.limiters[name])
                found[name] = limiter_in_force(found[name], published.limiters[name])
        return found

    def find(self, name: str, *kinds: str) -> str:
        """The first of ``kinds`` that has this name. Raises ``ClickException`` if none has."""
        known = {
            kind: find_records(self.attachment.host, kind, self.registry.names(kind))
            for kind in kinds
        }
        for kind, names in known.items():
            if name in names:
                return kind
        choices = [each for names in known.values() for each in names][:50]
        advice = f"; {suggest(name, choices)}" if choices else ""
        what = " or ".join(kinds)
        raise ClickException(f"guard {show(self.name)} has no {what} {show(name)}{advice}")


def _read_only_guard(host: Host, manifest: dict[str, Any]) -> ReadOnlyGuard:
    """Rebuild the newest running program that has rules, and add the other programs' rules."""
    programs = running_programs(manifest, host) or [manifest]
    manifest = manifest | next((its for its in programs if its["arguments"]["rules"]), programs[0])
    # Under another prefix, a program's buckets are in another store.
    rules = rules_of(its for its in programs if its["prefix"] == manifest["prefix"])
    arguments = manifest["arguments"] | {"rules": list(rules.values())}
    with suppress(ConfigError):  # they may be too many for one guard, or not go together
        return ReadOnlyGuard(host, manifest | {"arguments": arguments})
    return ReadOnlyGuard(host, manifest)


class NotRunning(ClickException):
    """No worker of the guard is on this machine."""


class _Found(NamedTuple):
    host: Host
    manifest: dict[str, Any]
    is_running: bool


class Target(NamedTuple):
    """Which guard the operator means."""

    name: str | None = None
    state_dir: str | None = None
    stopped: bool = False

    def attach(self) -> closing[ReadOnlyGuard]:
        read("option", "--guard", self.name, values.optional(values.name))
        directory = os.path.expanduser(given_directory(self.state_dir)) or default_directory()
        found, problems = self._look_in(directory)
        running = [each for each in found if each.is_running]
        running = running or self._look_in(directory, deleted=True)[0]
        chosen = running or (found if self.stopped else [])
        if len(chosen) == 1:
            return closing(_read_only_guard(chosen[0].host, chosen[0].manifest))
        names = ", ".join(show(each.manifest["name"]) for each in chosen or found)
        if chosen:
            raise ClickException(f"there are several guards: {names}; choose one with --guard")
        if found:
            raise NotRunning(f"no worker of {names} is running; --stopped uses its last state")
        if problems:
            raise ClickException(problems[0])
        which = "no guard" if self.name is None else f"no guard {show(self.name)}"
        others = self._replace(name=None)._look_in(directory)[0] if self.name else []
        advice = "run this as the service's user, or give its --state-dir"
        if self.name and others:
            advice = suggest(self.name, [each.manifest["name"] for each in others])
        raise NotRunning(f"{which} is running in {directory}; {advice}")

    def _look_in(self, directory: str, *, deleted: bool = False) -> tuple[list[_Found], list[str]]:
        found, problems, paths = [], [], []
        with suppress(FileNotFoundError):
            paths = (deleted_state_files if deleted else state_files)(directory)
        # Match any layout version, so that another release's file gets its own error.
        stem = "" if self.name is None else file_name(self.name).rsplit(".", 2)[0]
        for path in paths:
            if not os.path.basename(path).startswith(stem):
                continue
            try:
                host, is_running = open_read_only(path, is_deleted=deleted)
            except OSError as error:
                problems.append(f"cannot use {path}: {error.strerror}")
                continue
            if "name" in (manifest := Manifest(ControlBlock(host)).read()):
                found.append(_Found(host, manifest, is_running))
            else:
                problems.append(f"{path} does not describe its guard; restart a worker")
        return found, problems
