"""The elected worker's task: reconcile each second, and whenever either side says it changed."""

import encodings.idna  # noqa: F401  (or our thread would import it, which is unsafe at a fork)
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from pyguard._control.reconciler import Reconciler
from pyguard._control.reporter import Reporter
from pyguard._control.store import NEW_CLIENT_SECONDS, ControlStore, Failure
from pyguard._native.gate.waiter import end_first_sync, give_up_first_sync
from pyguard._native.shm.control import ControlBlock
from pyguard._runtime.background import run_until
from pyguard._runtime.logs import catch_errors, fields, logger
from pyguard._runtime.threads import start_daemon
from pyguard._state.live_config import in_sync_loop
from pyguard.config.errors import show

_POLL = 0.05  # seconds between reads of the host's change counter
_PASS = 1.0  # between passes when nothing changes: Redis is polled, and expired votes are removed
_REFUSED_PASSES = 5  # a host waits for this many after a failure that needs a person
_REREAD = 60.0  # between full reads that bypass the cache
_CHECK_IN = 3600.0  # for an idle host with entries: after a day away it could not write them back
_SOONER = 60.0  # for an idle host that has yet to report that it is idle
_GRACE = 2.0  # before a lost connection is an outage: ZooKeeper elects a leader in less
_UNREPORTED = 5.0  # the store of buckets takes less to find an outage of Redis


class OutageLog:
    """Logs the start and the end of each outage.

    With ``is_logged_elsewhere``, it logs only a failure that lasts while that is false.
    """

    def __init__(
        self, name: str, what: str, is_logged_elsewhere: Callable[[], bool] | None = None
    ) -> None:
        self._subject = f"guard {show(name)}: {what}"
        self._facts = {"guard": name, "store": "Redis" if "Redis" in what else what}
        self._is_logged_elsewhere = is_logged_elsewhere
        self._unreported_since: float | None = None
        self._logged: set[bool] = set()  # the kinds of failure in this outage, by needs_a_person

    def failed(self, failure: Failure) -> None:
        if self._is_logged_elsewhere:
            if self._unreported_since is None or self._is_logged_elsewhere():
                self._unreported_since = time.monotonic()
            if time.monotonic() - self._unreported_since <= _UNREPORTED:
                return
        if not self._logged & {True, failure.needs_a_person}:
            self._logged.add(failure.needs_a_person)
            log = logger().error if failure.needs_a_person else logger().warning
            message = "%s is unavailable (%s); this host keeps its last config"
            extra = fields("live_config.unavailable", **self._facts, error=failure.cause)
            log(message, self._subject, failure.cause, extra=extra)

    def paused(self) -> None:
        self._unreported_since = None

    def worked(self) -> None:
        self.paused()
        if self._logged:
            self._logged.clear()
            extra = fields("live_config.back", **self._facts)
            logger().warning("%s is back", self._subject, extra=extra)


class SyncLoop:
    """Runs a reconciler in a thread of its own. The store sets ``event`` to ask for a pass.

    While ``is_idle()``, a host calls the store only if the reconciler needs it.
    """

    def __init__(
        self,
        store: ControlStore,
        event: threading.Event,
        control: ControlBlock,
        reconciler: Reconciler,
        reporter: Reporter,
        outages: OutageLog,
        *,
        after_pass: Callable[[], object],
        is_idle: Callable[[], bool],
    ) -> None:
        self._store = store
        self._event = event
        self._control = control
        self._reconciler = reconciler
        self._reporter = reporter
        self._outages = outages
        self._after_pass = catch_errors(after_pass, "background work", None, "it continues")
        self._check_idle = is_idle
        self._stopped = self._is_idle = False
        self._ticked = time.monotonic()
        self._grace_until = self._ticked + store.connect_seconds
        start_daemon(self._run_until_stopped, "pyguard-sync")

    def tick(self) -> None:
        self._ticked = time.monotonic()
        self._is_idle = self._check_idle()
        if self._control.unavailable:
            give_up_first_sync(self._control.host)

    def stop(self) -> None:
        self._stopped = True
        self._event.set()

    def _run_until_stopped(self) -> None:
        with closing(self._reporter):
            run_until(self._run, f"the sync with {self._store.name}", lambda: self._stopped)

    def _run(self) -> None:
        in_sync_loop.set(True)
        with closing(self._store):
            with suppress(ReferenceError):  # the guard is being collected
                self._serve()
                if not self._reconciler.is_closed:
                    return
            self._reporter.leave()

    def _serve(self) -> None:
        """Reconcile until the loop is stopped, or the client needs replacing."""
        worked = reread = time.monotonic()
        while not self._stopped and time.monotonic() - worked < NEW_CLIENT_SECONDS:
            if self._reconciler.is_closed:  # `stop` comes only at the next tick
                self.stop()
                return
            if self._reporter.has_to_leave:
                self._reporter.leave()
            self._event.clear()
            changes, now = self._control.changes, time.monotonic()
            if now - reread > _REREAD:
                reread = now
                self._store.invalidate()
            if now - self._ticked > _GRACE:  # this worker froze, and another may be elected
                time.sleep(_POLL)
                worked = now
                continue
            failure = self._reconcile()
            self._reporter.after_pass(has_worked=not failure, is_idle=self._is_idle)
            if failure:
                pause = _PASS * (_REFUSED_PASSES if failure.needs_a_person else 0.5)
                self._wait_for_change(changes, time.monotonic() + pause)
            else:
                worked = time.monotonic()
                self._wait_for_change(changes, now + _PASS)
            if self._may_rest(changes) and not self._reconciler.needs_store():
                self._rest(changes)
                worked = time.monotonic()

    def _wait_for_change(self, changes: int, until: float) -> None:
        while self._control.changes == changes and (left := until - time.monotonic()) > 0:
            if self._reporter.has_to_leave or self._event.wait(min(left, _POLL)):
                return

    def _may_rest(self, changes: int) -> bool:
        is_wanted = self._stopped or self._reporter.has_to_leave
        return self._is_idle and self._control.changes == changes and not is_wanted

    def _rest(self, changes: int) -> None:
        self._reporter.rest()
        self._store.close()
        self._control.clear_connected()
        self._outages.paused()
        longest = _CHECK_IN if self._reconciler.has_entries() else math.inf
        until = time.monotonic() + (_SOONER if self._reporter.seems_silent else longest)
        while self._may_rest(changes) and time.monotonic() < until:
            time.sleep(_POLL)

    def _reconcile(self) -> Failure | None:
        try:
            # The config is first, since a store that refuses this host's votes may still serve it.
            self._reconciler.exchange_config()
            self._reconciler.exchange_votes()
        except ReferenceError:
            raise
        except Exception as error:
            self._store.invalidate()
            self._failed(failure := self._store.explain(error))
            return failure
        self._grace_until = time.monotonic() + _GRACE
        self._control.set_connected(True)
        end_first_sync(self._control.host)
        self._outages.worked()
        self._after_pass()
        return None

    def _failed(self, failure: Failure) -> None:
        if self._stopped or (time.monotonic() < self._grace_until and not failure.needs_a_person):
            return
        self._control.set_connected(False)
        give_up_first_sync(self._control.host)
        self._outages.failed(failure)
