"""Reconciles the host's table of blocks with the fleet's store, one page at a time.

merge.py decides about each range, as it does about any other entry. Only the pages that have
changed on either side are looked at, so a change costs the same however many blocks there are.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from pyguard._control import merge
from pyguard._control.block_pages import PAGE_SUBJECTS, has_ended, page_with, read_page, subject_of
from pyguard._control.merge import Loss, Origin, Plan, Record, View
from pyguard._control.problem_log import ProblemLog
from pyguard._control.store import Content, ControlStore, Snapshot, Stored, Write
from pyguard._native.gate.blocks import Blocklist
from pyguard._native.shm.host import Attachment
from pyguard._state.blocks import Change, pack, records_in, unpack, update_blocks
from pyguard._state.live_config import FOR_EVER
from pyguard.config.errors import ConfigError

_ROUNDS = 4  # of reading and writing in one pass, since a write may lose a race


class _Outgoing(NamedTuple):
    """A page to write, and the host's unsent records that are in it."""

    page: Write
    unsent: list[tuple[Write, bytes]]


class BlockSync:
    """``pace`` is called between steps, to let requests have the GIL."""

    def __init__(
        self, name: str, store: ControlStore, attachment: Attachment, pace: Callable[[], object]
    ) -> None:
        self._store = store
        self._attachment = attachment
        self._list = Blocklist(attachment.host)
        self._pace = pace
        self._log = ProblemLog(name)
        self._problems: dict[int, list[tuple[str, int]]] = {}  # by page: messages and levels
        self._attempts: dict[str, list[Content]] = {}  # for unsent changes: what was tried
        # By page: the root, the store's page and the host's, when they last needed no write.
        self._settled: dict[int, tuple[int | None, Stored | None, bytes]] = {}
        self._origin: Origin | None = None
        self._revision = 0  # of the last snapshot that was applied

    def has_unsent(self) -> bool:
        return self._list.read()[1].has_unsent()

    def has_blocks(self) -> bool:
        return self._list.read()[1].count(self._attachment.now()) > 0

    def begin(self, origin: Origin) -> None:
        """Note where the host's blocks came from. That holds until a snapshot has been applied."""
        earlier = self._origin or origin
        self._origin = earlier._replace(is_recent=earlier.is_recent and origin.is_recent)

    def exchange(self, snapshot: Snapshot) -> None:
        refused = set[str]()
        for _ in range(_ROUNDS):
            outgoing = [its for its in self._apply(snapshot) if its.page.subject not in refused]
            if not outgoing:
                break
            refused |= self._write(outgoing, snapshot.root)
            snapshot = self._store.read()
        for problems in self._problems.values():
            for message, level in problems:
                self._log.add(message, level=level)
        self._log.end_pass()

    def _apply(self, snapshot: Snapshot) -> list[_Outgoing]:
        """Merge the pages that have changed into the state file, and return those to write."""
        changes, outgoing, settled = list[Change](), list[_Outgoing](), {}
        for page, own in enumerate(self._list.read()[1].pages()):
            stored = snapshot.entries.get(PAGE_SUBJECTS[page])
            if self._settled.get(page) == (snapshot.root, stored, own):
                continue
            self._settled.pop(page, None)
            self._problems.pop(page, None)
            if stored or own:
                its_changes, own, write = self._merge(page, own, stored, snapshot.root)
                changes += its_changes
                if write:
                    outgoing.append(write)
                    continue
            settled[page] = snapshot.root, stored, own
        if self._change(changes):
            self._settled |= settled
            self._origin, self._revision = None, snapshot.revision
        return outgoing  # even with no room: unsent changes may be what fills the table

    def _merge(
        self, page: int, own: bytes, stored: Stored | None, root: int | None
    ) -> tuple[list[Change], bytes, _Outgoing | None]:
        """Return the changes to the host's page, that page after them, and what to write."""
        wall, now, origin = (
            time.time(),
            self._attachment.now(),
            self._origin or Origin(revision=self._revision),
        )
        config, olds, ranges = {}, {}, {}
        self._pace()
        for record in records_in(own):
            packed, entry = unpack(record)
            if entry.unsent_since is None and has_ended(entry.content, wall):
                entry = entry._replace(content=None, expires=FOR_EVER)
            subject = subject_of(packed)
            config[subject], olds[subject], ranges[subject] = entry, record, packed
        config = merge.carried_over(config, origin, self._store.keeps_local_entries)
        self._pace()
        try:
            records, theirs = read_page(page, stored, wall, now)
            ranges |= theirs
        except ValueError as error:  # the last good content stays, and the next write restores it
            place = self._store.place_of(PAGE_SUBJECTS[page])
            self._problems[page] = [(f"{place} is ignored: {error}", logging.ERROR)]
            records = {
                subject: Record(merge.version_of(its), its.content, its.expires)
                for subject, its in config.items()
                if its.tree
            }
        self._pace()
        plan = merge.merge(config, View(root, records, wall, now, origin.is_recent, self._attempts))
        self._report(page, plan)
        self._pace()
        news = {subject: pack(ranges[subject], its) for subject, its in plan.config.items()}
        changes = [
            (packed, olds.get(subject), news.get(subject))
            for subject, packed in ranges.items()
            if olds.get(subject) != news.get(subject)
        ]
        unsent = {subject for subject, its in plan.config.items() if its.unsent_since}
        for subject in (self._attempts.keys() & olds.keys()) - unsent:
            del self._attempts[subject]
        outgoing = None
        if plan.writes:
            content = page_with(records, plan.writes, wall)
            sending = [(its, news[its.subject]) for its in plan.writes if its.subject in unsent]
            # A withdrawal that is too old for a full page would be written back again and again.
            if sending or content != page_with(records, [], wall):
                version = stored.version + 1 if stored else 1
                outgoing = _Outgoing(Write(PAGE_SUBJECTS[page], content, version), sending)
        return changes, b"".join(sorted(news.values())), outgoing

    def _report(self, page: int, plan: Plan) -> None:
        """The messages name no range, so that a thousand ranges make one line in the log."""
        store = self._store.name
        if Loss.SUPERSEDED in plan.losses.values():
            what = f"some of this host's changes to blocks are superseded by later ones in {store}"
            self._log.add(what, level=logging.WARNING)
        if Loss.NOT_WRITTEN_BACK in plan.losses.values():
            why = f"{store} has lost them, and this host has been disconnected for over a day"
            self._log.add(f"some blocks are no longer in force; {why}")
        if any(entry.is_local for entry in plan.config.values()):
            what = f"some blocks apply on this host only; to share them in {store}, set them again"
            self._problems.setdefault(page, []).append((what, logging.WARNING))

    def _change(self, changes: list[Change]) -> bool:
        """False if there is no room. A record that has changed meanwhile is left for later."""
        changes.sort(key=lambda change: change[0])
        now = self._attachment.now()
        try:
            if changes:
                self._pace()
                update_blocks(self._list, lambda table: table.changed(changes, now, True))
        except ConfigError as error:
            self._log.add(f"this host cannot apply {self._store.name}'s blocks yet: {error}")
            return False
        return True

    def _write(self, outgoing: list[_Outgoing], root: int | None) -> set[str]:
        """Returns the pages that the store refuses to change."""
        for _, unsent in outgoing:
            for write, _ in unsent:
                if write.content not in (tried := self._attempts.setdefault(write.subject, [])):
                    tried.append(write.content)
            self._pace()
        written, changes = self._store.write([its.page for its in outgoing]), list[Change]()
        for page, unsent in outgoing:
            for write, record in unsent if page.subject in written.versions else ():
                clock = 0 if write.is_exact else written.versions[page.subject]
                packed, entry = unpack(record)
                sent = merge.as_sent(entry, max(write.version, clock), root)
                changes.append((packed, record, pack(packed, sent)))
            self._pace()
        self._change(changes)
        for message in written.refusals.values():
            self._log.add(message)
        return set(written.refusals)
