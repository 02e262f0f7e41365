"""The elected worker's task: keep one ZooKeeper session, and reconcile when either side changes."""

import encodings.idna  # noqa: F401  (or our thread would import it, which is unsafe at a fork)
import re
import threading
import time
from collections.abc import Callable

from kazoo.exceptions import AuthFailedError, InvalidACLError, NoAuthError

from pyguard._control.zookeeper import nodes
from pyguard._control.zookeeper.reconciler import Reconciler
from pyguard._control.zookeeper.session import Session
from pyguard._control.zookeeper.settings import Ensemble
from pyguard._native.gate.waiter import end_first_sync, give_up_first_sync
from pyguard._native.shm.control import ControlBlock
from pyguard._runtime.background import run_until
from pyguard._runtime.logs import catch_errors, logger
from pyguard._runtime.threads import start_daemon
from pyguard._state.live_config import in_sync_loop
from pyguard.config.errors import show

_POLL = 0.05  # seconds between reads of the host's change counter
_PASS = 1.0  # between passes when nothing changes, so that expired votes are removed
_REREAD = 60.0  # between full reads that bypass the cache
_GRACE = 2.0  # before a lost connection is an outage: electing a leader takes less
_NEW_CLIENT = 8.0  # a server restored from older data refuses an old client for ever


class SyncLoop:
    def __init__(
        self,
        name: str,
        ensemble: Ensemble,
        control: ControlBlock,
        reconciler: Reconciler,
        after_pass: Callable[[], object],
    ) -> None:
        self._name = name
        self._ensemble = ensemble
        self._control = control
        self._reconciler = reconciler
        self._after_pass = catch_errors(after_pass, "background work", None, "it continues")
        self._event = threading.Event()
        self._stopped = False
        self._ticked = self._reached = time.monotonic()
        self._logged: set[bool] = set()  # the kinds of failure logged in this outage, by is_refusal
        start_daemon(
            lambda: run_until(self._run, "the ZooKeeper thread", lambda: self._stopped),
            "pyguard-zookeeper",
        )

    def tick(self) -> None:
        self._ticked = time.monotonic()
        if self._control.unavailable:
            give_up_first_sync(self._control.host)

    def stop(self) -> None:
        self._stopped = True
        self._event.set()

    def _run(self) -> None:
        in_sync_loop.set(True)
        root = nodes.root_of(self._ensemble.chroot, self._name)
        while not self._stopped:
            try:
                session = Session(self._ensemble, root, self._event.set)
            except Exception as error:
                self._failed(error)
                time.sleep(_PASS)
                continue
            try:
                self._serve(session)
            finally:
                session.close()

    def _serve(self, session: Session) -> None:
        """Reconcile until the loop is stopped, or the session needs replacing."""
        worked = reread = time.monotonic()
        while not (self._stopped or session.is_lost) and time.monotonic() - worked < _NEW_CLIENT:
            self._event.clear()
            changes, now = self._control.changes, time.monotonic()
            if now - reread > _REREAD:
                reread = now
                session.invalidate()
            if now - self._ticked > _GRACE:  # this worker froze, and another may be elected
                time.sleep(_POLL)
                worked = now
            elif self._reconcile(session):
                worked = time.monotonic()
                self._wait_for_change(changes, now + _PASS)
            else:
                self._event.wait(_PASS / 2)

    def _wait_for_change(self, changes: int, until: float) -> None:
        while self._control.changes == changes and time.monotonic() < until:
            if self._event.wait(_POLL):
                return

    def _reconcile(self, session: Session) -> bool:
        try:
            session.check()
            self._reconciler.run(session)
        except ReferenceError:  # the guard is being collected
            return False
        except Exception as error:
            session.invalidate()
            self._failed(error)
            return False
        self._reached = time.monotonic()
        self._control.set_connected(True)
        end_first_sync(self._control.host)
        if self._logged:
            self._logged.clear()
            logger().warning("guard %s: ZooKeeper is back", show(self._name))
        self._after_pass()
        return True

    def _failed(self, error: Exception) -> None:
        is_refusal = isinstance(error, NoAuthError | AuthFailedError | InvalidACLError)
        if self._stopped or (time.monotonic() - self._reached < _GRACE and not is_refusal):
            return
        self._control.set_connected(False)
        if not self._logged & {True, is_refusal}:
            self._logged.add(is_refusal)
            cause = re.sub(r"[^ -~]", "?", str(error)[:200]) or type(error).__name__
            log = logger().error if is_refusal else logger().warning
            log(
                "guard %s: ZooKeeper is unavailable (%s); this host keeps its last config",
                show(self._name),
                f"{cause}: check the login and the nodes' ACLs" if is_refusal else cause,
            )
