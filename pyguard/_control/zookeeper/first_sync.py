"""A host that starts waits once, and briefly, for the overrides and rules in ZooKeeper."""

import sys
import time

from pyguard._control.publisher import Publisher
from pyguard._native.gate.waiter import is_first_sync_over, start_first_sync
from pyguard._native.shm.host import Attachment
from pyguard._runtime import waiting
from pyguard._runtime.background import is_uwsgi_parent
from pyguard._state.live_config import in_sync_loop
from pyguard.config.durations import MILLISECOND, SECOND
from pyguard.config.guard import GuardSettings

_LONGEST = 250 * MILLISECOND
_RECENT = 10 * SECOND  # longer than it takes a newly elected worker to find an outage
_POLL_SECONDS = 0.002


class FirstSync:
    """It is the attachment's ``first_sync`` until the wait is over for this process.

    The deadline is the host's: the first worker to wait sets it, and the others share it.
    """

    def __init__(
        self, settings: GuardSettings, attachment: Attachment, publisher: Publisher
    ) -> None:
        self._attachment = attachment
        self._publisher = publisher
        # Requests that wait, or queue behind those that do, must not be shed for it.
        max_waits = [rule._parsed.max_wait for rule in settings.rules]
        max_waits.append(settings.overload._parsed if settings.overload else 0)
        self._longest = min([_LONGEST, *(each // 2 for each in max_waits if each)])
        self._is_server = False

    def holds_requests(self) -> bool:
        """Whether a request that is not exempt has to wait. The gate asks for every request."""
        self._is_server = True
        return not self._has_ended()

    def wait(self) -> None:
        """Before a guarded call."""
        if self._holds_calls() and not _is_on_event_loop():
            waiting.run(lambda _: self.sleeps())

    async def wait_async(self) -> None:
        if self._holds_calls():
            await waiting.run_async(lambda _: self.sleeps())

    def sleeps(self) -> waiting.Sleeps:
        longest = start_first_sync(self._attachment.host, self._longest, _RECENT)
        deadline = time.monotonic() + longest / 1e9
        while not self._has_ended() and (left := deadline - time.monotonic()) > 0:
            yield min(left, _POLL_SECONDS)
        self._attachment.first_sync = None

    def _holds_calls(self) -> bool:
        """In a server they are made for requests, which have waited already or are exempt."""
        return not (self._has_ended() or self._is_server or in_sync_loop.get() or is_uwsgi_parent())

    def _has_ended(self) -> bool:
        control = self._publisher.control
        has_heard = control.connected
        self._attachment.refresh()
        # Another thread may still be putting the new orders in force.
        has_followed = has_heard and self._publisher.followed == control.read_live_config()[0]
        # Not `control.unavailable`, which may be left from before a restart.
        if has_followed or is_first_sync_over(control.host, _RECENT):
            self._attachment.first_sync = None
        return self._attachment.first_sync is None


def _is_on_event_loop() -> bool:
    if "asyncio" in sys.modules and waiting.on_asyncio():
        return True
    try:
        return "trio" in sys.modules and bool(sys.modules["trio"].lowlevel.current_trio_token())
    except RuntimeError:
        return False
