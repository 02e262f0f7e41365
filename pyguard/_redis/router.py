"""A process's links to the servers of a deployment, and which of them gets a call."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Protocol

from redis.exceptions import RedisError

from pyguard._redis import link as links
from pyguard._redis import probe
from pyguard._redis.link import Link
from pyguard._redis.topology import Address, Sentinel, Topology
from pyguard._redis.wire import NOT_SENT, Call, ServerError, is_redirected
from pyguard._runtime.background import run_until
from pyguard._runtime.threads import start_daemon

CONNECT_SECONDS = 1.0  # for each step. No request waits this long: they have redis_timeout
_REFRESH_SECONDS = 1  # the least between two looks at a cluster's slots, or at a sentinel


class Listener(Protocol):
    def failed(self, error: Exception) -> None:
        """A link has gone down, or has failed to come back."""

    def reached(self) -> None:
        """A link has connected."""


class Router:
    """Until the servers are known, calls wait on a link to ``None``, which looks them up."""

    def __init__(
        self, topology: Topology, prefix: bytes, timeout: float, listener: Listener
    ) -> None:
        self.lock = threading.RLock()
        self.closed = threading.Event()
        self.silence = max(links.SILENT_SECONDS, timeout)
        self.is_idle = False  # so it makes no call of its own
        self._first_reply_due = time.monotonic() + CONNECT_SECONDS + timeout
        self._topology, self._prefix, self._listener = topology, prefix, listener
        self._pid = os.getpid()
        self._links: dict[Address, Link] = {None: Link(None, self)}
        self._threads: list[threading.Thread] = []
        self._discovering = threading.Lock()
        self._refreshed_at = 0.0
        self._unlogged: deque[Callable[[], None]] = deque()

    def start(self) -> None:
        self._links[None].start()
        if isinstance(sentinel := self._topology, Sentinel):
            self.spawn(lambda: self._follow_primary(sentinel), self.is_over)

    @property
    def takes_many_keys(self) -> bool:
        """Whether one call may name any keys."""
        return not self._topology.is_cluster and self.link_for(b"").takes_many_keys

    @property
    def is_connected(self) -> bool:
        return all(link.is_connected for link in self._all())

    @property
    def is_down(self) -> bool:
        return all(link.error for link in self._all())

    @property
    def is_partly_down(self) -> bool:
        return any(link.error for link in self._all())

    def after_connecting(self, deadline: float) -> float:
        """A deadline outside a request, where a process's first call also has time to connect."""
        return deadline if self.is_connected else max(deadline, self._first_reply_due)

    def link_for(self, key: bytes) -> Link:
        address = self._topology.address_of(key)
        return self._links.get(address) or self._link_to(address)

    def send(self, call: Call) -> None:
        if self.closed.is_set():
            call.done(NOT_SENT)
        else:
            call.asking = False
            self.link_for(call.key).send(call)

    def catch_up(self, is_done: Callable[[], bool]) -> None:
        """Read the replies that have arrived: a timeout may be this process's own delay."""
        if self.is_inherited():  # a greenlet was waiting at the fork: the replies are the parent's
            return
        with self.lock:  # so no calls are added, and the replies come to an end
            for link in self._all():
                while not is_done() and link.receive():  # under TLS, one record at a time
                    pass

    def close(self) -> None:
        if not self.is_inherited():
            with self.lock:
                self.closed.set()
                for link in self._all():
                    link.close()

    def join(self) -> None:
        """Wait for the threads after ``close``. One may first finish an attempt to connect."""
        for thread in self._threads:
            thread.join()

    def close_sockets(self) -> None:
        for link in self._all():
            link.close_socket()

    def is_inherited(self) -> bool:
        """Whether this is a forked child, where finalizers and gevent's threads still run."""
        return os.getpid() != self._pid

    def is_own_thread(self) -> bool:
        idents = [thread.ident for thread in self._threads if thread.is_alive()]
        return threading.get_ident() in idents

    def is_over(self) -> bool:
        return self.is_inherited() or self.closed.is_set()

    def spawn(self, work: Callable[[], None], is_over: Callable[[], bool]) -> None:
        def run() -> None:
            run_until(work, "the Redis thread", is_over)
            if self.is_inherited():  # threading has forgotten it, and would print an error
                threading.Event().wait()

        thread = start_daemon(run, "pyguard-redis")
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def connect(self, link: Link) -> probe.Probed | None:
        """Connect a link, or return None if its server no longer holds any keys."""
        if link.address is None or link.attempts:
            try:
                self._discover()
            except (RedisError, OSError):
                if link.address is None:  # otherwise the server may well still be the right one
                    raise
        if self._links.get(link.address) is not link or self.is_over():
            return None
        was_cluster = self._topology.is_cluster
        probed = probe.connect(self._topology, link.address, self._prefix, self.silence)
        if self._topology.is_cluster and not was_cluster:
            with suppress(RedisError, OSError):
                self._discover()
        return probed

    def redirect(self, call: Call, error: ServerError, link: Link) -> bool:
        """Send a call where the server says. False if it says none, or the call cannot go."""
        if not is_redirected(call, error):
            return False
        try:
            address = self._topology.redirect(str(error), link.address)
        except OSError:
            return False
        self._link_to(address).send(call)
        if not call.asking and time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()  # one slot seldom moves alone
            with suppress(RuntimeError):  # no thread can be started
                self._refresh_in_background()
        return True

    def report(self, link: Link) -> None:
        with suppress(Exception):  # the listener is being collected
            if link.error:
                self._listener.failed(link.error)
            else:
                self._listener.reached()

    def log_later(self, log: Callable[[], None]) -> None:
        """Have a link's thread log, without the lock: a handler may be slow, or use a limiter."""
        self._unlogged.append(log)
        for link in self._all():
            link.wake()

    def flush_log(self) -> None:
        while self._unlogged and not self.is_inherited():
            with suppress(Exception):  # a handler raised, or another thread took the line
                self._unlogged.popleft()()

    def _all(self) -> list[Link]:
        return [*self._links.values()]

    def _link_to(self, address: Address) -> Link:
        with self.lock:
            if (link := self._links.get(address)) is None:
                link = self._links[address] = Link(address, self)
                try:
                    link.close() if self.closed.is_set() else link.start()
                except (RuntimeError, OSError):  # no thread can be started: the next call tries
                    self._links.pop(address).close()
            return link

    def _discover(self) -> None:
        with self._discovering:
            addresses = self._topology.discover()
            if self.is_inherited():
                return
            with self.lock:
                for address in addresses:
                    self._link_to(address)
                gone = [self._links.pop(address) for address in self._links.keys() - addresses]
                for link in gone:
                    link.retire()
                if any(link.error for link in gone) and self.is_connected:
                    self.report(self._all()[0])  # a failed server's keys have moved to these

    def _refresh_in_background(self) -> None:
        once = [True]

        def refresh() -> None:
            once.clear()
            with suppress(RedisError, OSError):
                self._discover()

        self.spawn(refresh, lambda: not once)

    def _follow_primary(self, sentinel: Sentinel) -> None:
        """Move on a failover: an old primary takes writes until the sentinels reach it."""
        with closing(sentinel.watch()) as has_moved:
            while not self.closed.wait(_REFRESH_SECONDS) and not self.is_inherited():
                if not self.is_idle and next(has_moved):
                    self._discover()
