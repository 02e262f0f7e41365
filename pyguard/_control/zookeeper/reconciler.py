"""Reconciles ZooKeeper with host memory: votes and live config, in both directions."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from kazoo.exceptions import NoAuthError, NotEmptyError

from pyguard._control.zookeeper import nodes
from pyguard._control.zookeeper.recovery import Recovery, is_withdrawn, older_than, tree_of
from pyguard._control.zookeeper.session import ROOT, Node, Session
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import MAX_NAMES
from pyguard._runtime.logs import logger
from pyguard._state.live_config import (
    OVERRIDE,
    RULES,
    ConfigEntry,
    LiveConfig,
    expiry,
    read_live_config,
    update_live_config,
)
from pyguard.config.errors import ConfigError, show

T = TypeVar("T")

_LATE_SECONDS = 10  # a change that is unsent for this long loses to a newer one in ZooKeeper
_FORGET_SECONDS = 3600  # an expired override's node is kept this long, to allow for clock skew
_MAX_ERRORS = 20  # in one pass
_UNUSABLE = ConfigEntry(None)


def _is_late(since: float) -> bool:
    return since + _LATE_SECONDS < time.time()


def _published_at(node: Node, restored_from: float | None) -> float:
    return node[1].mtime / 1000 if restored_from is None else restored_from


def _last_change(session: Session, subjects: Iterable[str]) -> int:
    """The zxid of the live config's last change. A parent's pzxid covers deleted children."""
    session.children(ROOT)  # for its watch
    numbers = [node[1].pzxid for node in map(session.get, (ROOT, nodes.OVERRIDES)) if node]
    for subject in subjects:
        with suppress(NoAuthError):
            if node := session.get(nodes.path_of(subject)):
                numbers.append(node[1].mzxid)
    return max(numbers, default=0)


class Reconciler:
    def __init__(
        self,
        name: str,
        attachment: Attachment,
        control: ControlBlock,
        check_rules: Callable[[Mapping[str, Any]], object],
    ) -> None:
        self._name = name
        self._attachment = attachment
        self._control = control
        self._check_rules = check_rules
        self._host = nodes.host_node(attachment.host.identity)
        self._about = nodes.encode({"hostname": socket.gethostname(), "pid": os.getpid()})
        # Parsed nodes of this pass and the last, so that each is parsed and logged once.
        self._parsed: dict[tuple[str, object], Any] = {}
        self._parsed_before: dict[tuple[str, object], Any] = {}
        self._errors = 0
        # Writes that got no answer, by path. A server that was frozen may make them much later.
        self._in_doubt: dict[str, bytes] = {}
        self._written: dict[str, ConfigEntry] = {}  # sent, but the state file has no room to say so
        self._recovery = Recovery(name, attachment, control)
        self._received: object = None

    def run(self, session: Session) -> None:
        self._parsed_before |= self._parsed
        self._parsed, self._errors = {}, 0
        self._exchange_votes(session)
        session.children(nodes.OVERRIDES)
        tree = tree_of(session)
        is_recovering = self._recovery.advance(session, tree)
        self._send_changes(session, tree, is_recovering)
        self._receive_changes(session, tree, is_recovering)
        self._parsed_before = {}
        self._attachment.refresh()  # apply the config before the host counts as connected

    def _parse(self, path: str, raw: Any, parse: Callable[[Any], T]) -> T | None:
        """Parse a node, with caching. An invalid one is logged and gives ``None``."""
        key = path, raw
        if key in self._parsed_before:
            self._parsed[key] = self._parsed_before[key]
        elif key not in self._parsed:
            try:
                self._parsed[key] = parse(raw)
            except Exception as error:
                self._parsed[key] = None
                self._log_error(f"ZooKeeper node {show(path)} is ignored: {error}")
        found: T | None = self._parsed[key]
        return found

    def _log_once(self, message: str) -> None:
        key = message, None
        if key not in self._parsed_before:
            self._log_error(message)
        self._parsed[key] = None

    def _log_error(self, message: str) -> None:
        self._errors += 1
        if self._errors <= _MAX_ERRORS:
            logger().error("guard %s: %s", show(self._name), message)

    def _children(self, session: Session, path: str, parse: Callable[[str], T]) -> list[T]:
        found = [self._parse(f"{path}/{child}", child, parse) for child in session.children(path)]
        return [each for each in found if each is not None]

    def _exchange_votes(self, session: Session) -> None:
        hosts = set(self._children(session, nodes.HOSTS, nodes.parse_host))
        votes = self._children(session, nodes.VOTES, nodes.parse_vote)
        session.put_ephemeral(f"{nodes.HOSTS}/{self._host}", self._about)
        breakers, now = self._control.breakers(), self._attachment.now()
        others = Counter(name for host, name in votes if host in hosts and host != self._host)
        self._control.report_hosts(len(hosts | {self._host}))
        for name, place in breakers.items():
            self._control.report_votes(place, others[name])
        own = {name for name, place in breakers.items() if self._control.is_voting(place, now)}
        for name in own:
            session.put_ephemeral(f"{nodes.VOTES}/{nodes.vote_node(self._host, name)}", self._about)
        for host, name in votes:
            if host == self._host and name not in own:
                session.delete(f"{nodes.VOTES}/{nodes.vote_node(host, name)}")

    def _send_changes(self, session: Session, tree: int, is_recovering: bool) -> None:
        for subject, entry in (read_live_config(self._control)[1] or {}).items():
            if entry.unsent_since is None:
                continue
            if is_recovering and _is_late(entry.unsent_since):  # a later one may yet be restored
                continue
            try:
                self._send(session, tree, subject, entry, entry.unsent_since)
            except (NoAuthError, NotEmptyError) as error:  # it stays unsent; the rest goes on
                why = "check its ACL" if isinstance(error, NoAuthError) else "it has children"
                path = show(nodes.path_of(subject))
                self._log_once(f"ZooKeeper refuses to change node {path}: {why}")

    def _send(
        self, session: Session, tree: int, subject: str, entry: ConfigEntry, since: float
    ) -> None:
        if self._written.get(subject) != entry:
            self._write(session, subject, entry, since)
            self._written[subject] = entry
        sent = {subject: entry._replace(unsent_since=None, given=since, tree=tree)}
        if self._change(lambda now: now | sent if now.get(subject) == entry else now):
            del self._written[subject]

    def _change(self, change: Callable[[LiveConfig], LiveConfig]) -> bool:
        """Update the live config. False if the state file is full; the next pass tries again."""
        try:
            update_live_config(self._control, change)
        except ConfigError as error:
            self._log_once(f"this host cannot apply ZooKeeper's changes yet: {error}")
            return False
        return True

    def _write(self, session: Session, subject: str, entry: ConfigEntry, since: float) -> None:
        path, withdrawal = nodes.path_of(subject), nodes.withdrawal_of(subject)
        if _is_late(since) and any(self._is_later(session, it, since) for it in (path, withdrawal)):
            logger().warning(
                "guard %s: this host's change to %s is superseded by a later one in ZooKeeper",
                show(self._name),
                show(subject),
            )
        elif entry.content is None:
            session.delete(path)
            with suppress(NoAuthError):
                session.children(nodes.WITHDRAWN)
                self._put(session, withdrawal, self._about)
        else:
            self._put(session, path, nodes.encode(entry.content))
        session.invalidate(nodes.OVERRIDES)

    def _is_later(self, session: Session, path: str, since: float) -> bool:
        """Whether another host has written the node since that time."""
        with suppress(NoAuthError):
            if (node := session.get(path)) and node[0] != self._in_doubt.get(path):
                return since < _published_at(node, nodes.restored_from(node[0]))
        return False

    def _put(self, session: Session, path: str, data: bytes) -> None:
        self._in_doubt[path] = data
        session.put(path, data)
        del self._in_doubt[path]

    def _parse_rules(self, data: bytes | None) -> dict[str, Any]:
        tables = nodes.parse_rules(data)
        self._check_rules(tables)
        return tables

    def _read_entry(
        self, session: Session, tree: int, subject: str, is_recovering: bool
    ) -> ConfigEntry | None:
        """Read an entry: ``None`` if it is absent, ``_UNUSABLE`` if the host keeps its own copy."""
        path = nodes.path_of(subject)
        try:
            node = session.get(path)
        except NoAuthError:
            self._log_once(f"ZooKeeper node {show(path)} is ignored: its ACL forbids reading")
            return _UNUSABLE
        if node is None:
            return None
        parse = self._parse_rules if subject == RULES else nodes.parse_override
        parsed = self._parse(path, node[0], lambda data: (parse(data), nodes.restored_from(data)))
        if parsed is None:
            return _UNUSABLE
        content, restored_from = parsed
        if restored_from is not None and is_withdrawn(session, subject):  # a race
            with suppress(NoAuthError, NotEmptyError):
                session.delete(path, node[1].version)
            return None
        if restored_from is not None and is_recovering:  # this host's copy may be newer
            return _UNUSABLE
        until = content.get("until")
        if until is not None and until + _FORGET_SECONDS < time.time():
            with suppress(NoAuthError, NotEmptyError):
                session.delete(path, node[1].version)
        expires = expiry(until, self._attachment.now())
        return ConfigEntry(content, expires, given=_published_at(node, restored_from), tree=tree)

    def _receive_changes(self, session: Session, tree: int, is_recovering: bool) -> None:
        names = sorted(self._children(session, nodes.OVERRIDES, nodes.name_in))
        subjects = [RULES, *(OVERRIDE + name for name in islice(names, MAX_NAMES))]
        change = _last_change(session, subjects)
        found = {each: self._read_entry(session, tree, each, is_recovering) for each in subjects}
        if is_recovering:
            for subject in older_than(tree, read_live_config(self._control)[1] or {}):
                if found.get(subject) is None and not is_withdrawn(session, subject):
                    found[subject] = _UNUSABLE
        received = tree, change, [each for each, its in found.items() if its]
        if received != self._received:
            session.invalidate(ROOT)
            if tree_of(session) != tree:  # the data was lost during this pass
                return
            self._received = received

        def merge(stored: LiveConfig) -> LiveConfig:
            merged = {}
            for subject, entry in found.items():
                old = stored.get(subject)
                if entry is not None and old and entry.content is None:
                    entry = old  # the last good one stays
                elif entry is not None and old and entry.content == old.content:
                    entry = entry._replace(expires=old.expires)
                if entry is not None and entry.content is not None:
                    merged[subject] = entry
            return merged | {each: its for each, its in stored.items() if its.unsent_since}

        if self._change(merge) and not is_recovering:
            self._recovery.note(session, tree, change)
