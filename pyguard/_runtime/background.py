"""Background work, done for the whole host by one elected worker.

Every worker has a thread that stands by, and takes over when the elected one dies or is frozen.
Duties refer to their guard weakly, so that one which nobody uses is collected, and its work ends.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from pyguard._native.shm.control import ControlBlock
from pyguard._runtime.logs import Unusable, catch_errors
from pyguard._runtime.threads import start_real

_TICK_SECONDS = 0.25
_STANDBY_SECONDS = 0.5


class Task(Protocol):
    """Made when a worker is elected. None of its methods may wait for long."""

    def tick(self) -> None: ...
    def stop(self) -> None: ...


def is_uwsgi_parent() -> bool:
    """It forks without the GIL: a worker born while another thread held that would never run."""
    if (uwsgi := sys.modules.get("uwsgi")) is None or not hasattr(uwsgi, "masterpid"):
        return False
    if master := uwsgi.masterpid():
        return bool(master == os.getpid())
    return bool(uwsgi.worker_id() == 0 and uwsgi.numproc > 1)


def is_uwsgi_without_threads() -> bool:
    """It keeps the GIL between requests, so no thread of ours runs while a worker is idle."""
    return not getattr(sys.modules.get("uwsgi"), "has_threads", True)


def keep_running(work: Callable[[], object], what: str, is_over: Callable[[], bool]) -> None:
    """The body of a thread: ``work`` begins again, after a pause, whenever it ends or raises."""
    attempt = catch_errors(work, what, None, "it starts again")
    while not is_over():
        attempt()
        if not is_over():
            time.sleep(_STANDBY_SECONDS)


class Background:
    def __init__(
        self,
        control: ControlBlock,
        tasks: Sequence[Callable[[], Task]],
        *,
        is_stand_in: bool = False,
    ) -> None:
        """A stand-in is the elected worker only until another wants to be."""
        self._control = control
        self._tasks = tasks
        self._number = is_stand_in << 32 | int.from_bytes(os.urandom(4))
        self._closed = False
        self._started: dict[int, object] = {}  # by process id
        # Not bound: a cycle would keep the state file open until a second collection.
        self._try_to_start = catch_errors(
            Background._start, "background work", False, "it is tried again"
        )

    def start(self) -> bool:
        """Start this process's thread, unless it has one. False if that failed."""
        return not self._tasks or is_uwsgi_parent() or self._try_to_start(self)

    def close(self) -> None:
        self._closed = True
        self._control.resign(self._number)

    def _start(self) -> bool:
        turn = object()
        if self._started.setdefault(os.getpid(), turn) is turn:
            try:
                start_real(lambda: keep_running(self._serve, "background work", self._is_closed))
            except Exception as error:
                del self._started[os.getpid()]
                raise Unusable(f"cannot start in this worker: {error}") from None
        return True

    def _is_closed(self) -> bool:
        return self._closed

    def _leads(self) -> bool:
        return not self._closed and self._control.lead(self._number)

    def _serve(self) -> None:
        """Return when this worker is not the elected one."""
        with ExitStack() as cleanup:
            cleanup.callback(self._control.resign, self._number)
            ticks = [_ticker(make, cleanup) for make in self._tasks]
            while self._leads():
                for tick in ticks:
                    tick()
                time.sleep(_TICK_SECONDS)


def _ticker(make: Callable[[], Task], cleanup: ExitStack) -> Callable[[], None]:
    """Each call ticks the duty, and first makes it unless an earlier call could."""
    task: Task | None = None

    def tick() -> None:
        nonlocal task
        with suppress(ReferenceError):  # its guard is being collected
            if task is None:
                task = make()
                cleanup.callback(task.stop)
            task.tick()

    return catch_errors(tick, "background work", None, "it goes on")
