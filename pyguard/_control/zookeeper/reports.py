"""Keeps hosts' reports in ZooKeeper: a node for each, under one that a command touches to ask.

The nodes are not ephemeral, since a host that has lost its session is one that must be named.
"""

import math
import random
import time
from collections.abc import Iterable
from contextlib import suppress

from kazoo.exceptions import NoAuthError, NotEmptyError

from pyguard._control.reports import MAX_HOSTS
from pyguard._control.store import StoredReport
from pyguard._control.zookeeper.nodes import HOSTS, REPORTS, identity_in, is_host
from pyguard._control.zookeeper.session import Session

_SWEEP_SECONDS = 60
_SAMPLE = 20  # nodes in one sweep: every host sweeps, so none need look at them all


def _paths(hosts: Iterable[str]) -> list[str]:
    return [f"{REPORTS}/{host}" for host in hosts]


def last_ask(session: Session) -> int:
    if (node := session.get(REPORTS)) is None:
        session.children(REPORTS)  # hosts make it, so that it has their ACL and not a command's
    return int(node[1].mzxid) if node and node[1].version else 0


def ask(session: Session) -> int:
    stat = session.replace(REPORTS, b"")
    return int(stat.mtime) if stat else 0


def read(session: Session) -> dict[str, StoredReport]:
    hosts = sorted(filter(is_host, session.children_if_any(REPORTS)))[: 2 * MAX_HOSTS]
    session.prefetch(paths := _paths(hosts))
    found = {}
    for host, path in zip(hosts, paths, strict=True):
        with suppress(NoAuthError):
            if node := session.get(path):
                found[identity_in(host)] = StoredReport(int(node[1].mtime), node[0] or b"")
    return found


class Sender:
    """Writes one host's node, and deletes those that hosts without a session left long ago."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._path = f"{REPORTS}/{host}"
        self._swept_at = -math.inf

    def send(self, session: Session, data: bytes, keep: int) -> bool:
        if (stat := session.replace(self._path, data)) is None:
            if not self._make_room(session):
                return False
            session.commit({self._path: data}, {})
            stat = session.stats([self._path]).get(self._path)
        if stat and time.monotonic() - self._swept_at > _SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            for mtime, path, version in self._abandoned(session):
                if stat.mtime - mtime > keep * 1000:  # both are on ZooKeeper's clock
                    _delete(session, path, version)
        return True

    def _make_room(self, session: Session) -> bool:
        excess = sum(map(is_host, session.children(REPORTS))) - MAX_HOSTS + 1
        oldest = self._abandoned(session)[:excess] if excess > 0 else []
        return sum(_delete(session, path, version) for _, path, version in oldest) >= excess

    def _abandoned(self, session: Session) -> list[tuple[int, str, int]]:
        """The time, path and version of some reports of hosts with no session, oldest first."""
        present = {self._host, *session.children(HOSTS)}
        hosts = [it for it in session.children(REPORTS) if is_host(it) and it not in present]
        # Not the module's generator, whose sequence the app may have seeded.
        stats = session.stats(_paths(random.Random().sample(hosts, min(len(hosts), _SAMPLE))))
        return sorted((stat.mtime, path, stat.version) for path, stat in stats.items())


def _delete(session: Session, path: str, version: int) -> bool:
    with suppress(NoAuthError, NotEmptyError):
        session.delete(path, version)
        return True
    return False
