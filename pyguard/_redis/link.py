"""A process's connections to Redis, and the thread that makes them and reads from them.

Callers write their own calls and never wait here. The first failure of any kind fails every call
in flight and ends the connections; nothing is sent twice, since it may have been carried out.
"""

import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Protocol

from pyguard._redis.topology import Address, Sentinel, Topology
from pyguard._redis.wire import Call, Wire
from pyguard._runtime.background import run_until
from pyguard._runtime.threads import start_daemon

_TICK = 0.1
_MIN_BACKOFF, _MAX_BACKOFF = 0.25, 2.0
_STEADY_SECONDS = 10  # of good service, after which the backoff starts short again
_MAX_REDIRECTS = 5


class Owner(Protocol):
    def tick(self, *, fresh: bool) -> None:
        """Called every 0.1 s while connected; ``fresh`` the first time on new connections."""

    def connect_is_slow(self) -> None:
        """Called when a caller times out while the connections are still being made."""

    def failed(self, error: Exception) -> None: ...


class ServerError(Exception):
    """Redis's own error reply."""


class Link:
    def __init__(self, topology: Topology, owner: Owner) -> None:
        self.topology = topology
        self._owner = owner
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._wires: dict[Address, Wire] = {}
        self._queued: list[tuple[Call, Address]] = []  # until their server is connected
        self._threads: list[threading.Thread] = []
        self._connected = False
        self._broken = False  # it has failed, and the thread has yet to start again

    def start(self) -> None:
        self._spawn(self._run)
        if isinstance(self.topology, Sentinel):
            self._spawn(partial(self._follow_primary, self.topology))

    @property
    def is_lost(self) -> bool:
        """Whether the process has closed our descriptors. Checking one socket is enough."""
        wires = [*self._wires.values()]
        return bool(wires and wires[0].socket.is_lost)

    def close(self) -> None:
        if not self._is_inherited():
            self._closed.set()
            self._drop()

    def join(self) -> None:
        """Wait for the threads after ``close``. One may first finish an attempt to connect."""
        for thread in self._threads:
            thread.join()

    def close_sockets(self) -> None:
        """Close this process's descriptors. It sends nothing, so a forked child may call it."""
        for wire in self._wires.values():
            wire.socket.close()

    def send(self, call: Call) -> None:
        with self._lock:
            try:
                call.asking = False
                self._route(call, self.topology.address_of(call.keys[0]))
            except OSError as error:
                self.fail(error)

    def give_up(self, is_done: Callable[[], bool]) -> None:
        """Handle a timeout. Read pending replies first: the delay may be this process's own."""
        with self._lock:  # so no calls are added, and the replies come to an end
            if not (is_done() or self._connected or self._broken):
                # Connecting may take longer than redis_timeout. Only the thread says it failed.
                self._owner.connect_is_slow()
                self._drop_queued()
            while not is_done():
                if not self._receive():  # under TLS it reads one record at a time
                    self.fail(TimeoutError("no answer within redis_timeout"))
                    return

    def fail(self, error: Exception) -> None:
        if self._is_inherited():
            return
        with self._lock:
            if not self._broken and not self._closed.is_set():
                with suppress(Exception):  # the owner is being collected, or a log handler raised
                    self._owner.failed(error)
            self._drop()

    def _is_inherited(self) -> bool:
        """Whether this is a forked child, where finalizers and gevent's threads still run."""
        return os.getpid() != self._pid

    def _should_stop(self) -> bool:
        return self._is_inherited() or self._closed.is_set()

    def _spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            run_until(work, "the Redis thread", self._should_stop)
            if self._is_inherited():  # threading has forgotten it, and would print an error
                threading.Event().wait()

        self._threads.append(start_daemon(run, "pyguard-redis"))

    def _route(self, call: Call, address: Address) -> None:
        if self._broken:
            call.done(None)
        elif self._connected and address in self._wires:
            self._wires[address].send(call)
        else:
            self._queued.append((call, address))

    def _drop_queued(self) -> None:
        queued, self._queued = self._queued, []
        for call, _ in queued:
            call.done(None)

    def _drop(self) -> None:
        with self._lock:
            self._broken, self._connected = True, False
            self._drop_queued()
            calls: list[Call] = []
            for wire in self._wires.values():
                calls += filter(None, wire.pending)
                wire.pending.clear()
                with suppress(OSError):
                    wire.socket.shutdown(socket.SHUT_RDWR)  # it wakes the thread, which closes it
            for call in calls:
                call.done(None)

    def _run(self) -> None:
        backoff = _MIN_BACKOFF
        while not self._should_stop():
            began = time.monotonic()
            try:
                self._serve()
            except Exception as error:
                self.fail(error)
            finally:
                with self._lock:
                    self.close_sockets()
                    self._wires = {}
            if time.monotonic() - began > _STEADY_SECONDS:
                backoff = _MIN_BACKOFF
            if self._broken:
                self._closed.wait(backoff)
                backoff = min(backoff * 1.5, _MAX_BACKOFF)

    def _serve(self) -> None:
        """Connect and read replies, until the connections fail or the server closes one."""
        self._connect()
        while self._connected and not self._should_stop():
            poll = select.poll()
            for wire in self._wires.values():
                poll.register(wire.socket, select.POLLIN)
            tick = time.monotonic() + _TICK
            while self._connected and not self._queued and (left := tick - time.monotonic()) > 0:
                poll.poll(left * 1000)
                if self._is_inherited():
                    return
                self._receive()
            self._follow_redirects()
            self._watch_deadlines()
            if self._connected:
                self._owner.tick(fresh=False)

    def _connect(self) -> None:
        self._broken = False
        for address in self.topology.discover():
            self._add_wire(address)
        with self._lock:
            # A caller may have given up meanwhile, which is no fault of these connections.
            self._broken, self._connected = False, True
            waiting, self._queued = self._queued, []
            self._owner.tick(fresh=True)
            for call, _ in waiting:
                self.send(call)

    def _add_wire(self, address: Address) -> None:
        wire = Wire(self.topology.connect(address))
        if self._should_stop():
            raise ConnectionAbortedError
        with self._lock:
            self._wires[address] = wire

    def _follow_redirects(self) -> None:
        while queued := self._queued[:1] if self._connected else []:
            call, address = queued[0]
            if address not in self._wires:
                self._add_wire(address)
            with self._lock:
                if self._queued[:1] == queued:
                    del self._queued[0]
                    self._route(call, address)

    def _watch_deadlines(self) -> None:
        """Time out the calls that no caller waits for."""
        now = time.monotonic()

        def are_on_time() -> bool:
            with self._lock:
                firsts = [next(filter(None, wire.pending), None) for wire in self._wires.values()]
            return all(call is None or call.deadline > now for call in firsts)

        if not are_on_time():
            self.give_up(are_on_time)

    def _receive(self) -> bool:
        """Handle the replies that have arrived, and return whether there were any."""
        received = False
        with self._lock:
            try:
                for wire in self._wires.values() if self._connected else ():
                    wire.flush()
                    for line in wire.receive():
                        if self._connected:
                            received = True
                            self._handle(wire, line)
            except ConnectionResetError as error:
                if any(wire.pending for wire in self._wires.values()):
                    self.fail(error)
                self._connected = False  # servers close idle connections: that is no outage
            except Exception as error:
                self.fail(error)
        return received

    def _handle(self, wire: Wire, line: bytes) -> None:
        call = wire.pending[0]
        again = call is not None and call.redirects < _MAX_REDIRECTS
        if line.startswith(b"+"):
            wire.pending.popleft()
            if call is not None:
                call.done(line[1:])
        elif call and again and line.startswith(b"-NOSCRIPT"):
            call.redirects += 1
            wire.pending.popleft()
            wire.loaded.clear()
            wire.send(call)
        elif call and again and line.startswith((b"-MOVED ", b"-ASK ")):
            call.redirects += 1
            address = self.topology.redirect(line)
            wire.pending.popleft()
            call.asking = line.startswith(b"-ASK")
            self._route(call, address)
        else:
            raise ServerError(line[:200].removeprefix(b"-").decode("ascii", "replace"))

    def _follow_primary(self, sentinel: Sentinel) -> None:
        """Reconnect on a failover: an old primary takes writes until the sentinels reach it."""
        with closing(sentinel.watch()) as has_moved:
            while not self._closed.wait(1) and not self._is_inherited():
                if next(has_moved):
                    self.fail(ConnectionError("the sentinels have chosen another primary"))
