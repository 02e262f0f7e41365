"""Tells whether a host is in use, so that an idle one can stop calling Redis."""

import time

from pyguard._native.shm.host import Host

IDLE_SECONDS = 60.0


class Activity:
    """Watches the host's counters, which costs a request nothing. Ask it several times a second."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._started_at = time.monotonic()

    def is_idle(self) -> bool:
        """Whether the host has had no decision and no semaphore in use for ``IDLE_SECONDS``."""
        idle_for = self._host.idle_for(int(IDLE_SECONDS / 60 * 1e9)) / 1e9
        return min(idle_for, time.monotonic() - self._started_at) > IDLE_SECONDS
