"""Lets a background thread compile rules without holding up the process's requests.

A thread waits 5 ms for a busy one to release the GIL, and a request needs it after each I/O.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar

from pyguard._runtime.threads import start_os_thread, unpatched
from pyguard._state.live_config import in_sync_loop

_SLICE_SECONDS = 0.0005
_START_SECONDS = 1
_slice_end = ContextVar("slice_end", default=0.0)  # 0 in a thread that is not paced


def start_paced(work: Callable[[], object]) -> None:
    """Start a thread in which ``pace`` takes effect. Raises if it does not start."""
    starting = unpatched("_thread", "allocate_lock")()
    starting.acquire()

    def run() -> None:
        starting.release()
        _slice_end.set(time.monotonic())
        pace()  # the caller goes first
        work()

    start_os_thread(run)
    if not starting.acquire(timeout=_START_SECONDS):
        raise TimeoutError("the thread has not started")


def pace() -> None:
    """In a background thread, release the GIL once in each slice of time."""
    if ((end := _slice_end.get()) or in_sync_loop.get()) and time.monotonic() >= end:
        unpatched("time", "sleep")(0.00005)
        _slice_end.set(time.monotonic() + _SLICE_SECONDS)
