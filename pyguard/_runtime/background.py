"""Runs background tasks in one elected worker per host, the leader.

Every worker has a standby thread, which takes over when the leader dies or freezes. Tasks refer to
their guard weakly, so an unused guard is garbage-collected and its tasks end.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, Protocol

from pyguard._native.shm.control import ControlBlock
from pyguard._runtime.logs import BadResult, catch_errors
from pyguard._runtime.threads import start_os_thread

_WHAT = "background work"  # in logs
_TICK_SECONDS = 0.25
_STANDBY_SECONDS = 0.5


class Task(Protocol):
    """Periodic work, created when a worker is elected. Its methods must not block for long."""

    def tick(self) -> None: ...
    def stop(self) -> None: ...


class Rank(NamedTuple):
    """A worker's claim to lead. It takes over from one whose rank sorts later.

    A leader runs only its own tasks, and programs with different settings may share a host.
    """

    is_stand_in: bool = False
    lacks_zookeeper: bool = False
    lacks_scaler: bool = False
    lacks_sync: bool = False

    @property
    def number(self) -> int:
        return sum(flag << place for place, flag in enumerate(reversed(self)))


_ORDINARY = Rank()
# It does all that a leader of release 0.1 without ZooKeeper does, and syncs with Redis too.
_REPLACES_RELEASE = Rank(lacks_zookeeper=True)


def is_uwsgi_parent() -> bool:
    """Whether this is the uWSGI process that forks workers, which must start no thread.

    It forks without the GIL, so a worker forked while another thread held the GIL would hang.
    """
    if (uwsgi := sys.modules.get("uwsgi")) is None or not hasattr(uwsgi, "masterpid"):
        return False
    if master := uwsgi.masterpid():
        return bool(master == os.getpid())
    return bool(uwsgi.worker_id() == 0 and uwsgi.numproc > 1)


def is_uwsgi_without_threads() -> bool:
    """Whether uWSGI holds the GIL between requests, which stops our threads in an idle worker."""
    return not getattr(sys.modules.get("uwsgi"), "has_threads", True)


def run_until(work: Callable[[], object], what: str, is_over: Callable[[], bool]) -> None:
    """Call ``work`` until ``is_over()``, pausing each time it returns or raises."""
    attempt = catch_errors(work, what, None, "it starts again")
    while not is_over():
        attempt()
        if not is_over():
            time.sleep(_STANDBY_SECONDS)


class Background:
    """One guard's background thread."""

    def __init__(
        self,
        control: ControlBlock,
        tasks: Sequence[Callable[[], Task]],
        rank: Rank = _ORDINARY,
    ) -> None:
        self._control = control
        self._tasks = tasks
        self._candidate_id = rank.number << 32 | int.from_bytes(os.urandom(4))
        self._replaces_release = rank == _REPLACES_RELEASE
        self._closed = False
        self._started: dict[int, object] = {}  # by process id
        # Unbound, because a reference cycle would keep the state file open for longer.
        self._try_to_start = catch_errors(Background._start, _WHAT, False, "it is tried again")

    def start(self) -> bool:
        """Start this process's thread, unless it has one. False if that failed."""
        return not self._tasks or is_uwsgi_parent() or self._try_to_start(self)

    def close(self) -> None:
        self._closed = True
        self._control.resign(self._candidate_id)

    def _start(self) -> bool:
        marker = object()
        if self._started.setdefault(os.getpid(), marker) is marker:
            try:
                start_os_thread(partial(run_until, self._serve, _WHAT, lambda: self._closed))
            except Exception as error:
                del self._started[os.getpid()]
                raise BadResult(f"cannot start in this worker: {error}") from None
        return True

    def _serve(self) -> None:
        """Run the tasks for as long as this worker is the leader."""
        with ExitStack() as cleanup:
            cleanup.callback(self._control.resign, self._candidate_id)
            ticks = [_ticker(make, cleanup) for make in self._tasks]
            while not self._closed and self._control.lead(
                self._candidate_id, self._replaces_release
            ):
                for tick in ticks:
                    tick()
                time.sleep(_TICK_SECONDS)


def _ticker(make: Callable[[], Task], cleanup: ExitStack) -> Callable[[], None]:
    """Return a function that ticks a task, creating it first if no earlier call managed to."""
    task: Task | None = None

    def tick() -> None:
        nonlocal task
        with suppress(ReferenceError):  # its guard is being collected
            if task is None:
                task = make()
                cleanup.callback(task.stop)
            task.tick()

    return catch_errors(tick, _WHAT, None, "it continues")
