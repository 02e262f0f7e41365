"""Keeps Redis up to date with the host's semaphores, and brings back the slots that it grants.

Every call is the same: a snapshot of one semaphore's tickets, for semaphore.lua. A worker sends one
when it asks for a slot or releases it. The workers take turns to send one while there are waiters,
to renew the holders' slots, and when a worker has died.
"""

import os
import re
import time
import weakref
from contextlib import closing, suppress
from functools import partial
from typing import Protocol

from redis.exceptions import TimeoutError as RedisTimeoutError

from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import key_segment
from pyguard._native.shm.tickets import Tickets, in_use
from pyguard._redis.client import FAILURES, Client
from pyguard._redis.router import CONNECT_SECONDS, Router
from pyguard._redis.settings import Deployment
from pyguard._redis.wire import Call, Reply, Script, Wake, WrongReply
from pyguard._runtime.background import is_uwsgi_parent
from pyguard._runtime.logs import catch_errors
from pyguard._runtime.threads import start_os_thread, unpatched

LIFE_SECONDS = 10.0  # for which a silent host keeps its slots. The times below are shares of it.
_RENEWAL = 0.1
_OVERDUE = 0.05  # past its time, after which a standby sends a snapshot
_LONGEST_POLL = 0.05
_POLL_SECONDS, _POLL_SECONDS_PER_HOST = 0.05, 0.005
# A host's share can pass the fleet's limit, so a slow reply is waited for. After a link has gone
# down for silence, it takes this much longer with no answer for any worker to make an outage.
_GRACE_SECONDS = 1.5
_PATIENCE_SECONDS = 5.0  # past redis_timeout, with no answer and no outage: the caller is refused

_SCRIPT = Script("pyguard._redis", "semaphore.lua")
_NORMAL, _PAUSED = b"0", b"2"  # two of its phases
_REPLY = re.compile(rb"(\d{1,15}) (\d{1,15}) ([012]) ((?:[0-9a-f]{28})*)")


class Store(Protocol):
    hosts: int

    @property
    def attachment(self) -> Attachment: ...
    @property
    def in_outage(self) -> bool: ...
    def router(self) -> Router | None:
        """This process's, or None if it has no login or may start no thread."""

    def count_call(self) -> None: ...
    def count_timeout(self) -> None: ...


class FleetSlots:
    """One guard's calls for all semaphores of its host. It holds its store weakly."""

    def __init__(self, store: Store, deployment: Deployment | None, timeout: float) -> None:
        self._store: Store = weakref.proxy(store)
        self._deployment, self._timeout = deployment, timeout
        self._prefix = store.attachment.prefix
        self._keys: dict[str | None, bytes] = {}
        self._cut_off: dict[bytes, tuple[int, float]] = {}  # the last answer, and since when
        self._standby_in = 0  # the process that has started one

    def ask(self, tickets: Tickets, wake: Wake, *, blocks: bool) -> tuple[int, float]:
        """Send a snapshot with a new ticket. Return its version, and when to give up on a reply."""
        self.start_standby()
        version, call = self._call(tickets, wake)
        if router := self._store.router():
            self._store.count_call()
            if blocks:
                router.link_for(call.key).send_and_read(call, self._timeout)
            else:
                router.link_for(call.key).send(call, is_awaited=True)
        else:
            self._send_alone(call)
        return version, time.monotonic() + self._timeout + _PATIENCE_SECONDS

    def send(self, tickets: Tickets, wake: Wake | None = None) -> None:
        """Send a snapshot, without waiting for the reply."""
        with suppress(ReferenceError):  # the guard is being collected
            if router := self._store.router():
                self._store.count_call()
                router.send(self._call(tickets, wake)[1])
            elif self._deployment:
                self._send_alone(self._call(tickets, wake)[1])

    def poll(self, tickets: Tickets, wake: Wake | None = None) -> None:
        """Send a snapshot if one is due, and no other worker does."""
        if self._deployment and self._is_due(tickets, 0):
            self.send(tickets, wake)

    def keep_up(self) -> None:
        for tickets in self._in_use():
            self.poll(tickets)

    def hosts_in_outage(self, tickets: Tickets) -> int:
        """The hosts that divide the limit while Redis is unavailable, or 0 while it is not."""
        router, key, now = self._store.router(), self._key(tickets), time.monotonic()
        error = router.link_for(key).error if router else None
        if router and not error:
            self._cut_off.pop(key, None)
            return 0
        answered, since = self._cut_off.get(key, (-1, now))
        if answered != tickets.answered:  # other workers may be speaking for this one
            _, since = self._cut_off[key] = tickets.answered, now
        has_failed = error and not isinstance(error, TimeoutError | RedisTimeoutError)
        if (has_failed and self._store.in_outage) or now - since >= _GRACE_SECONDS:
            return self._hosts(tickets)
        return 0

    def time_out(self, tickets: Tickets, version: int) -> None:
        """Stop waiting for a reply, after a last look: the delay may be this process's own."""
        if router := self._store.router():
            router.catch_up(lambda: tickets.answered >= version)
        if tickets.answered < version:
            self._store.count_timeout()

    def start_standby(self) -> None:
        """Start this process's thread that sends the snapshots that no worker's upkeep has.

        Upkeep runs only in a worker that has made a decision, and under gevent only while its hub
        does. A holder's only living sibling may be Celery's parent process, which makes none.
        """
        if self._standby_in != os.getpid() and self._deployment and not is_uwsgi_parent():
            self._standby_in = os.getpid()
            client = self._client(self._deployment)
            try:
                start_os_thread(partial(self._stand_by, client))
            except (RuntimeError, OSError):  # no thread can be started: the next slot tries again
                self._standby_in = 0

    def _stand_by(self, client: Client) -> None:
        """It connects only while snapshots are overdue."""
        sleep, used_at = unpatched("time", "sleep"), 0.0
        send = catch_errors(self._send_overdue, "renewing slots", False, "it continues")
        with closing(client), suppress(ReferenceError):  # the guard is being collected
            while not self._store.attachment.closed:
                sleep(LIFE_SECONDS * _OVERDUE / 2)
                if send(client):
                    used_at = time.monotonic()
                elif time.monotonic() - used_at > LIFE_SECONDS:
                    client.close()

    def _send_overdue(self, client: Client) -> bool:
        has_sent = False
        with suppress(ReferenceError, *FAILURES):  # the workers that use Redis report an outage
            for tickets in self._in_use():
                if self._is_due(tickets, LIFE_SECONDS * _OVERDUE):
                    has_sent, call = True, self._call(tickets, None)[1]
                    self._store.count_call()
                    call.done(client.send(call))
        return has_sent

    def _send_alone(self, call: Call) -> None:
        """Connect for one call, in uWSGI's parent. Without the login, it is left to others."""
        if self._deployment:
            self._store.count_call()
            with closing(self._client(self._deployment)) as client, suppress(*FAILURES):
                call.done(client.send(call))

    def _client(self, deployment: Deployment) -> Client:
        return Client(deployment, max(self._timeout, CONNECT_SECONDS))

    def _in_use(self) -> list[Tickets]:
        attachment = self._store.attachment
        return [] if attachment.closed else [its for its in in_use(attachment.host) if its.name]

    def _is_due(self, tickets: Tickets, overdue: float) -> bool:
        poll = max(_POLL_SECONDS, self._store.hosts * _POLL_SECONDS_PER_HOST)
        poll, renewal = min(poll, LIFE_SECONDS * _LONGEST_POLL), LIFE_SECONDS * _RENEWAL
        return tickets.take_turn(int((poll + overdue) * 1e9), int((renewal + overdue) * 1e9))

    def _hosts(self, tickets: Tickets) -> int:
        """After an outage the count of hosts starts again from one, so the earlier count holds."""
        tickets.hosts = hosts = max(self._store.hosts, tickets.hosts)
        return hosts

    def _key(self, tickets: Tickets) -> bytes:
        if (name := tickets.name) not in self._keys:
            self._keys[name] = b"%bsemaphore:%b" % (self._prefix, key_segment(name or ""))
        return self._keys[name]

    def _call(self, tickets: Tickets, wake: Wake | None) -> tuple[int, Call]:
        version, holders, waiters = tickets.snapshot(self._deployment is not None)
        limit, per_key = tickets.limits
        share = -(-limit // self._hosts(tickets)) if limit >= 0 else -1
        numbers = version, limit, per_key, share, int(LIFE_SECONDS * 1000), tickets.answered
        host = b"%016x" % self._store.attachment.host.identity
        arguments = [host, *(b"%d" % number for number in numbers), holders, waiters]
        done = partial(_on_reply, tickets, version, self._store.hosts, wake)
        return version, _SCRIPT.call([self._key(tickets)], arguments, done)


def _on_reply(tickets: Tickets, version: int, hosts: int, wake: Wake | None, reply: Reply) -> None:
    try:
        if isinstance(reply, bytes):
            if not (found := _REPLY.fullmatch(reply)):
                raise WrongReply
            if found[3] == _NORMAL:
                tickets.hosts = hosts
            if found[3] != _PAUSED:  # that is no answer yet: callers wait for one
                tickets.answer(version, found[4], int(found[1]), int(found[2]))
    finally:
        if wake:
            wake()
