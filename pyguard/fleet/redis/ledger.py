"""Carries the compiled core's questions to Redis, and tells it when Redis is away."""

import hashlib
import re
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from redis.exceptions import AuthenticationError

from pyguard._native.fleet import FleetLedger
from pyguard._native.host import Attachment
from pyguard._native.question import Question
from pyguard._native.records import key_segment
from pyguard.config.errors import show
from pyguard.fleet.redis.link import Link, ServerError
from pyguard.fleet.redis.settings import Deployment
from pyguard.fleet.redis.topology import topology_of
from pyguard.fleet.redis.wire import BUCKET, HOSTS, Call
from pyguard.logs import logger
from pyguard.waiting import Sleeps

_FORMAT = 1  # of keys and values
_CONNECT_SECONDS = 1.0  # for each step. No request waits this long: they have redis_timeout
_IDLE_SECONDS = 10  # a connection is used at least this often, so that no firewall forgets it
_OUR_FAULT = r"NOAUTH|WRONGPASS|NOPERM|ACL|CERTIFICATE|use redis\+|know no service|DB index"


class RedisLedger(FleetLedger):
    def __init__(
        self, attachment: Attachment, name: str, deployment: Deployment, timeout: int
    ) -> None:
        super().__init__(attachment, timeout)
        prefix = b"pyguard:%d:%b:" % (_FORMAT, key_segment(name))
        attachment.join_fleet(prefix, hashlib.sha256(prefix).digest())
        self._name = name
        self._deployment = deployment
        self._seconds = timeout / 1e9
        self._link: Link | None = None
        self._stop: Callable[[], object] = lambda: None
        self._last_heartbeat = 0.0

    def stats(self) -> dict[str, Any]:
        counts = {"hosts": self.hosts, "calls": self.calls, "outages": self.outages}
        return {"redis": {"in_outage": self.in_outage, **counts}}

    def close(self) -> None:
        if self._link is not None and self.is_started:
            self._stop()
            self.end_outage()

    def consult(self, question: Question, wake: Callable[[], object]) -> Sleeps:
        """Ask, and sleep until there is an answer or there will be none."""
        deadline = time.monotonic() + self._seconds
        errand = self._send(question, wake)
        while errand.unanswered and (left := deadline - time.monotonic()) > 0:
            yield left
        if errand.unanswered and self._link:
            self._link.give_up(lambda: not errand.unanswered)

    def _start(self) -> None:
        if self._link is not None:
            self._link.disown()
        if isinstance(self._stop, weakref.finalize):
            self._stop.detach()
        topology = topology_of(self._deployment, max(_CONNECT_SECONDS, self._seconds))
        # The thread must not keep a guard alive that nobody else has.
        self._link = link = Link(topology, weakref.proxy(self))
        self._stop = stop = weakref.finalize(self, link.close)
        stop.atexit = False
        try:
            link.start()
        except RuntimeError as error:  # no thread can be started
            link.fail(error)

    def _send(self, question: Question, wake: Callable[[], object] | None = None) -> "_Errand":
        assert self._link is not None
        keys, descriptions = question.keys, question.descriptions
        groups = list(self._link.topology.split(keys))
        errand = _Errand(self, question, len(groups), wake)
        deadline = time.monotonic() + self._seconds
        for group in groups:
            arguments = [b"%d" % question.operation, *[descriptions[i] for i in group]]
            done = partial(errand.done, group)
            self._link.send(Call(BUCKET, [keys[i] for i in group], arguments, done, deadline))
        return errand

    def tick(self, *, fresh: bool) -> None:
        """Count the hosts, which also shows whether Redis takes writes in time."""
        now = time.monotonic()
        quiet = now - self._last_heartbeat
        interval = min(max(self.hosts * 0.05, 0.2), 2.0)  # 20 a second from a fleet, up to 40 hosts
        urgent = fresh or quiet > (1 if self.cut_off or self.in_outage else _IDLE_SECONDS)
        if self._link and (self.claim_heartbeat(int(interval * 1e9)) or urgent):
            self._last_heartbeat = now
            attachment = self.attachment
            key, host = attachment.prefix + b"hosts", b"%016x" % attachment.host.identity
            self._link.send(Call(HOSTS, [key], [host], self._heard, now + self._seconds))

    def _heard(self, reply: bytes | None) -> None:
        if reply is None:
            return
        self.hosts = int(reply)
        self.cut_off = False
        if self.end_outage():
            logger().warning("guard %s: Redis is back; limits are fleet-wide", show(self._name))

    def failed(self, error: Exception) -> None:
        was_cut_off, self.cut_off = self.cut_off, True
        if was_cut_off or not self.begin_outage():
            return
        cause = str(error) or type(error).__name__
        if isinstance(error, AuthenticationError):
            cause = f"authentication failed: {cause}"
        needs_a_person = isinstance(error, AuthenticationError) or re.search(_OUR_FAULT, cause)
        for secret in self._deployment.secrets:
            cause = cause.replace(secret, "***")
        log = logger().error if needs_a_person else logger().warning
        log(
            "guard %s: Redis is unavailable (%s); limits follow on_outage until it is back",
            show(self._name),
            re.sub(r"[^ -~]", "?", cause),
        )


class _Errand:
    """Gathers the replies to one question, which on a cluster may come from several servers."""

    __slots__ = ("_ledger", "_question", "_replies", "_wake", "unanswered")

    def __init__(
        self, ledger: RedisLedger, question: Question, calls: int, wake: Callable[[], object] | None
    ) -> None:
        self._ledger = ledger
        self._question = question
        self._wake = wake
        self._replies: dict[int, bytes] = {}
        self.unanswered = calls

    def done(self, group: Sequence[int], reply: bytes | None) -> None:
        size = len(self._question.keys)
        try:
            if reply is not None and len(group) < size:
                words = reply.split()
                for i, position in enumerate(group):
                    self._replies[position] = b" ".join(words[3 * i : 3 * i + 3])
                whole = len(self._replies) == size
                reply = b" ".join(self._replies[i] for i in range(size)) if whole else None
            if reply is not None and not self._ledger.answer(self._question, reply):
                raise ServerError("its reply is not the script's")
        finally:
            self.unanswered -= 1
            if self._wake and not self.unanswered:
                self._wake()
