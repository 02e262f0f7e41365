"""Sends the compiled store's script calls to Redis, and reports outages and recoveries."""

import atexit
import logging
import os
import re
import time
import weakref
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from redis.exceptions import AuthenticationError

from pyguard._native.redis.batches import Batches
from pyguard._native.redis.fleet_store import FleetStore
from pyguard._native.redis.script_call import ScriptCall
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import key_segment
from pyguard._redis.router import CONNECT_SECONDS, Router
from pyguard._redis.semaphores import FleetSlots
from pyguard._redis.settings import Deployment
from pyguard._redis.topology import topology_of
from pyguard._redis.upkeep import Upkeep
from pyguard._redis.wire import BUCKET, Call, Reply, Wake, WrongReply
from pyguard._runtime import waiting
from pyguard._runtime.background import is_uwsgi_parent
from pyguard._runtime.libraries import in_greenlet
from pyguard._runtime.logs import fields, logger
from pyguard._runtime.threads import start_daemon
from pyguard.config.errors import show

_FORMAT = 1  # of keys and values
_MOST_KEYS = 4000  # in one call: Lua can pass only 8,000 arguments
_MISCONFIGURED = (
    r"AUTH|WRONGPASS|NOPERM|ACL|user executing|CERTIFICATE|unknown command|know no service|DB index"
)


def key_prefix(name: str) -> bytes:
    return b"pyguard:%d:%b:" % (_FORMAT, key_segment(name))


class NoLoginStore(FleetStore):
    """The store of a process without Redis's login. Other workers write back what it spends."""

    def __init__(self, attachment: Attachment, name: str) -> None:
        super().__init__(attachment, 0, key_prefix(name))
        self.semaphores = FleetSlots(self, None, 0)

    def router(self) -> None:
        return None


class _Session(NamedTuple):
    """What one process has running."""

    router: Router
    upkeep: Upkeep

    def close(self) -> None:
        self.router.close()
        if not self.router.is_inherited():
            self.upkeep.wake()


class RedisStore(FleetStore):
    def __init__(
        self, attachment: Attachment, name: str, deployment: Deployment, timeout: int
    ) -> None:
        # Bound methods would make a cycle, and keep the connections until the collector runs.
        callables = RedisStore._start, RedisStore._send_unawaited, RedisStore._on_debit
        super().__init__(attachment, timeout, key_prefix(name), *callables)
        self.batches = Batches(attachment)
        self._name = name
        self._deployment = deployment
        self._seconds = timeout / 1e9
        self.semaphores = FleetSlots(self, deployment, self._seconds)
        self._sessions: dict[int, _Session] = {}  # by process id
        weakref.finalize(self, _close_all, self._sessions).atexit = False
        self._wakes: dict[ScriptCall, Wake] = {}
        self._has_failed = False  # since this process last heard from Redis
        self._has_warned = False  # it logged this outage as a warning, not yet as an error

    def close(self) -> None:
        self.drain()
        if session := self._sessions.get(os.getpid()):
            session.close()
            session.router.flush_log()
            self.set_connected(False)
            self.end_outage(partial=True)

    def drain(self) -> None:
        """Send this process's last debits: a one-shot job's host may have no other worker."""
        if self in _in_debt and (session := self._sessions.get(os.getpid())):
            session.upkeep.drain(CONNECT_SECONDS + min(self._seconds, CONNECT_SECONDS))
        _in_debt.discard(self)

    def call(self, script_call: ScriptCall) -> None:
        # A greenlet must not block its thread.
        deadline = self._send(script_call, reads=not in_greenlet(), is_awaited=True)
        if script_call.awaited:
            waiting.run(partial(self._until_answered, script_call, deadline))
        if is_uwsgi_parent():
            self._disconnect()

    def await_reply(self, script_call: ScriptCall, wake: Wake) -> waiting.Sleeps:
        deadline = self._send(script_call, is_awaited=True)
        yield from self._until_answered(script_call, deadline, wake)
        if is_uwsgi_parent():
            self._disconnect()

    def send_batch(self, script_call: ScriptCall, then: Wake) -> None:
        self._wakes[script_call] = then
        self.count_call()
        self._send(script_call)

    def router(self) -> Router | None:
        """This process's router. uWSGI's parent keeps none, since it must fork with no thread."""
        if is_uwsgi_parent():
            return None
        self.connect()
        return self._own_session().router

    def debits_are_sent(self) -> None:
        _in_debt.discard(self)
        if self.has_new_debits:  # another thread has just made one
            _in_debt.add(self)

    def _until_answered(
        self, script_call: ScriptCall, deadline: float, wake: Wake
    ) -> waiting.Sleeps:
        router = self._own_session().router
        if not self.serves_requests:
            deadline = router.after_connecting(deadline)
        self._wakes[script_call] = wake
        try:
            while script_call.awaited and (left := deadline - time.monotonic()) > 0:
                yield left
        finally:
            self._wakes.pop(script_call, None)
        if script_call.awaited:
            router.catch_up(lambda: not script_call.awaited)
        if script_call.awaited:
            self.count_timeout()

    def _disconnect(self) -> None:
        """Stop the threads. uWSGI's parent must fork without any, so it connects for each call."""
        self.close()
        if session := self._sessions.get(os.getpid()):
            session.router.join()
        self._sessions.clear()
        self.disconnected = self._has_failed = self._has_warned = False

    def _start(self) -> None:
        if not is_uwsgi_parent():
            self._own_session()

    def _on_debit(self) -> None:
        if session := self._sessions.get(os.getpid()):
            _in_debt.add(self)
            session.upkeep.wake()

    def _own_session(self) -> _Session:
        """This process's session, made on first use. It takes no lock, which a fork could break."""
        if session := self._sessions.get(pid := os.getpid()):
            return session
        topology = topology_of(self._deployment, max(CONNECT_SECONDS, self._seconds))
        store = weakref.proxy(self)  # a thread must not keep a guard alive that nobody else has
        router = Router(topology, self.attachment.prefix, self._seconds, store)
        session = _Session(router, Upkeep(store, router, self._seconds))
        inherited = [*self._wakes]  # once the session is shared, other threads add their own
        if (first := self._sessions.setdefault(pid, session)) is not session:
            return first
        for ancestor in self._sessions.keys() - {pid}:
            self._sessions.pop(ancestor).router.close_sockets()
            self._has_failed = self._has_warned = False
            for script_call in inherited:
                self._wakes.pop(script_call, None)
        try:
            router.start()
            session.upkeep.start()
        except Exception as error:  # no thread can be started, for now
            session.close()
            self.failed(error)
            router.flush_log()
            self._sessions.pop(pid, None)
            self.retry_start()
        return session

    def _send_unawaited(self, script_call: ScriptCall) -> None:
        if is_uwsgi_parent():  # no caller would stay to disconnect
            self.fail(script_call, 0, script_call.size, may_have_run=False)
        else:
            self._send(script_call)

    def _send(
        self, script_call: ScriptCall, *, reads: bool = False, is_awaited: bool = False
    ) -> float:
        """Send the keys together if the server allows it, or else one by one. Return the deadline.

        The timeout starts after sending: among busy threads, that alone can take longer.
        """
        router, size = self._own_session().router, script_call.size
        count = size if size == 1 or (size <= _MOST_KEYS and router.takes_many_keys) else 1
        for first in range(0, size, count):
            key, done = script_call.key(first), partial(self._on_reply, script_call, first, count)
            call = Call(BUCKET, key, count + 3, script_call.pack(first, count), done)
            if reads and count == size:
                return router.link_for(key).send_and_read(call, self._seconds)
            router.link_for(key).send(call, is_awaited=is_awaited)
        return call.sent_at + self._seconds

    def _on_reply(self, script_call: ScriptCall, first: int, count: int, reply: Reply) -> None:
        try:
            if not isinstance(reply, bytes):
                self.fail(script_call, first, count, may_have_run=reply.may_have_run)
            elif not self.answer(script_call, first, count, reply):
                self.fail(script_call, first, count, may_have_run=True)
                raise WrongReply
        finally:
            if self._wakes and not script_call.awaited:
                self._wakes.pop(script_call, _do_nothing)()

    def reached(self) -> None:
        router = self._own_session().router
        if router.is_down:  # it was a late reply
            return
        self.set_connected(True)
        self.disconnected = False
        if is_whole := not router.is_partly_down:
            self._has_failed = self._has_warned = False
        elif self.in_total_outage:
            self.begin_outage(total=False)
        if self.end_outage(partial=is_whole):
            self._log(logging.WARNING, "redis.back", "Redis is back; limits are fleet-wide")

    def failed(self, error: Exception) -> None:
        is_total = self.disconnected = self._own_session().router.is_down
        # An outage ends with its reporter. Unless some worker gets through, it begins again.
        is_own_trouble = is_total and self._has_failed and self.connected
        is_new = not is_own_trouble and self.begin_outage(total=is_total)
        self._has_failed |= is_total
        is_misconfigured = isinstance(error, AuthenticationError) or re.search(
            _MISCONFIGURED, str(error)
        )
        if not is_new and not (is_misconfigured and self._has_warned):
            return
        self._has_warned = not is_misconfigured
        cause = self._deployment.describe(error)
        self._log(
            logging.ERROR if is_misconfigured else logging.WARNING,
            "redis.unavailable",
            "Redis is unavailable (%s); %s follow on_outage until it is back",
            cause,
            "limits" if is_total else "that server's keys",
            error=cause,
            partial=not is_total,
        )

    def warn_of_latency(self, seconds: float) -> None:
        self._log(
            logging.WARNING,
            "redis.slow",
            "Redis takes %d ms to answer, so requests decide without it; "
            "raise redis_timeout, or use exact=False",
            seconds * 1000,
            seconds=seconds,
        )

    def _log(
        self, level: int, event: str, message: str, *arguments: object, **facts: str | float
    ) -> None:
        line = "guard %s: " + message, show(self._name), *arguments
        extra = fields(event, guard=self._name, **facts)
        self._own_session().router.log_later(lambda: logger().log(level, *line, extra=extra))


def _do_nothing() -> None:
    pass


def _close_all(sessions: dict[int, _Session]) -> None:
    """End a dropped store's sessions. The collector may call this from any line of any thread."""
    for session in list(sessions.values()):
        if session.router.is_inherited() or not session.router.is_own_thread():
            session.close()
        else:  # this thread may hold the lock of an event that closing sets
            with suppress(RuntimeError):  # no thread can be started
                start_daemon(session.close, "pyguard-redis")


def _drain_all() -> None:
    for store in list(_in_debt):
        store.drain()


# The stores with debits to send. This keeps one alive that its user has dropped.
_in_debt: set[RedisStore] = set()
atexit.register(_drain_all)
