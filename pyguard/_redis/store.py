"""Sends the compiled store's script calls to Redis, and detects outages and recoveries."""

import os
import re
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from redis.exceptions import AuthenticationError

from pyguard._native.redis.fleet_store import FleetStore
from pyguard._native.redis.script_call import ScriptCall
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import key_segment
from pyguard._redis.link import Link, ServerError
from pyguard._redis.settings import Deployment
from pyguard._redis.topology import topology_of
from pyguard._redis.wire import BUCKET, HOSTS, PROBE, Call
from pyguard._runtime.background import is_uwsgi_parent
from pyguard._runtime.logs import logger
from pyguard._runtime.waiting import Sleeps
from pyguard.config.errors import show

_FORMAT = 1  # of keys and values
_CONNECT_SECONDS = 1.0  # for each step. No request waits this long: they have redis_timeout
_IDLE_SECONDS = 10  # a connection is used at least this often, so that no firewall forgets it
_MISCONFIGURED = (
    r"AUTH|WRONGPASS|NOPERM|ACL|user executing|CERTIFICATE|unknown command|use redis\+"
    r"|know no service|DB index"
)


def _key_prefix(name: str) -> bytes:
    return b"pyguard:%d:%b:" % (_FORMAT, key_segment(name))


class NoLoginStore(FleetStore):
    """The store of a process without Redis's login: always in the local fallback, by itself."""

    def __init__(self, attachment: Attachment, name: str) -> None:
        super().__init__(attachment, 0, _key_prefix(name))


class RedisStore(FleetStore):
    def __init__(
        self, attachment: Attachment, name: str, deployment: Deployment, timeout: int
    ) -> None:
        # Bound methods would make a cycle, and keep the connections until the collector runs.
        start, send = RedisStore._start, RedisStore._send
        super().__init__(attachment, timeout, _key_prefix(name), start, send)
        self._name = name
        self._deployment = deployment
        self._seconds = timeout / 1e9
        self._links: dict[int, Link] = {}  # by process id
        weakref.finalize(self, _close_all, self._links).atexit = False
        self._last_heartbeat = 0.0
        self._unprobed: set[bytes] = set()  # a key for each server that has yet to pass its probe
        self._has_failed = False  # since this process last heard from Redis
        self._has_warned = False  # it logged this outage as a warning, not yet as an error

    def close(self) -> None:
        if link := self._links.get(os.getpid()):
            link.close()
            self.set_connected(False)
            self.end_outage()

    def await_reply(self, script_call: ScriptCall, wake: Callable[[], object]) -> Sleeps:
        """Send a call, and yield the seconds to sleep until it is answered, fails or times out."""
        pending = self._send(script_call, wake)
        # The timeout starts after sending: among busy threads, that alone can take longer.
        deadline = time.monotonic() + self._seconds
        while pending.unanswered and (left := deadline - time.monotonic()) > 0:
            yield left
        if pending.unanswered:
            self._own_link().give_up(lambda: not pending.unanswered)
        if is_uwsgi_parent():
            self._disconnect()

    def _disconnect(self) -> None:
        """Stop the thread. uWSGI's parent must fork without one, so it connects for each call."""
        self.close()
        if link := self._links.get(os.getpid()):
            link.join()
        self._links.clear()
        self.disconnected = self._has_failed = self._has_warned = False

    def _start(self) -> None:
        if not is_uwsgi_parent():
            self._own_link()

    def _own_link(self) -> Link:
        """This process's link, made on first use. It takes no lock, which a fork could break."""
        pid = os.getpid()
        if link := self._links.get(pid):
            if not link.is_lost:
                return link
            self._discard(link)  # its thread is asleep on the lost socket, and cannot be woken
        topology = topology_of(self._deployment, max(_CONNECT_SECONDS, self._seconds))
        # The thread must not keep a guard alive that nobody else has.
        link = Link(topology, weakref.proxy(self))
        if (first := self._links.setdefault(pid, link)) is not link:
            return first
        for ancestor in self._links.keys() - {pid}:
            self._links.pop(ancestor).close_sockets()
            self._has_failed = self._has_warned = False
        try:
            link.start()
        except Exception as error:  # no thread can be started, for now
            link.fail(error)
            self._discard(link)
            self.retry_start()
        return link

    def _discard(self, link: Link) -> None:
        link.close()
        if self._links.get(pid := os.getpid()) is link:
            self._links.pop(pid, None)

    def _send(
        self, script_call: ScriptCall, wake: Callable[[], object] | None = None
    ) -> "_PendingReplies":
        if wake is None and is_uwsgi_parent():  # no caller would stay to disconnect
            return _PendingReplies(self, script_call, 0, None)
        link = self._own_link()
        keys, descriptions = script_call.keys, script_call.descriptions
        if len(keys) == 1:  # the usual case, which needs no grouping by slot
            pending = _PendingReplies(self, script_call, 1, wake)
            arguments = [b"%d" % script_call.operation, descriptions[0]]
            link.send(Call(BUCKET, keys, arguments, partial(pending.done, (0,)), self._seconds))
            return pending
        groups = list(link.topology.split(keys))
        pending = _PendingReplies(self, script_call, len(groups), wake)
        for group in groups:
            arguments = [b"%d" % script_call.operation, *[descriptions[i] for i in group]]
            done = partial(pending.done, group)
            link.send(Call(BUCKET, [keys[i] for i in group], arguments, done, self._seconds))
        return pending

    def tick(self, *, fresh: bool) -> None:
        """Send the heartbeat, which counts the hosts and shows whether Redis takes writes."""
        link, now = self._own_link(), time.monotonic()
        if fresh:
            # While any server would refuse buckets, the outage has not ended.
            self._unprobed = set(link.topology.key_on_each(self.attachment.prefix + b"probe"))
            for key in list(self._unprobed):
                link.send(Call(PROBE, [key], [], partial(self._on_probe, key), self._seconds))
        quiet = now - self._last_heartbeat
        interval = min(max(self.hosts * 0.05, 0.2), 2.0)  # 20 a second from a fleet, up to 40 hosts
        urgent = fresh or quiet > (1 if self.disconnected or self.in_outage else _IDLE_SECONDS)
        if self.take_heartbeat_turn(int(interval * 1e9)) or urgent:
            self._last_heartbeat = now
            attachment = self.attachment
            key, host = attachment.prefix + b"hosts", b"%016x" % attachment.host.identity
            link.send(Call(HOSTS, [key], [host], self._on_heartbeat, self._seconds))

    def _on_probe(self, key: bytes, reply: bytes | None) -> None:
        if reply is not None:
            self._unprobed.discard(key)

    def _on_heartbeat(self, reply: bytes | None) -> None:
        if reply is None:
            return
        self.hosts = int(reply)
        if self._unprobed:
            return
        self.set_connected(True)
        self.disconnected = self._has_failed = self._has_warned = False
        if self.end_outage():
            logger().warning("guard %s: Redis is back; limits are fleet-wide", show(self._name))

    def connect_is_slow(self) -> None:
        """Put only this process in the local fallback: other workers may be connected."""
        self.disconnected = True

    def failed(self, error: Exception) -> None:
        had_failed = self._has_failed
        self._has_failed = self.disconnected = True
        cause = self._deployment.describe(error)
        is_misconfigured = isinstance(error, AuthenticationError) or re.search(
            _MISCONFIGURED, str(error)
        )
        # An outage ends with its reporter. Unless some worker gets through, it begins again.
        is_new = not (had_failed and self.connected) and self.begin_outage()
        if not is_new and not (is_misconfigured and self._has_warned):
            return
        self._has_warned = not is_misconfigured
        log = logger().error if is_misconfigured else logger().warning
        log(
            "guard %s: Redis is unavailable (%s); limits follow on_outage until it is back",
            show(self._name),
            cause,
        )


def _close_all(links: dict[int, Link]) -> None:
    for link in list(links.values()):
        link.close()


@dataclass(slots=True, eq=False)
class _PendingReplies:
    """Gathers the replies to one script call, which on a cluster may come from several servers."""

    store: RedisStore
    script_call: ScriptCall
    unanswered: int
    wake: Callable[[], object] | None
    replies: dict[int, bytes] = field(default_factory=dict)  # by the position of the key

    def done(self, group: Sequence[int], reply: bytes | None) -> None:
        size = len(self.script_call.keys)
        try:
            if reply is not None and len(group) < size:
                words = reply.split()
                for i, position in enumerate(group):
                    self.replies[position] = b" ".join(words[4 * i : 4 * i + 4])
                is_complete = len(self.replies) == size
                reply = b" ".join(self.replies[i] for i in range(size)) if is_complete else None
            if reply is not None and not self.store.answer(self.script_call, reply):
                raise ServerError("its reply is not the script's")
        finally:
            self.unanswered -= 1
            if self.wake and not self.unanswered:
                self.wake()
