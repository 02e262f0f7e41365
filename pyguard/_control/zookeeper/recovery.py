"""Puts orders back when ZooKeeper has lost them.

A tree is known by when its root was made. A host that finds a younger tree than the one its orders
came from keeps them, and leaves a *claim* that says how much of the old tree's history it saw. Once
the others have had time to do so, the hosts with the best claim write their orders. What they write
is marked as restored, and only such nodes are ever replaced: an order or a withdrawal that was
given in the new tree is newer than all that any host remembers.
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

_WAIT = 15 * SECOND  # for other hosts' claims: a server that has lost its data needs a new client
_OLDEST = 86_400 * SECOND  # a host out of touch for longer may be the last to remember some order
_MOST_NAMED = 20


class Source(NamedTuple):
    """Where a host's orders came from. It is in host memory, for the next elected worker."""

    fleet: int  # a checksum of the root's path; 0 before the first contact
    tree: int  # when the root was made
    change: int  # the last change to the orders that the host saw, as ZooKeeper numbers them
    heard_at: int  # on the host's clock: when it last followed that tree
    missed_at: int = 0  # and when it found a younger one in its place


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
        """The host's orders are now those of this tree."""
        self._control.source = Source(_fleet_of(session), tree, change, self._attachment.now())

    def advance(self, session: Session, tree: int) -> bool:
        """True while the host is to keep the orders that the tree lacks."""
        source, now = Source(*self._control.source), self._attachment.now()
        if source.fleet != _fleet_of(session) or tree <= source.tree:
            return False
        if not source.missed_at:
            source = self._control.source = source._replace(missed_at=now)
            logger().warning(
                "guard %s: ZooKeeper has lost its data; the best-informed host will restore the"
                " published rules and overrides",
                show(self._name),
            )
        if (held := read_live_config(self._control)[1]) is None:  # damaged
            return False
        held = older_than(tree, held)
        try:
            if self._take_part(session, source, held, now):
                return True
        except NoAuthError:
            self._give_up(session, held, "an ACL forbids restoring them")
        session.forget()  # news of what was restored may still be on its way
        return False

    def _take_part(self, session: Session, source: Source, held: LiveConfig, now: int) -> bool:
        if now - source.heard_at > _OLDEST:
            self._give_up(session, held, "this host has been out of touch for over a day")
            return False
        own = nodes.candidate_node(source.tree, source.change)
        candidates = set(filter(nodes.is_candidate, session.children(nodes.CANDIDATES)))
        if own not in candidates:
            session.swap(f"{nodes.CANDIDATES}/{own}", None, b"")
        best = max(candidates | {own})
        if (candidate := session.get(f"{nodes.CANDIDATES}/{best}")) and candidate[0]:
            return False
        if now - source.missed_at < (_WAIT if best == own else 2 * _WAIT):
            return True
        if best == own:
            self._restore(session, held, now)
            session.put(f"{nodes.CANDIDATES}/{own}", nodes.encode({}))
        else:
            self._give_up(session, held, "a host that knew later ones has not restored those")
        return False

    def _restore(self, session: Session, held: LiveConfig, now: int) -> None:
        """Over what a worse-informed host has restored, if this one came late."""
        subjects = {RULES, *held}
        for child in session.children(nodes.OVERRIDES):
            with suppress(ValueError):
                subjects.add(OVERRIDE + nodes.name_in(child))
        session.children(nodes.RESTORED)
        for subject in sorted(subjects):
            _restore_one(session, subject, held.get(subject, ConfigEntry(None)), now)

    def _give_up(self, session: Session, held: LiveConfig, why: str) -> None:
        def is_lost(subject: str) -> bool:
            with suppress(NoAuthError):
                return not held[subject].unsent_since and not session.get(nodes.path_of(subject))
            return False

        if lost := list(filter(is_lost, held))[:_MOST_NAMED]:
            subjects = ", ".join(map(show, lost))
            logger().error("guard %s: no longer in force: %s; %s", show(self._name), subjects, why)


def is_withdrawn(session: Session, subject: str) -> bool:
    """Whether it has ever been, in this tree."""
    with suppress(NoAuthError):
        return session.get(nodes.withdrawal_of(subject)) is not None
    return False
