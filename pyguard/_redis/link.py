"""A process's connection to one server, and the thread that makes it.

Callers write their own calls. One thread at a time reads the replies, for all: a caller that would
block anyway, which saves waking another thread, or else the link's own. Nothing is sent twice,
unless the server has said that it did not run it.

The link is *down* after an error reply, a failure to connect, or half a second in which a call has
had no reply. It then takes no new calls, waits a little for late replies, and connects again.
"""

import random
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from pyguard._redis.probe import Probed
from pyguard._redis.topology import Address
from pyguard._redis.wire import LOST, NOT_SENT, Call, Reply, ServerError, Wire, needs_source
from pyguard._runtime.threads import Wakeup

SILENT_SECONDS = 0.5
_LATE_SECONDS = 1.5  # more, for replies that say what became of the calls
_TICK, _IDLE_TICK = 0.05, 1.0
_STALE_SECONDS = 0.001  # after which an unwatched connection is checked before it is used
_MIN_BACKOFF, _MAX_BACKOFF = 0.05, 2.0
_STEADY_SECONDS = 10  # of good service, after which the backoff starts short again
_jitter = random.SystemRandom()  # the app may have seeded the shared generator
_CALLER, _THREAD = "a caller", "the thread"


class Owner(Protocol):
    lock: threading.RLock  # for all of its links, since a reply on one may cause a call on another
    silence: float  # the seconds without a reply that put a link down
    is_idle: bool

    def spawn(self, work: Callable[[], None], is_over: Callable[[], bool]) -> None: ...
    def is_inherited(self) -> bool: ...
    def connect(self, link: "Link") -> Probed | None: ...
    def send(self, call: Call) -> None: ...
    def redirect(self, call: Call, error: ServerError, link: "Link") -> bool: ...
    def report(self, link: "Link") -> None: ...
    def flush_log(self) -> None: ...


class Link:
    def __init__(self, address: Address, owner: Owner) -> None:
        self.address = address
        self.error: Exception | None = None  # why it is down
        self.takes_many_keys = False
        self.attempts = 0  # to connect
        self._owner, self._lock = owner, owner.lock
        self._wire: Wire | None = None
        self._queued: list[Call] = []  # until it is connected
        self._reader: str | None = None
        self._callers_read = False  # the last caller could, so the thread lets the next one
        self._read_at = 0.0
        self._suspect = 0.0  # when the call was sent that was last found overdue
        self._is_receiving = False  # a late reply may need a refund, even while the link is down
        self._is_retired = False
        self._thread = object()  # a token: any other thread ends
        self._due = Wakeup()  # the thread has something to do

    @property
    def is_connected(self) -> bool:
        return self._wire is not None and self.error is None

    def start(self) -> None:
        earlier = self._thread
        token = self._thread = object()
        try:
            self._owner.spawn(lambda: self._run(token), lambda: self._is_over(token))
        except Exception:
            self._thread = earlier
            raise

    def wake(self) -> None:
        self._due.set()

    def retire(self) -> None:
        """End once the calls in flight have their replies. Others go to the key's new server."""
        self._is_retired = True
        queued, self._queued = self._queued, []
        for call in queued:
            self._owner.send(call)
        self._due.set()

    def close(self) -> None:
        with self._lock:
            self._is_retired, self.error = True, self.error or NOT_SENT
            self._fail_queued()
            self._drop()

    def close_socket(self) -> None:
        """Close this process's descriptor. It sends nothing, so a forked child may call it."""
        if self._wire:
            self._wire.socket.close()

    def send(self, call: Call, *, is_awaited: bool = False) -> None:
        """Send a call without blocking. ``is_awaited`` is for a caller that cannot read."""
        with self._lock:
            self._callers_read &= not is_awaited
            self._send(call)

    def send_and_read(self, call: Call, seconds: float) -> float:
        """Send a call. Unless another thread is reading, read until its reply, or that long.

        Return the deadline, which a redirect does not move.
        """
        wire = None
        try:
            with self._lock:
                self._callers_read = True
                if self._reader is None and self._wire and not self._wire.pending:
                    wire, self._reader = self._wire, _CALLER
                self._send(call)
                deadline = call.sent_at + seconds
            while wire and wire is self._wire and call.is_pending and not call.attempts:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                wire.wait(left)
                self.receive()
        finally:
            if wire:
                with self._lock:
                    if wire is self._wire:
                        self._reader = None
                        if wire.pending:
                            self._due.set()
        return deadline

    def receive(self) -> bool:
        """Handle the replies that have arrived, and return whether anything had."""
        with self._lock:
            if (wire := self._wire) is None:
                return False
            was_receiving, self._is_receiving = self._is_receiving, True
            try:
                has_read = wire.read()
                self._read_at = time.monotonic()
                while wire is self._wire and (answer := wire.next_answer()):
                    call, reply = answer
                    if type(reply) is bytes:
                        call.done(reply)
                    else:
                        self._handle_error(call, reply)
            except BaseException as error:
                # Even after a signal handler's exception, replies might no longer match calls.
                self._drop()
                if isinstance(error, ConnectionResetError | BrokenPipeError):
                    return False  # servers close connections: an outage begins if a new one fails
                if not isinstance(error, OSError | ServerError):
                    raise
                self._go_down(error)
                return False
            finally:
                self._is_receiving = was_receiving
            return has_read

    def _send(self, call: Call) -> None:
        now = call.sent_at = time.monotonic()
        if self._wire and not self._wire.pending and now - self._read_at > _STALE_SECONDS:
            self.receive()
        # Only a failure to connect is an outage, however slow it is.
        is_slow = self._queued and now - self._queued[0].sent_at > self._owner.silence
        if self._is_retired and self.error is not NOT_SENT:
            self._owner.send(call)
        elif (self.error and not (self._is_receiving and self._wire)) or is_slow:
            call.done(NOT_SENT)
        elif not (self._wire and self._write(self._wire, call)):
            self._queued.append(call)
            self._due.set()
        elif self._reader is None:
            self._due.set()

    def _write(self, wire: Wire, call: Call) -> bool:
        try:
            wire.send(call)
        except OSError:
            self._drop()
            return False
        except BaseException:
            self._drop()
            raise
        return True

    def _handle_error(self, call: Call, error: Reply) -> None:
        assert isinstance(error, ServerError)
        if needs_source(call, error):
            self._send(call)
        elif not self._owner.redirect(call, error, self):
            self._go_down(error)
            call.done(error)

    def _go_down(self, error: Exception) -> None:
        if self.error is None:
            self._report(error)
        self._fail_queued()
        self._due.set()

    def _report(self, error: Exception) -> None:
        if not self._is_retired:
            self.error = error
            self._owner.report(self)

    def _fail_queued(self) -> None:
        queued, self._queued = self._queued, []
        for call in queued:
            call.done(NOT_SENT)

    def _drop(self) -> None:
        """End the connection. The thread closes the socket, once nobody waits on it."""
        wire, self._wire, self._reader = self._wire, None, None
        self._due.set()
        if wire is None:
            return
        if wire.socket.is_lost and not self._is_retired:
            # The thread may be asleep on that descriptor. With no other to be had, it wakes later.
            with suppress(RuntimeError, OSError):
                self.start()
        with suppress(OSError):
            wire.socket.shutdown(socket.SHUT_RDWR)
        while wire.pending:
            call = wire.pending.popleft()
            call.is_pending = False
            call.done(LOST)

    def _is_over(self, token: object) -> bool:
        is_done = self._is_retired and self._wire is None
        return is_done or token is not self._thread or self._owner.is_inherited()

    def _run(self, token: object) -> None:
        backoff = _MIN_BACKOFF
        while not self._is_over(token):
            if self._owner.is_idle and not (self._queued or self.error):
                self._sleep(_IDLE_TICK)
                continue
            began = time.monotonic()
            if wire := self._connect():
                try:
                    self._serve(wire, token)
                finally:
                    self._end(wire)
            if time.monotonic() - began > _STEADY_SECONDS:
                backoff = _MIN_BACKOFF
            # With jitter, or a fleet's workers would all come back at the same moment.
            until = time.monotonic() + (backoff * _jitter.uniform(0.5, 1) if self.error else 0)
            until = max(until, began + _MIN_BACKOFF)
            while not self._is_over(token) and (left := until - time.monotonic()) > 0:
                self._sleep(left)
            backoff = min(backoff * 2, _MAX_BACKOFF)

    def _end(self, wire: Wire) -> None:
        if not self._owner.is_inherited():
            with self._lock:
                if wire is self._wire:
                    self._drop()
                wire.socket.close()

    def _sleep(self, seconds: float) -> None:
        self._owner.flush_log()
        self._due.wait(seconds)

    def _connect(self) -> Wire | None:
        try:
            probed = self._owner.connect(self)
        except Exception as error:
            if not self._owner.is_inherited():
                with self._lock:
                    self._report(error.with_traceback(None))
                self._owner.flush_log()  # first, since a job may exit once its call has failed
                with self._lock:
                    self._fail_queued()
            return None
        finally:
            self.attempts += 1
        if probed is None or self._owner.is_inherited():
            return None
        with self._lock:
            if not self._is_retired:
                self._wire, self.takes_many_keys = probed
                self.error, self._read_at = None, time.monotonic()
                self._owner.report(self)
                queued, self._queued = self._queued, []
                for call in queued:
                    self._send(call)
        return probed.wire

    def _serve(self, wire: Wire, token: object) -> None:
        """Read replies whenever no caller does, until the connection is of no more use."""
        while not self._is_over(token):
            with self._lock:
                if wire is not self._wire:
                    return
                if self._reader is _THREAD:
                    self.receive()
                if not self._check_silence(wire):
                    return
                if self._reader is not _CALLER:
                    is_needed = wire.pending or not (self._callers_read or self._owner.is_idle)
                    self._reader = _THREAD if is_needed else None
                reads = self._reader is _THREAD
            if reads:
                self._owner.flush_log()
                wire.wait(_TICK if wire.pending else 2 * _TICK)
            else:
                self._sleep(_IDLE_TICK)

    def _check_silence(self, wire: Wire) -> bool:
        """Go down if a call has waited too long. Return whether the connection is still of use."""
        overdue = time.monotonic() - self._owner.silence
        # The delay may be this process's own, so first read all that has arrived.
        while wire.pending and wire.pending[0].sent_at < overdue and self._reader is _THREAD:
            if not self.receive() and wire is self._wire:
                if self._suspect != wire.pending[0].sent_at:  # the machine may have stood still
                    self._suspect = wire.pending[0].sent_at
                    return True
                self._go_down(TimeoutError(f"no answer for {self._owner.silence:g} s"))
                return wire.pending[0].sent_at > overdue - _LATE_SECONDS if wire.pending else False
        return wire is self._wire and bool(wire.pending or not (self.error or self._is_retired))
