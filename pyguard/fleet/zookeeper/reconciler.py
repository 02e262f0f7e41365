"""One pass that makes ZooKeeper and host memory agree."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from kazoo.exceptions import NoAuthError, NotEmptyError

from pyguard._native.board import NoticeBoard
from pyguard._native.host import Attachment
from pyguard._native.records import MAX_NAMES
from pyguard.config.errors import show
from pyguard.fleet.zookeeper import nodes
from pyguard.fleet.zookeeper.session import Session
from pyguard.logs import logger
from pyguard.orders import OVERRIDE, RULES, Order, Orders, change_orders, expiry, read_orders

T = TypeVar("T")

_LATE_SECONDS = 10  # an order that has waited this long gives way to a newer one in ZooKeeper
_FORGET_SECONDS = 3600  # after an override ends, allowing for wrong clocks
_MOST_COMPLAINTS = 20  # in one pass
_UNUSABLE = Order(None)


class Reconciler:
    def __init__(
        self,
        name: str,
        attachment: Attachment,
        board: NoticeBoard,
        check_rules: Callable[[Mapping[str, Any]], object],
    ) -> None:
        self._name = name
        self._attachment = attachment
        self._board = board
        self._check_rules = check_rules
        self._host = nodes.host_node(attachment.host.identity)
        self._about = nodes.encode({"hostname": socket.gethostname(), "pid": os.getpid()})
        # What each node meant in this pass and the last, so that it is parsed and logged once.
        self._parsed: dict[tuple[str, object], Any] = {}
        self._parsed_before: dict[tuple[str, object], Any] = {}
        self._complaints = 0
        # Writes that got no answer, by path. A server that was frozen may make them much later.
        self._in_doubt: dict[str, bytes] = {}
        self._tree_made: int | None = None

    def run(self, session: Session) -> None:
        self._parsed_before |= self._parsed
        self._parsed, self._complaints = {}, 0
        self._exchange_votes(session)
        self._send_orders(session)
        self._report_loss(session)
        self._receive_orders(session)
        self._parsed_before = {}

    def _parse(self, path: str, raw: Any, parse: Callable[[Any], T]) -> T | None:
        """``None`` for a node that is of no use."""
        key = path, raw
        if key in self._parsed_before:
            self._parsed[key] = self._parsed_before[key]
        elif key not in self._parsed:
            try:
                self._parsed[key] = parse(raw)
            except Exception as error:
                self._parsed[key] = None
                self._complain(f"ZooKeeper node {show(path)} is ignored: {error}")
        found: T | None = self._parsed[key]
        return found

    def _complain_once(self, message: str) -> None:
        key = message, None
        if key not in self._parsed_before:
            self._complain(message)
        self._parsed[key] = None

    def _complain(self, message: str) -> None:
        self._complaints += 1
        if self._complaints <= _MOST_COMPLAINTS:
            logger().error("guard %s: %s", show(self._name), message)

    def _children(self, session: Session, path: str, parse: Callable[[str], T]) -> list[T]:
        found = [self._parse(f"{path}/{child}", child, parse) for child in session.children(path)]
        return [each for each in found if each is not None]

    def _exchange_votes(self, session: Session) -> None:
        hosts = set(self._children(session, nodes.HOSTS, nodes.parse_host))
        votes = self._children(session, nodes.VOTES, nodes.parse_vote)
        session.hold(f"{nodes.HOSTS}/{self._host}", self._about)
        breakers, now = self._board.breakers(), self._attachment.now()
        others = Counter(name for host, name in votes if host in hosts and host != self._host)
        self._board.report_hosts(len(hosts | {self._host}))
        for name, place in breakers.items():
            self._board.report_votes(place, others[name])
        own = {name for name, place in breakers.items() if self._board.is_voting(place, now)}
        for name in own:
            session.hold(f"{nodes.VOTES}/{nodes.vote_node(self._host, name)}", self._about)
        for host, name in votes:
            if host == self._host and name not in own:
                session.delete(f"{nodes.VOTES}/{nodes.vote_node(host, name)}")

    def _send_orders(self, session: Session) -> None:
        session.children(nodes.OVERRIDES)
        for subject, order in (read_orders(self._board)[1] or {}).items():
            if order.unsent_since is None:
                continue
            try:
                self._send(session, subject, order, order.unsent_since)
            except (NoAuthError, NotEmptyError) as error:  # it stays unsent; the rest goes on
                why = "check its ACL" if isinstance(error, NoAuthError) else "it has children"
                path = show(nodes.path_of(subject))
                self._complain_once(f"ZooKeeper refuses to change node {path}: {why}")

    def _send(self, session: Session, subject: str, order: Order, since: float) -> None:
        path, withdrawal = nodes.path_of(subject), nodes.withdrawal_of(subject)
        is_late = since + _LATE_SECONDS < time.time()
        if is_late and any(self._is_later(session, each, since) for each in (path, withdrawal)):
            logger().warning(
                "guard %s: this host's change to %s gives way to a later one in ZooKeeper",
                show(self._name),
                show(subject),
            )
        elif order.content is None:
            session.delete(path)
            with suppress(NoAuthError):
                session.children(nodes.WITHDRAWN)
                self._put(session, withdrawal, self._about)
        else:
            self._put(session, path, nodes.encode(order.content))
        session.forget(nodes.OVERRIDES)
        sent = {subject: order._replace(unsent_since=None)}
        change_orders(self._board, lambda now: now | sent if now.get(subject) == order else now)

    def _is_later(self, session: Session, path: str, since: float) -> bool:
        """Whether somebody else has written it since then."""
        with suppress(NoAuthError):
            if (node := session.get(path)) and node[0] != self._in_doubt.get(path):
                return bool(since < node[1].mtime / 1000)
        return False

    def _put(self, session: Session, path: str, data: bytes) -> None:
        self._in_doubt[path] = data
        session.put(path, data)
        del self._in_doubt[path]

    def _parse_rules(self, data: bytes | None) -> dict[str, Any]:
        tables = nodes.parse_rules(data)
        self._check_rules(tables)
        return tables

    def _read_order(self, session: Session, subject: str) -> Order | None:
        path = nodes.path_of(subject)
        try:
            node = session.get(path)
        except NoAuthError:
            self._complain_once(f"ZooKeeper node {show(path)} is ignored: its ACL forbids reading")
            return _UNUSABLE
        if node is None:
            return None
        parse = self._parse_rules if subject == RULES else nodes.parse_override
        if (content := self._parse(path, node[0], parse)) is None:
            return _UNUSABLE
        until = content.get("until")
        if until is not None and until + _FORGET_SECONDS < time.time():
            with suppress(NoAuthError, NotEmptyError):
                session.delete(path, node[1].version)
        return Order(content, expiry(until, self._attachment.now()))

    def _report_loss(self, session: Session) -> None:
        """They are not put back: this host may have missed their withdrawal."""
        if (node := session.get(nodes.OVERRIDES)) is None:
            return
        if self._tree_made not in (None, node[1].ctime):
            held = read_orders(self._board)[1] or {}
            lost = [s for s in held if held[s].content and not session.get(nodes.path_of(s))]
            if lost:
                subjects = ", ".join(map(show, lost[:_MOST_COMPLAINTS]))
                self._complain(f"ZooKeeper has lost its data; no longer in force: {subjects}")
        self._tree_made = node[1].ctime

    def _receive_orders(self, session: Session) -> None:
        names = sorted(self._children(session, nodes.OVERRIDES, nodes.name_in))
        subjects = [RULES, *(OVERRIDE + name for name in islice(names, MAX_NAMES))]
        found = {subject: self._read_order(session, subject) for subject in subjects}

        def merge(held: Orders) -> Orders:
            merged = {}
            for subject, order in found.items():
                old = held.get(subject)
                if order is not None and old and order.content in (None, old.content):
                    order = old  # the last good one stays; and one that is the same keeps its end
                if order is not None and order.content is not None:
                    merged[subject] = order
            return merged | {each: its for each, its in held.items() if its.unsent_since}

        change_orders(self._board, merge)
