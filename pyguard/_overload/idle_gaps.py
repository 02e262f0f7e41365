"""Infers whether requests wait, for a WSGI server whose queue is out of sight."""

import sys
import threading
import time

from pyguard._native.overload.server_queue import SOME
from pyguard._overload.connections import open_descriptors

_HANDOVER = 0.0003  # seconds: more than a server needs to hand a waiting request to a free thread
_PREEMPTED = 0.02  # the same, if the thread also waits for a processor
_COUNT_EVERY = 0.01
_GROWTH = 8  # connections


class IdleGaps:
    """A ``length`` for ``ServerQueue``. A thread that starts its next request at once has a queue.

    Time in which the process was computing is no gap, since the thread may have waited for the GIL.
    The number of open descriptors settles the doubtful cases, as each waiting request has one.
    """

    def __init__(self) -> None:
        self._thread = threading.local()
        self._running = 0
        self._counted_at = 0.0
        self._others = 0  # descriptors, but for those of running requests
        self._fewest = self._when_idle = sys.maxsize

    def __call__(self, is_start: bool) -> int:
        now = time.monotonic()
        idle_clock = now - time.process_time()
        self._running += 1 if is_start else -1
        if not is_start:
            self._thread.ended = idle_clock
            return SOME
        gap = idle_clock - getattr(self._thread, "ended", -sys.maxsize)
        if now - self._counted_at > _COUNT_EVERY:
            self._counted_at, self._others = now, open_descriptors() - self._running
            self._fewest = min(self._fewest, self._others)
        # Clients that ask again at once leave no gap either, but none of them is waiting.
        has_connections = self._others > self._fewest + 1
        has_grown = self._others > self._when_idle + _GROWTH
        if has_connections and gap < (_PREEMPTED if has_grown else _HANDOVER):
            return SOME
        self._when_idle = self._others
        return 0
