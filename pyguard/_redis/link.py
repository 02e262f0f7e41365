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
from pyguard._runtime.background import keep_running
from pyguard._runtime.threads import start_daemon

_TICK = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_STEADY = 10  # seconds of good service, after which the pause starts short again
_MOST_REDIRECTS = 5


class Owner(Protocol):
    def tick(self, *, fresh: bool) -> None:
        """Called often while connected; ``fresh`` the first time on new connections."""

    def held_up(self) -> None:
        """A caller could not wait for the connections to be made."""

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
        self._unplaced: list[tuple[Call, Address]] = []  # until their server is connected
        self._threads: list[threading.Thread] = []
        self._connected = False
        self._broken = False  # it has failed, and the thread has yet to start again

    def start(self) -> None:
        self._spawn(self._run)
        if isinstance(self.topology, Sentinel):
            self._spawn(partial(self._follow_primary, self.topology))

    @property
    def is_lost(self) -> bool:
        """Whether the process has closed its descriptors. One socket stands for all."""
        wires = [*self._wires.values()]
        return bool(wires and wires[0].socket.is_lost)

    def close(self) -> None:
        if not self._is_inherited():
            self._closed.set()
            self._drop()

    def join(self) -> None:
        """After ``close``. A thread may first have to finish an attempt to connect."""
        for thread in self._threads:
            thread.join()

    def disown(self) -> None:
        """In a forked child: close its copies of the sockets, saying nothing on them."""
        for wire in self._wires.values():
            wire.socket.close()

    def send(self, call: Call) -> None:
        with self._lock:
            try:
                call.asking = False
                self._place(call, self.topology.address_of(call.keys[0]))
            except OSError as error:
                self.fail(error)

    def give_up(self, is_done: Callable[[], bool]) -> None:
        """A caller's time is up. It may be this process that was held up, so look once more."""
        with self._lock:  # so no calls are added, and the replies come to an end
            if not (is_done() or self._connected or self._broken):
                # Connecting may well take longer. Whether it fails is for the thread to find out.
                self._owner.held_up()
                self._drop_unplaced()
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
        """A forked child runs finalizers, and under gevent our threads, on its parent's sockets."""
        return os.getpid() != self._pid

    def _is_over(self) -> bool:
        return self._is_inherited() or self._closed.is_set()

    def _spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            keep_running(work, "the Redis thread", self._is_over)
            if self._is_inherited():  # threading has forgotten it, and would print an error
                threading.Event().wait()

        self._threads.append(start_daemon(run, "pyguard-redis"))

    def _place(self, call: Call, address: Address) -> None:
        if self._broken:
            call.done(None)
        elif self._connected and address in self._wires:
            self._wires[address].send(call)
        else:
            self._unplaced.append((call, address))

    def _drop_unplaced(self) -> None:
        unplaced, self._unplaced = self._unplaced, []
        for call, _ in unplaced:
            call.done(None)

    def _drop(self) -> None:
        with self._lock:
            self._broken, self._connected = True, False
            self._drop_unplaced()
            calls: list[Call] = []
            for wire in self._wires.values():
                calls += filter(None, wire.pending)
                wire.pending.clear()
                with suppress(OSError):
                    wire.socket.shutdown(socket.SHUT_RDWR)  # it wakes the thread, which closes it
            for call in calls:
                call.done(None)

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._is_over():
            began = time.monotonic()
            try:
                self._serve()
            except Exception as error:
                self.fail(error)
            finally:
                with self._lock:
                    self.disown()
                    self._wires = {}
            if time.monotonic() - began > _STEADY:
                pause = _FIRST_PAUSE
            if self._broken:
                self._closed.wait(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _serve(self) -> None:
        """Return when the connections have failed, or are merely to be made again."""
        self._connect()
        while self._connected and not self._is_over():
            poll = select.poll()
            for wire in self._wires.values():
                poll.register(wire.socket, select.POLLIN)
            tick = time.monotonic() + _TICK
            while self._connected and not self._unplaced and (left := tick - time.monotonic()) > 0:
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
            waiting, self._unplaced = self._unplaced, []
            self._owner.tick(fresh=True)
            for call, _ in waiting:
                self.send(call)

    def _add_wire(self, address: Address) -> None:
        wire = Wire(self.topology.connect(address))
        if self._is_over():
            raise ConnectionAbortedError
        with self._lock:
            self._wires[address] = wire

    def _follow_redirects(self) -> None:
        while unplaced := self._unplaced[:1] if self._connected else []:
            call, address = unplaced[0]
            if address not in self._wires:
                self._add_wire(address)
            with self._lock:
                if self._unplaced[:1] == unplaced:
                    del self._unplaced[0]
                    self._place(call, address)

    def _watch_deadlines(self) -> None:
        """For the calls that nobody waits for."""
        now = time.monotonic()

        def are_on_time() -> bool:
            with self._lock:
                firsts = [next(filter(None, wire.pending), None) for wire in self._wires.values()]
            return all(call is None or call.deadline > now for call in firsts)

        if not are_on_time():
            self.give_up(are_on_time)

    def _receive(self) -> bool:
        """Whether there were any replies."""
        heard = False
        with self._lock:
            try:
                for wire in self._wires.values() if self._connected else ():
                    wire.flush()
                    for line in wire.receive():
                        if self._connected:
                            heard = True
                            self._handle(wire, line)
            except ConnectionResetError as error:
                if any(wire.pending for wire in self._wires.values()):
                    self.fail(error)
                self._connected = False  # servers close idle connections: that is no outage
            except Exception as error:
                self.fail(error)
        return heard

    def _handle(self, wire: Wire, line: bytes) -> None:
        call = wire.pending[0]
        again = call is not None and call.redirects < _MOST_REDIRECTS
        if line.startswith(b"+"):
            wire.pending.popleft()
            if call is not None:
                call.done(line[1:])
        elif call and again and line.startswith(b"-NOSCRIPT"):
            call.redirects += 1
            wire.pending.popleft()
            wire.forget_scripts()
            wire.send(call)
        elif call and again and line.startswith((b"-MOVED ", b"-ASK ")):
            call.redirects += 1
            address = self.topology.redirect(line)
            wire.pending.popleft()
            call.asking = line.startswith(b"-ASK")
            self._place(call, address)
        else:
            raise ServerError(line[:200].removeprefix(b"-").decode("ascii", "replace"))

    def _follow_primary(self, sentinel: Sentinel) -> None:
        """An old primary goes on taking writes until the sentinels reach it, if they ever do."""
        with closing(sentinel.watch()) as has_moved:
            while not self._closed.wait(1) and not self._is_inherited():
                if next(has_moved):
                    self.fail(ConnectionError("the sentinels have chosen another primary"))
