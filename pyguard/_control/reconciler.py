"""Reconciles the fleet's store with host memory: votes and live config, in both directions."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pyguard._control import merge
from pyguard._control.block_sync import BlockSync
from pyguard._control.entries import BLOCKS, KINDS, split
from pyguard._control.merge import Loss, Origin, Plan, Record, View
from pyguard._control.problem_log import ProblemLog
from pyguard._control.store import Content, ControlStore, Snapshot, Stored, Write
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Attachment
from pyguard._state.live_config import (
    RULES,
    ConfigEntry,
    LiveConfig,
    expiry,
    live_entries,
    update_live_config,
)
from pyguard.config.durations import DAY
from pyguard.config.errors import ConfigError, show

_LONGEST_AWAY = DAY  # a host that was away for longer may have entries withdrawn long ago
_ROUNDS = 4  # of reading and writing in one pass, since a write may lose a race


class Source(NamedTuple):
    """Where a host's live config came from. It is in host memory, for the next elected worker."""

    fleet: int  # the store's; 0 before the first contact
    root: int
    revision: int
    synced_at: int  # on the host's clock
    lost_at: int = 0  # used only by release 0.1


class Reconciler:
    def __init__(
        self,
        name: str,
        store: ControlStore,
        attachment: Attachment,
        check_rules: Callable[[Mapping[str, Any]], object],
        pace: Callable[[], object] = lambda: None,
    ) -> None:
        self._store = store
        self._attachment = attachment
        self._control = ControlBlock(attachment.host)
        self._check_rules = check_rules
        self._blocks = BlockSync(name, store, attachment, pace)
        self._is_voting = False  # as of the last pass
        self._hosts, self._fewer_since = 1, math.inf
        self._vote_log, self._log = ProblemLog(name), ProblemLog(name)
        self._parsed: dict[tuple[str, bytes], dict[str, Any] | str] = {}  # content, or its problem
        # For changes that the state file calls unsent: what was tried, and what was stored.
        self._attempts: dict[str, list[Content]] = {}
        self._sent: dict[str, tuple[ConfigEntry, ConfigEntry]] = {}
        # A snapshot and a version of the state file's config that needed no write.
        self._settled: tuple[Snapshot | None, int] = None, 0

    @property
    def is_closed(self) -> bool:
        return self._attachment.closed

    def needs_store(self) -> bool:
        """Whether this host votes, has a change to send, or has a breaker that is forced open.

        A consumer that pauses while its breaker is open makes no call that would wake the host.
        """
        now = self._attachment.now()
        if self._is_voting or self._blocks.has_unsent():
            return True
        return any(
            entry.unsent_since is not None
            or (entry.is_in_force(now) and (entry.content or {}).get("state") == "open")
            for entry in live_entries(self._control).values()
        )

    def has_entries(self) -> bool:
        """Whether any entry is in force, which the host would write back after a loss."""
        now, config = self._attachment.now(), live_entries(self._control)
        return any(its.is_in_force(now) for its in config.values()) or self._blocks.has_blocks()

    def exchange_votes(self) -> None:
        breakers, now = self._control.breakers(), self._attachment.now()
        own = [name for name, place in breakers.items() if self._control.is_voting(place, now)]
        self._is_voting = bool(own)
        votes = self._store.exchange_votes(own)
        self._control.report_hosts(self._believed(votes.hosts))
        for name, place in breakers.items():
            self._control.report_votes(place, votes.others.get(name, 0))
        for problem in votes.problems:
            self._vote_log.add(problem)
        self._vote_log.end_pass()

    def _believed(self, hosts: int) -> int:
        """A lower count must last, or the first voters to rejoin would be a quorum."""
        self._fewer_since = min(self._fewer_since, now := time.monotonic())
        if hosts >= self._hosts or now - self._fewer_since > self._store.rejoin_seconds:
            self._hosts, self._fewer_since = hosts, math.inf
        return self._hosts

    def exchange_config(self) -> None:
        """Send this host's changes, and apply the fleet's."""
        snapshot, source = self._store.read(), Source(*self._control.source)
        version = self._control.read_live_config()[0]
        is_settled = snapshot is self._settled[0] and version == self._settled[1]
        self._blocks.begin(self._origin(source))
        if is_settled and source.fleet == self._store.fleet:
            self._note(snapshot)
        else:
            self._settled = self._settle(snapshot, source), version
            self._log.end_pass()
        self._attachment.refresh()  # apply the config before the host counts as connected
        self._blocks.exchange(self._settled[0] or self._store.read())

    def _settle(self, snapshot: Snapshot, source: Source) -> Snapshot | None:
        """Apply and write until both sides agree. Returns the last snapshot, if they do."""
        is_lost = (
            self._is_recent(source) and source.root and merge.is_lost(source.root, snapshot.root)
        )
        if is_lost:
            message = f"{self._store.name} has lost its data; hosts write back their live config"
            self._log.add(message, source.root, logging.WARNING)
        refused = set[str]()
        for _ in range(_ROUNDS):
            plan, is_applied = self._apply(snapshot)
            if plan.to_forget:
                self._store.forget(plan.to_forget)
            if not (writes := [each for each in plan.writes if each.subject not in refused]):
                if is_lost and not refused:
                    self._store.mark_restored(source.root, source.revision)
                return snapshot if is_applied and not refused else None
            refused |= self._write(writes, plan.config, snapshot.root)
            snapshot = self._store.read()
        return None

    def _is_recent(self, source: Source) -> bool:
        away = self._attachment.now() - source.synced_at
        return source.fleet == self._store.fleet and away <= _LONGEST_AWAY

    def _origin(self, source: Source) -> Origin:
        is_same_fleet = source.fleet == self._store.fleet
        return Origin(is_same_fleet, self._is_recent(source), source.revision * is_same_fleet)

    def _note(self, snapshot: Snapshot) -> None:
        now = self._attachment.now()
        self._control.source = Source(self._store.fleet, snapshot.root or 0, snapshot.revision, now)

    def _apply(self, snapshot: Snapshot) -> tuple[Plan, bool]:
        """Merge a snapshot into the state file. False if that is full, until a later pass."""
        source, plans = Source(*self._control.source), list[Plan]()
        records, now = self._records(snapshot), self._attachment.now()
        view = View(
            snapshot.root, records, time.time(), now, self._is_recent(source), self._attempts
        )

        def change(config: LiveConfig) -> LiveConfig:
            plans.append(merge.merge(self._starting_from(config, source), view))
            return plans[-1].config

        try:
            update_live_config(self._control, change)
        except ConfigError as error:
            self._log.add(f"this host cannot apply {self._store.name}'s changes yet: {error}")
            return plans[-1], False
        self._note(snapshot)
        self._sent.clear()
        for subject in list(self._attempts):
            if plans[-1].config.get(subject, ConfigEntry(None)).unsent_since is None:
                del self._attempts[subject]
        self._report(plans[-1])
        return plans[-1], True

    def _starting_from(self, config: LiveConfig, source: Source) -> LiveConfig:
        """Mark the entries that have been sent, and those that did not come from this store."""
        found = merge.carried_over(config, self._origin(source), self._store.keeps_local_entries)
        sent = self._sent.items()
        return found | {subject: new for subject, (old, new) in sent if config.get(subject) == old}

    def _report(self, plan: Plan) -> None:
        store = self._store.name
        for subject, loss in plan.losses.items():
            if loss is Loss.SUPERSEDED:
                what = f"this host's change to {show(subject)} is superseded by a later one"
                self._log.add(f"{what} in {store}", level=logging.WARNING)
            else:
                why = f"{store} has lost it, and this host has been disconnected for over a day"
                self._log.add(f"no longer in force: {show(subject)}; {why}")
        for subject, entry in plan.config.items():
            if entry.is_local:
                what = f"{show(subject)} applies on this host only; set it again"
                self._log.add(f"{what} to share it through {store}", level=logging.WARNING)

    def _write(self, writes: Sequence[Write], config: LiveConfig, root: int | None) -> set[str]:
        """Returns the subjects that the store refuses to change."""
        unsent = {each: its for each, its in config.items() if its.unsent_since is not None}
        for subject in unsent.keys() & {each.subject for each in writes}:
            if unsent[subject].content not in (tried := self._attempts.setdefault(subject, [])):
                tried.append(unsent[subject].content)
        written = self._store.write(writes)
        for subject, version in written.versions.items():
            if entry := unsent.get(subject):
                self._sent[subject] = entry, merge.as_sent(entry, version, root)
        for message in written.refusals.values():
            self._log.add(message)
        return set(written.refusals)

    def _records(self, snapshot: Snapshot) -> dict[str, Record]:
        """Parse the entries, up to the most of each kind. A later release's kinds are left out."""
        for problem in snapshot.problems:
            self._log.add(problem)
        before, self._parsed = self._parsed, {}
        records, taken, now = {}, Counter[str](), self._attachment.now()
        for subject, stored in sorted(snapshot.entries.items()):
            if (kind := split(subject)[0]) not in KINDS or kind == BLOCKS:
                continue
            content = self._content(subject, stored, before)
            if isinstance(content, str):
                self._log.add(f"{self._store.place_of(subject)} is ignored: {content}", stored.data)
                records[subject] = Record(stored.version, None, is_junk=True)
            elif content is None:
                records[subject] = Record(stored.version, None)
            elif taken[kind] < KINDS[kind].most:
                taken[kind] += 1
                records[subject] = Record(
                    stored.version, content, expiry(content.get("until"), now)
                )
        return records

    def _content(self, subject: str, stored: Stored, before: Mapping[Any, Any]) -> Content | str:
        if stored.problem or stored.data is None:
            return stored.problem
        key = subject, stored.data
        if key in before:
            self._parsed[key] = before[key]
            return self._parsed[key]
        try:
            self._parsed[key] = content = KINDS[split(subject)[0]].parse(stored.data)
            if subject == RULES:
                self._check_rules(content)
        except ReferenceError:
            raise
        except Exception as error:
            self._parsed[key] = str(error)
        return self._parsed[key]
