"""Keeps live config, votes and reports in ZooKeeper's nodes, beside hosts of release 0.1."""

import os
import re
import socket
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from kazoo.exceptions import (
    AuthFailedError,
    InvalidACLError,
    NoAuthError,
    NoNodeError,
    NotEmptyError,
)

from pyguard._control.entries import BLOCKS, KINDS, RESTORED, encode
from pyguard._control.store import (
    NEW_CLIENT_SECONDS,
    Failure,
    Member,
    Snapshot,
    Stored,
    StoredReport,
    Votes,
    Write,
    Written,
    checksum_of,
)
from pyguard._control.zookeeper import nodes, reports
from pyguard._control.zookeeper.session import ROOT, Node, Session
from pyguard._control.zookeeper.settings import Ensemble
from pyguard.config.errors import show

T = TypeVar("T")

_MOST_READ = 2 * sum(kind.most for kind in KINDS.values())  # of each parent's children


def _version_of(node: Node) -> int:
    restored = nodes.restored_from(node[0])
    return int(node[1].mtime) if restored is None else round(restored * 1000)


def _parse_all(
    parent: str, children: list[str], parse: Callable[[str], T], problems: list[str]
) -> Iterator[T]:
    for child in sorted(children):
        try:
            yield parse(child)
        except ValueError as error:
            problems.append(f"ZooKeeper node {show(f'{parent}/{child}')} is ignored: {error}")


class ZooKeeperStore:
    """A ``ControlStore``. ``wake`` is called when a node or the connection has changed."""

    name = "ZooKeeper"
    connect_seconds = 2.0  # kazoo connects in a thread of its own
    rejoin_seconds = NEW_CLIENT_SECONDS + connect_seconds
    keeps_local_entries = False

    def __init__(
        self, ensemble: Ensemble, guard: str, identity: int, wake: Callable[[], object]
    ) -> None:
        self._ensemble, self._wake = ensemble, wake
        self._root = nodes.root_of(ensemble.chroot, guard)
        self.fleet = checksum_of(self._root.encode())
        self._host = nodes.host_node(identity)
        self._about = {"hostname": socket.gethostname(), "pid": os.getpid()}
        self._sender = reports.Sender(self._host)
        self._session: Session | None = None
        self._snapshot = Snapshot(None, 0, {})
        self._read_at = -1  # the session's count of changes when the snapshot was begun
        # The snapshot's nodes by path, against which writes are checked.
        self._nodes: dict[str, Node] = {}
        self._unreadable: set[str] = set()

    def session(self) -> Session:
        """Return the session, starting one if need be. Raises until it is connected."""
        if self._session is None or self._session.is_lost:
            self.close()
            self._session = Session(self._ensemble, self._root, self._wake)
        self._session.check()
        return self._session

    def invalidate(self) -> None:
        if self._session:
            self._session.invalidate()

    def close(self) -> None:
        session, self._session, self._read_at = self._session, None, -1
        if session:
            session.close()

    def place_of(self, subject: str) -> str:
        return f"ZooKeeper node {show(nodes.path_of(subject))}"

    def explain(self, error: Exception) -> Failure:
        cause = re.sub(r"[^ -~]", "?", str(error)[:200]) or type(error).__name__
        if isinstance(error, NoAuthError | AuthFailedError | InvalidACLError):
            return Failure(f"{cause}: check the login, and the ACLs of the chroot and nodes", True)
        return Failure(cause, False)

    def exchange_votes(self, own: Collection[str]) -> Votes:
        session, problems, about = self.session(), list[str](), encode(self._about)
        hosts, votes = self._hosts_and_votes(session.children, problems)
        session.put_ephemeral(f"{nodes.HOSTS}/{self._host}", about)
        for name in own:
            session.put_ephemeral(f"{nodes.VOTES}/{nodes.vote_node(self._host, name)}", about)
        for host, name in votes:
            if host == self._host and name not in own:
                session.delete(f"{nodes.VOTES}/{nodes.vote_node(host, name)}")
        others = Counter(name for host, name in votes if host in hosts and host != self._host)
        return Votes(len(hosts | {self._host}), others, problems)

    def members(self) -> dict[str, Member]:
        session, found = self.session(), {}
        hosts, votes = self._hosts_and_votes(session.children_if_any, [])
        session.prefetch([f"{nodes.HOSTS}/{host}" for host in hosts])
        for host in hosts:
            if node := session.get(f"{nodes.HOSTS}/{host}"):
                own = [name for voter, name in votes if voter == host]
                hostname = nodes.hostname_in(node[0]) or host
                found[nodes.identity_in(host)] = Member(hostname, host == self._host, own)
        return found

    def ask(self) -> int:
        return reports.ask(self.session())

    def last_ask(self) -> int:
        return reports.last_ask(self.session())

    def send_report(self, data: bytes, keep: int) -> bool:
        return self._sender.send(self.session(), data, keep)

    def reports(self) -> dict[str, StoredReport]:
        return reports.read(self.session())

    def _hosts_and_votes(
        self, children: Callable[[str], list[str]], problems: list[str]
    ) -> tuple[set[str], list[tuple[str, str]]]:
        return (
            set(_parse_all(nodes.HOSTS, children(nodes.HOSTS), nodes.parse_host, problems)),
            list(_parse_all(nodes.VOTES, children(nodes.VOTES), nodes.parse_vote, problems)),
        )

    def read(self) -> Snapshot:
        session = self.session()
        while (changes := session.changes) != self._read_at:
            snapshot = self._read_all(session)
            if self._root_of(session)[1].ctime == snapshot.root:  # or it was lost meanwhile
                self._snapshot, self._read_at = snapshot, changes
                break
        return self._snapshot

    def _root_of(self, session: Session) -> Node:
        if (root := session.get(ROOT)) is None:
            raise NoNodeError
        return root

    def _read_all(self, session: Session) -> Snapshot:
        """Read the entries before their marks. Another host may write between any two calls."""
        session.children(ROOT)  # for its watch
        self._nodes, self._unreadable, problems = {}, set(), list[str]()
        root, subjects, paths, parents = self._root_of(session), set[str](), list[str](), []
        if session.is_root_exposed():  # in a shared chroot, a stranger may have made it first
            problems.append(
                f"ZooKeeper node {show(self._root)} is open to clients without this guard's "
                "login; check who made it, and the ACLs of it and its children"
            )
        for kind in KINDS:
            listed = [kind]
            if (parent := kind.rstrip("/")) != kind:
                # The first block makes its parent, so a login that cannot create nodes still works.
                children = session.children_if_any if kind == BLOCKS else session.children
                names = _parse_all(parent, children(parent), nodes.name_in, problems)
                listed = [kind + name for name in names][:_MOST_READ]
                parents.append(session.get(parent))
            subjects.update(listed)
            paths += map(nodes.path_of, listed)
        session.prefetch(paths)
        for path in paths:
            self._fetch(session, path)
        for parent in (nodes.WITHDRAWN, RESTORED):
            with suppress(NoAuthError):
                marked = _parse_all(
                    parent, session.children_if_any(parent), nodes.name_in, problems
                )
                for subject in list(marked)[:_MOST_READ]:
                    subjects.add(subject)
                    self._fetch(session, f"{parent}/{nodes.segment(subject)}")
        entries = {each: its for each in subjects if (its := self._entry(session, each))}
        # A parent's pzxid covers its deleted children. Release 0.1 finds the same number, or,
        # as it reads no blocks, a lower one: its claim to restore then gives way to this host's.
        zxids = [node[1].pzxid for node in (root, *parents) if node]
        zxids += [self._nodes[path][1].mzxid for path in paths if path in self._nodes]
        return Snapshot(int(root[1].ctime), max(zxids), entries, problems)

    def _fetch_together(self, session: Session, paths: Sequence[str]) -> None:
        """Fetch nodes until two rounds agree, so that they are all from one moment."""
        seen = None
        while seen != (seen := [*map(self._nodes.get, paths)]):
            for path in paths:
                self._nodes.pop(path, None)
                self._fetch(session, path)

    def _fetch(self, session: Session, path: str) -> None:
        try:
            if node := session.get(path):
                self._nodes[path] = node
        except NoAuthError:
            self._unreadable.add(path)
            session.invalidate(path)  # no watch can be set on it, so each pass tries again

    def _entry(self, session: Session, subject: str) -> Stored | None:
        path, withdrawal, mark = paths = nodes.paths_of(subject)
        if mark in self._nodes or self._nodes.keys() >= {path, withdrawal}:
            # No write may come between these nodes. What each means depends on the others, and
            # only the withdrawal shows `commit` that the entry was deleted and made again.
            self._fetch_together(session, paths)
        if path in self._unreadable:
            return Stored(0, None, "its ACL forbids reading")
        node, marks = self._nodes.get(path), [self._nodes.get(withdrawal), self._nodes.get(mark)]
        if node and marks[0] and nodes.restored_from(node[0]) is not None:
            # A host of release 0.1 has restored it during its withdrawal, which wins.
            with suppress(NoAuthError, NotEmptyError):
                session.delete(path, node[1].version)
        elif node:
            return Stored(_version_of(node), node[0] or b"")
        versions = [_version_of(each) for each in marks if each]
        return Stored(max(versions), None) if versions else None

    def write(self, writes: Sequence[Write]) -> Written:
        session, written = self.session(), Written({}, {})
        for write in writes:
            try:
                if version := self._write(session, write):
                    written.versions[write.subject] = version
            except (NoAuthError, NotEmptyError) as error:
                why = "check its ACL" if isinstance(error, NoAuthError) else "it has children"
                path = show(nodes.path_of(write.subject))
                written.refusals[write.subject] = f"ZooKeeper refuses to change node {path}: {why}"
        return written

    def _write(self, session: Session, write: Write) -> int | None:
        """Return the version that was stored. ZooKeeper's clock is known only after a write."""
        wanted = nodes.contents_for(write, self._about)
        if not self._unreadable.isdisjoint(wanted):
            raise NoAuthError
        if not session.commit(wanted, self._nodes):
            return None
        if write.is_exact:
            return write.version
        path, data = next(item for item in wanted.items() if item[1] is not None)
        if (node := session.get(path)) and node[0] == data and node[1].mtime < write.version:
            seen = {
                each: its for each in nodes.paths_of(write.subject) if (its := session.get(each))
            }
            if seen.get(path) == node:
                session.commit(nodes.contents_for(write._replace(is_exact=True), self._about), seen)
        return max(int(node[1].mtime) if node else 0, write.version)

    def forget(self, subjects: Sequence[str]) -> None:
        session = self.session()
        for subject in subjects:
            for path in self._nodes.keys() & nodes.paths_of(subject)[1:]:
                with suppress(NoAuthError, NotEmptyError):
                    session.delete(path, self._nodes[path][1].version)

    def mark_restored(self, root: int, revision: int) -> None:
        with suppress(NoAuthError):
            self.session().commit({nodes.claim_of(root, revision): encode({})}, {})
