"""Restores the live config when ZooKeeper has lost its data.

A *tree* is the guard's root node and its children, identified by the root's creation time. A host
that finds a newer tree than the one its config came from keeps its config, and writes a *candidate*
node with the last change that it saw in the old tree. After a wait for the other hosts, those with
the most up-to-date candidate write their entries back, marked as restored. Only marked nodes are
ever overwritten: any change or withdrawal made in the new tree is newer than every host's copy.
"""

import zlib
from contextlib import suppress
from typing import NamedTuple

from kazoo.exceptions import NoAuthError, NoNodeError, NotEmptyError

from pyguard._control.zookeeper import nodes
from pyguard._control.zookeeper.session import ROOT, Session
from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Attachment
from pyguard._runtime.logs import logger
from pyguard._state.live_config import OVERRIDE, RULES, ConfigEntry, LiveConfig, read_live_config
from pyguard.config.durations import SECOND
from pyguard.config.errors import show

_WAIT = 15 * SECOND  # for other candidates: hosts need a new client once the data is lost
_OLDEST = 86_400 * SECOND  # a host disconnected for longer may have entries withdrawn long ago
_MAX_NAMED = 20


class Source(NamedTuple):
    """Where a host's live config came from. It is in host memory, for the next elected worker."""

    fleet: int  # a checksum of the root's path; 0 before the first contact
    tree: int  # when the root was made
    change: int  # the zxid of the last change that the host saw
    synced_at: int  # when the host last synced with that tree, on the host's clock
    lost_at: int = 0  # when it found a newer tree in its place


def tree_of(session: Session) -> int:
    if (root := session.get(ROOT)) is None:
        raise NoNodeError
    return int(root[1].ctime)


def older_than(tree: int, config: LiveConfig) -> LiveConfig:
    return {each: its for each, its in config.items() if its.tree < tree}


def _fleet_of(session: Session) -> int:
    return zlib.crc32(session.root.encode()) + 1


def _restore_one(session: Session, subject: str, entry: ConfigEntry, now: int) -> None:
    path, restoration = nodes.path_of(subject), nodes.restoration_of(subject)
    node = session.get(path)
    if node is None and session.get(restoration):  # an operator has deleted it since
        return
    if node is not None and nodes.restored_from(node[0]) is None:
        return
    if entry.content is not None and entry.expires > now and not is_withdrawn(session, subject):
        given = entry.unsent_since or entry.given or 0
        session.swap(path, node, nodes.encode(entry.content | {nodes.RESTORED: given}))
        session.swap(restoration, None, b"")
    elif node is not None:
        session.delete(restoration)
        with suppress(NotEmptyError):
            session.delete(path, node[1].version)


class Recovery:
    def __init__(self, name: str, attachment: Attachment, control: ControlBlock) -> None:
        self._name = name
        self._attachment = attachment
        self._control = control

    def note(self, session: Session, tree: int, change: int) -> None:
        """Record that the host's live config matches this tree."""
        self._control.source = Source(_fleet_of(session), tree, change, self._attachment.now())

    def advance(self, session: Session, tree: int) -> bool:
        """Run a step of any recovery. True while the host must keep entries that the tree lacks."""
        source, now = Source(*self._control.source), self._attachment.now()
        if source.fleet != _fleet_of(session) or tree <= source.tree:
            return False
        if not source.lost_at:
            source = self._control.source = source._replace(lost_at=now)
            logger().warning(
                "guard %s: ZooKeeper has lost its data; the most up-to-date host will restore the"
                " published rules and overrides",
                show(self._name),
            )
        if (config := read_live_config(self._control)[1]) is None:  # damaged
            return False
        config = older_than(tree, config)
        try:
            if self._take_part(session, source, config, now):
                return True
        except NoAuthError:
            self._give_up(session, config, "an ACL forbids restoring them")
        session.invalidate()  # the watches on restored nodes may not have fired yet
        return False

    def _take_part(self, session: Session, source: Source, config: LiveConfig, now: int) -> bool:
        if now - source.synced_at > _OLDEST:
            self._give_up(session, config, "this host has been disconnected for over a day")
            return False
        own = nodes.candidate_node(source.tree, source.change)
        candidates = set(filter(nodes.is_candidate, session.children(nodes.CANDIDATES)))
        if own not in candidates:
            session.swap(f"{nodes.CANDIDATES}/{own}", None, b"")
        best = max(candidates | {own})
        if (candidate := session.get(f"{nodes.CANDIDATES}/{best}")) and candidate[0]:
            return False
        if now - source.lost_at < (_WAIT if best == own else 2 * _WAIT):
            return True
        if best == own:
            self._restore(session, config, now)
            session.put(f"{nodes.CANDIDATES}/{own}", nodes.encode({}))
        else:
            self._give_up(session, config, "a more up-to-date host has not restored its own")
        return False

    def _restore(self, session: Session, config: LiveConfig, now: int) -> None:
        """Write the entries back, over any that a less up-to-date host has restored."""
        subjects = {RULES, *config}
        for child in session.children(nodes.OVERRIDES):
            with suppress(ValueError):
                subjects.add(OVERRIDE + nodes.name_in(child))
        session.children(nodes.RESTORED)
        for subject in sorted(subjects):
            _restore_one(session, subject, config.get(subject, ConfigEntry(None)), now)

    def _give_up(self, session: Session, config: LiveConfig, why: str) -> None:
        def is_lost(subject: str) -> bool:
            with suppress(NoAuthError):
                return not config[subject].unsent_since and not session.get(nodes.path_of(subject))
            return False

        if lost := list(filter(is_lost, config))[:_MAX_NAMED]:
            subjects = ", ".join(map(show, lost))
            logger().error("guard %s: no longer in force: %s; %s", show(self._name), subjects, why)


def is_withdrawn(session: Session, subject: str) -> bool:
    """Whether the entry has ever been withdrawn in this tree."""
    with suppress(NoAuthError):
        return session.get(nodes.withdrawal_of(subject)) is not None
    return False
