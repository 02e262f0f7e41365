"""Tells whether a host is in use, so that an idle one can stop calling Redis."""

import time

from pyguard._native.shm.host import Host

IDLE_SECONDS = 60.0


class Activity:
    """Watches the host's counters, which costs a request nothing. Ask it several times a second."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._decisions = host.decisions
        self._changed_at = time.monotonic()

    def is_idle(self) -> bool:
        """Whether no worker of the host has made a decision for ``IDLE_SECONDS``."""
        now = time.monotonic()
        is_stale = now - self._changed_at > IDLE_SECONDS / 60
        if is_stale and (decisions := self._host.decisions) != self._decisions:
            self._decisions, self._changed_at = decisions, now
        return now - self._changed_at > IDLE_SECONDS
