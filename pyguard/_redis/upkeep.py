"""The calls that no request waits for: debits, semaphores' snapshots, and the count of hosts."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Protocol

from pyguard._native.redis.batches import Batches
from pyguard._native.redis.script_call import ScriptCall
from pyguard._native.shm.host import Attachment
from pyguard._redis.router import Router
from pyguard._redis.semaphores import FleetSlots
from pyguard._redis.wire import HOSTS, Reply, Wake, WrongReply
from pyguard._runtime.activity import Activity
from pyguard._runtime.threads import Wakeup

_TICK = 0.1
GATHER_SECONDS = 0.02  # from a debit to its batch
_WINDOW = 8  # batches in flight, which a request's call may have to wait behind
_RETRY_SECONDS = 0.25  # between batches of backlog, while some of it cannot be sent
_QUIET_SECONDS = 10  # each worker of an active host calls this often, to find a dead connection
_LATE_HEARTBEATS = 5
_KEPT_SECONDS = 60.0  # in an outage, debits keep a store alive this long without a guard


class Store(Protocol):
    batches: Batches
    semaphores: FleetSlots
    hosts: int
    disconnected: bool
    has_new_debits: bool

    @property
    def attachment(self) -> Attachment: ...
    @property
    def in_total_outage(self) -> bool: ...
    def take_heartbeat_turn(self, interval: int) -> bool: ...
    def send_batch(self, script_call: ScriptCall, then: Wake) -> None: ...
    def announce_debits(self) -> int: ...
    def debits_are_sent(self) -> None: ...
    def reached(self) -> None: ...
    def warn_of_latency(self, seconds: float) -> None: ...


class Upkeep:
    """Runs in every worker. Each sends any worker's debits, and they take turns to beat."""

    def __init__(self, store: Store, router: Router, timeout: float) -> None:
        self._store, self._router, self._timeout = store, router, timeout
        self._due = Wakeup()
        self._sending = threading.RLock()  # held while debits are claimed and not yet in flight
        self._in_flight: set[ScriptCall] = set()
        self._is_behind = False  # the window, and not a lack of debits, ended the last round
        self._backlog_at = self._beat_at = 0.0
        self._kept_at = time.monotonic()
        self._late_beats = 0

    def start(self) -> None:
        self._router.spawn(self._run, self._router.is_over)

    def wake(self) -> None:
        self._due.set()

    def drain(self, seconds: float) -> None:
        """Send the debits that there are now, and wait for Redis to have them, or that long."""
        deadline, router = time.monotonic() + seconds, self._router

        def has_time() -> bool:
            is_away = router.is_down or router.is_over() or self._store.in_total_outage
            return time.monotonic() < deadline and not is_away

        def wait_while(condition: Callable[[], object]) -> bool:
            while condition() and has_time():
                time.sleep(0.001)
            return has_time()

        if not self._sending.acquire(timeout=seconds):
            return
        try:
            wait_while(lambda: self._in_flight)  # a key's next debit waits for that reply
            for backlog in (False, True):
                # Claimed debits would be lost with this process, so first have a connection.
                if wait_while(lambda: not (router.is_connected or router.is_partly_down)):
                    for script_call in self._store.batches.take(backlog=backlog):
                        self._send(script_call)
                        if not wait_while(lambda: len(self._in_flight) >= _WINDOW):
                            return
            wait_while(lambda: self._in_flight)
        finally:
            self._sending.release()

    def _run(self) -> None:
        with suppress(ReferenceError):  # the guard is being collected
            activity = Activity(self._store.attachment.host)
            while not self._router.is_over():
                if self._due.wait(_TICK) and not self._is_behind:
                    self._router.closed.wait(GATHER_SECONDS)
                self._due.clear()
                if self._router.is_over():
                    return
                self._router.is_idle = activity.is_idle()
                if not (self._store.disconnected or self._store.in_total_outage):
                    with self._sending:
                        self._write_back()
                elif time.monotonic() - self._kept_at > _KEPT_SECONDS:
                    self._let_go()
                if not self._router.is_idle:
                    self._beat()
                self._store.semaphores.keep_up()

    def _write_back(self) -> None:
        """Send prompt debits as fast as Redis takes them, and the backlog a batch at a time."""
        batches, now = self._store.batches, time.monotonic()
        self._kept_at, self._is_behind = now, True
        if len(self._in_flight) >= _WINDOW:  # a reply will wake us, so new debits need not
            return
        self._store.has_new_debits = False
        pause = _RETRY_SECONDS if self._router.is_partly_down else GATHER_SECONDS
        if now - self._backlog_at >= pause:
            self._backlog_at = now
            for script_call in islice(batches.take(backlog=True), 1):
                self._send(script_call)
        room = max(_WINDOW - len(self._in_flight), 0)
        for script_call in islice(batches.take(backlog=False), room):
            self._send(script_call)
            room -= 1
        self._is_behind = room == 0
        if batches and not (self._is_behind and self._in_flight):
            self._store.announce_debits()  # which wakes us again
        elif not (batches or self._in_flight):
            self._store.debits_are_sent()

    def _let_go(self) -> None:
        """Let a store that its user has dropped be collected. Its debits stay in host memory."""
        self._kept_at, self._store.has_new_debits = time.monotonic(), False
        self._store.debits_are_sent()

    def _send(self, script_call: ScriptCall) -> None:
        self._in_flight.add(script_call)
        self._store.send_batch(script_call, partial(self._on_sent, script_call))

    def _on_sent(self, script_call: ScriptCall) -> None:
        self._in_flight.discard(script_call)
        if self._is_behind:
            self._due.set()

    def _beat(self) -> None:
        store, now = self._store, time.monotonic()
        interval = min(max(store.hosts * 0.05, 0.2), 2.0)  # 20 a second from a fleet of up to 40
        is_urgent = now - self._beat_at > (1 if store.in_total_outage else _QUIET_SECONDS)
        key = store.attachment.prefix + b"hosts"
        if self._router.link_for(key).is_connected and (
            store.take_heartbeat_turn(int(interval * 1e9)) or is_urgent
        ):
            self._beat_at, host = now, b"%016x" % store.attachment.host.identity
            self._router.send(HOSTS.call([key], [host], partial(self._on_beat, now)))

    def _on_beat(self, sent_at: float, reply: Reply) -> None:
        if not isinstance(reply, bytes):
            return
        if not (reply.isdigit() and len(reply) < 10):
            raise WrongReply
        seconds = time.monotonic() - sent_at
        self._late_beats = self._late_beats + 1 if seconds > self._timeout else 0
        with suppress(ReferenceError):
            self._store.hosts = int(reply)
            self._store.reached()
            if self._late_beats == _LATE_HEARTBEATS:
                self._store.warn_of_latency(seconds)
