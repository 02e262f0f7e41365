"""Sends the host's reports: a full one when a command asks, and otherwise only a sign of life."""

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyguard._control.goodbye import Goodbye
from pyguard._control.reports import KEEP_IDLE_SECONDS, KEEP_SECONDS, MAX_HOSTS, State, pack
from pyguard._control.store import ControlStore
from pyguard._runtime.logs import fields, logger
from pyguard.config.errors import show

_FIRST_HEARTBEAT = 1.0  # a job that ends sooner costs the store nothing, and owes it no goodbye
_HEARTBEAT = 120.0  # seconds between signs of life
_SHORTEST_GAP = 0.5  # between full reports, however many commands ask
_FIRST_RETRY, _LAST_RETRY = 1.0, 60.0


class _NoRoom(Exception):
    pass


class Reporter:
    """Runs in the sync loop. Its failures are its own: live config and votes go on without it.

    ``describe`` returns what a full report adds.
    """

    def __init__(
        self,
        name: str,
        store: ControlStore,
        describe: Callable[[], dict[str, Any]],
        goodbye: Goodbye,
    ) -> None:
        self._name = name
        self._store = store
        self._describe = describe
        self._goodbye = goodbye
        self._hostname = socket.gethostname()
        self._state: State | None = None  # in the last report that was, or may have been, stored
        self._answered: int | None = None  # the last ask
        self._sent_at = self._answered_at = self._retry_at = -math.inf
        self._running_at = -math.inf  # when the store may last have been told so
        self._first_at = time.monotonic() + _FIRST_HEARTBEAT
        self._failures = 0  # in a row
        self._is_reachable = False  # as of the last pass
        self._is_owing = False

    @property
    def has_to_leave(self) -> bool:
        return self._is_owing and self._goodbye.is_due

    @property
    def seems_silent(self) -> bool:
        """Whether a command would still expect this host to answer."""
        return self._state is State.RUNNING and time.monotonic() - self._running_at < KEEP_SECONDS

    def after_pass(self, *, has_worked: bool, is_idle: bool) -> None:
        """Send a report, if one is due. An idle host makes a pass whenever a command attaches."""
        self._is_reachable, now = has_worked, time.monotonic()
        self._owe(has_worked and self._state in (State.RUNNING, State.IDLE))
        if has_worked and now >= self._retry_at and not self._goodbye.is_due:
            with self._attempt():
                self._answer(now, is_idle)

    def _answer(self, now: float, is_idle: bool) -> None:
        ask = self._store.last_ask()
        if self._answered is None or not ask:  # the first may be old; a command asks again
            self._answered = ask
        if ask != self._answered and now - self._answered_at >= _SHORTEST_GAP:
            self._send(State.RUNNING, self._describe())
            self._answered, self._answered_at = ask, now
            return
        is_told = self._still_holds(State.RUNNING) or (is_idle and self._still_holds(State.IDLE))
        if not is_told and (self._state is not None or now >= self._first_at):
            self._send(State.RUNNING, {})

    def _still_holds(self, state: State) -> bool:
        return self._state is state and time.monotonic() - self._sent_at < _HEARTBEAT

    def rest(self) -> None:
        """Leave the host's counts in the store, since it will answer no more."""
        if self._is_reachable and not (self._goodbye.is_due or self._still_holds(State.IDLE)):
            with self._attempt():
                self._send(State.IDLE, self._describe())

    def leave(self) -> None:
        """Report that the host has stopped. There is one attempt."""
        if self._is_owing:
            with self._attempt():
                self._send(State.STOPPED, {})
        self._state = State.STOPPED  # even if that failed, so that it is not owed again
        self.close()

    def close(self) -> None:
        self._owe(False)

    def _owe(self, is_owing: bool) -> None:
        self._is_owing = is_owing
        self._goodbye.set_owed(self, is_owing)

    def _send(self, state: State, more: dict[str, Any]) -> None:
        data = pack({"state": state, "hostname": self._hostname, **more})
        keep = KEEP_IDLE_SECONDS if state is State.IDLE else KEEP_SECONDS
        self._owe(True)  # first, since the process may begin to exit during the call
        if state is State.RUNNING and self._state is not state:  # only the reply may be lost
            self._state, self._sent_at, self._running_at = state, -math.inf, time.monotonic()
        if not self._store.send_report(data, keep):
            raise _NoRoom(f"it has those of {MAX_HOSTS:,} other hosts")
        self._state, self._sent_at, self._failures = state, time.monotonic(), 0
        if state is State.RUNNING:
            self._running_at = self._sent_at

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except ReferenceError:  # the guard is being collected
            raise
        except Exception as error:
            # Each try may hold up the loop for seconds, as when one primary of a cluster is down.
            pause = _FIRST_RETRY * 2 ** min(self._failures, 10)
            self._retry_at = time.monotonic() + min(pause, _LAST_RETRY)
            self._failures += 1
            if self._failures == 2:  # the first may be the start of an outage, which is logged
                store, cause = self._store.name, self._store.explain(error).cause
                logger().warning(
                    "guard %s: this host's report is not stored in %s (%s), so status --fleet "
                    "leaves out its counts",
                    show(self._name),
                    store,
                    cause,
                    extra=fields("report.unsent", guard=self._name, store=store, error=cause),
                )
