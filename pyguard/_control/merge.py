"""Decides, with pure functions, what a host applies and what it writes to the fleet's store.

Each entry and each withdrawal has a version, and a host notes which root of the store it came from.

    The host's entry                   Result
    is unsent                          It is written, unless it is late and the store's is later.
    came from an older root            The later version wins: the store has lost its data.
    is local, made without this store  It holds on this host, until the store has a later one.
    came from this root, or is absent  The store wins, so deleting a node or a backup works.
"""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pyguard._control.entries import KINDS, split
from pyguard._control.store import Content, Write
from pyguard._state.live_config import FOR_EVER, ConfigEntry, LiveConfig

_LATE_SECONDS = 10  # a change that is unsent for this long has the version of when it was made
_ENDED_SECONDS = 3600  # an entry is withdrawn this long after its end, to allow for clock skew
_KEPT_SECONDS = 7 * 86_400  # how long a withdrawal is kept
_OLDEST_ROOT = 1  # for an entry that was written while there was no root


class Record(NamedTuple):
    """A store's entry, parsed."""

    version: int
    content: Content
    expires: int = FOR_EVER  # on the host's clock
    is_junk: bool = False


class View(NamedTuple):
    """What a host sees in one read of the store."""

    root: int | None
    records: Mapping[str, Record]
    wall: float  # Unix time
    now: int  # the host's clock
    may_write_back: bool
    attempts: Mapping[str, Sequence[Content]]  # this host's writes, which may have landed unseen


class Origin(NamedTuple):
    """Where a host's entries came from."""

    is_same_fleet: bool = True  # this store
    is_recent: bool = True  # and so lately that they may be written back
    revision: int = 0  # the last that the host saw there


class Loss(enum.Enum):
    """Why an entry of the host's goes out of force."""

    SUPERSEDED = enum.auto()
    NOT_WRITTEN_BACK = enum.auto()


class _Decision(NamedTuple):
    entry: ConfigEntry | None
    write: Write | None = None
    loss: Loss | None = None


class Plan(NamedTuple):
    config: LiveConfig
    writes: list[Write]
    to_forget: list[str]  # the store's withdrawals that are over a week old
    losses: dict[str, Loss]


def merge(config: LiveConfig, view: View) -> Plan:
    plan = Plan({}, [], [], {})
    for subject in {**config, **view.records}:
        record = view.records.get(subject)
        entry, write, loss = _decide(subject, config.get(subject), record, view)
        if entry:
            plan.config[subject] = entry
        if loss:
            plan.losses[subject] = loss
        if write:
            plan.writes.append(write)
        elif record and _is_withdrawal(record) and is_stale(record.version, view.wall):
            plan.to_forget.append(subject)
    _drop_oldest_withdrawals(plan.config)
    return plan


def as_sent(entry: ConfigEntry, version: int, root: int | None) -> ConfigEntry:
    return entry._replace(unsent_since=None, given=version / 1000, tree=root or _OLDEST_ROOT)


def as_local(entry: ConfigEntry, revision: int) -> ConfigEntry:
    """Make an entry local. If it has no version, it is later than the revision last seen."""
    return entry._replace(given=entry.given or (revision + 1) / 1000, tree=0)


def carried_over(config: LiveConfig, origin: Origin, keeps_local: bool) -> LiveConfig:
    """Make local the entries that did not come from this store, or else drop them."""
    found = {}
    for subject, entry in config.items():
        if entry.unsent_since is not None or (origin.is_same_fleet and not entry.is_local):
            found[subject] = entry
        elif keeps_local:
            found[subject] = as_local(entry, origin.revision)
    return found


def is_lost(old_root: int, root: int | None) -> bool:
    """Whether the store has lost that root. One that is older still has come from a backup."""
    return root is None or old_root < root


def version_of(entry: ConfigEntry) -> int:
    return round((entry.given or 0) * 1000)


def _is_withdrawal(record: Record) -> bool:
    return record.content is None and not record.is_junk


def is_stale(version: int, wall: float) -> bool:
    return version / 1000 + _KEPT_SECONDS < wall


def _decide(
    subject: str, entry: ConfigEntry | None, record: Record | None, view: View
) -> _Decision:
    if entry is not None and entry.unsent_since is not None:
        return _send(subject, entry, entry.unsent_since, record, view)
    if record and record.is_junk:  # the last good one stays
        return _Decision(entry)
    if entry is None or (record and record.version >= version_of(entry)):
        return _follow(subject, entry, record, view)
    content = entry.content if entry.is_in_force(view.now) else None
    if entry.is_local:
        return _Decision(entry) if content is not None else _follow(subject, None, record, view)
    if not is_lost(entry.tree, view.root):
        return _follow(subject, entry, record, view)
    version = version_of(entry)
    if view.may_write_back and (content is not None or record or not is_stale(version, view.wall)):
        return _Decision(entry, Write(subject, content, version, is_exact=True))
    loss = None if content is None else Loss.NOT_WRITTEN_BACK
    return _follow(subject, None, record, view)._replace(loss=loss)


def _send(
    subject: str, entry: ConfigEntry, since: float, record: Record | None, view: View
) -> _Decision:
    """Decide about a change made on this host. Its version is that of the one that it replaced."""
    seen, made = version_of(entry), round(since * 1000)
    is_late = since + _LATE_SECONDS < view.wall
    if record:
        is_own = not record.is_junk and record.content in view.attempts.get(subject, ())
        sent = as_sent(entry, record.version, view.root)
        if is_own and record.content == entry.content:
            return _follow(subject, sent, record, view)
        if is_late and not is_own and record.version > max(seen, made):
            return _decide(subject, sent, record, view)._replace(loss=Loss.SUPERSEDED)
        seen = max(seen, record.version)
    version = max(seen + 1, made) if is_late else seen + 1
    return _Decision(entry, Write(subject, entry.content, version, is_exact=is_late))


def _follow(
    subject: str, entry: ConfigEntry | None, record: Record | None, view: View
) -> _Decision:
    """Take the store's entry."""
    if record and (content := record.content) is not None:
        expires = entry.expires if entry and entry.content == content else record.expires
        until = content.get("until")
        has_ended = until is not None and until + _ENDED_SECONDS < view.wall
        withdrawal = Write(subject, None, record.version + 1) if has_ended else None
        taken = as_sent(ConfigEntry(content, expires), record.version, view.root)
        return _Decision(taken, withdrawal)
    version = record.version if record else 0
    if entry and version_of(entry) > version:
        version = version_of(entry)
        if entry.content is not None:  # it was deleted, which only the hosts can remember
            version = max(version + 1, round(view.wall * 1000))
    if is_stale(version, view.wall):
        return _Decision(None)
    return _Decision(as_sent(ConfigEntry(None), version, view.root))


def _drop_oldest_withdrawals(config: LiveConfig) -> None:
    kept = Counter[str]()
    withdrawn = [
        (-version_of(entry), subject)
        for subject, entry in config.items()
        if entry.content is None and entry.unsent_since is None
    ]
    for _, subject in sorted(withdrawn):
        kept[kind := split(subject)[0]] += 1
        if kind not in KINDS or kept[kind] > KINDS[kind].withdrawals:
            del config[subject]
