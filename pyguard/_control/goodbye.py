"""Has a worker that is ending report that its host has stopped, so that it is not called silent.

The sync loop sends the report, on its own connection. The thread that is ending only waits, and
for a second at most. If other workers remain, the next to be elected reports the host as running.
"""

import math
import os
import time
import weakref
from collections.abc import Collection

from pyguard._runtime.threads import before_threads_halt, unpatched

_WAIT_SECONDS = 1.0
_ENDS_WITHIN = 5.0  # a process that is still there after this is taken to be running again


class Goodbye:
    """One guard's flags, between the thread that is ending and the sync loop."""

    def __init__(self) -> None:
        self._said_at = -math.inf
        self._owing: set[tuple[int, int]] = set()  # with the process id, since a fork copies it
        _goodbyes.add(self)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._said_at < _ENDS_WITHIN

    @property
    def is_owed(self) -> bool:
        return any(pid == os.getpid() for pid, _ in self._owing.copy())

    def set_owed(self, sender: object, is_owed: bool) -> None:
        """Note whether a sender has reported the host as present, to a store that still answers."""
        (self._owing.add if is_owed else self._owing.discard)((os.getpid(), id(sender)))

    def say(self) -> None:
        """Have the host reported as stopped, if this process is the one that reports."""
        _say([self])


def _say(goodbyes: Collection[Goodbye]) -> None:
    for each in goodbyes:
        if not each.is_due:  # a lifespan's end, `close` and the exit share one wait
            each._said_at = time.monotonic()
    while any(it.is_owed and time.monotonic() - it._said_at < _WAIT_SECONDS for it in goodbyes):
        unpatched("time", "sleep")(0.002)


_goodbyes: weakref.WeakSet[Goodbye] = weakref.WeakSet()
before_threads_halt(lambda: _say(list(_goodbyes)))
