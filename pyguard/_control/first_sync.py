"""A starting host's one brief wait for the live config in ZooKeeper or Redis."""

import time

from pyguard._control.publisher import Publisher
from pyguard._native.gate.waiter import is_first_sync_over, start_first_sync
from pyguard._native.shm.host import Attachment
from pyguard._runtime import waiting
from pyguard._runtime.background import is_uwsgi_parent
from pyguard._runtime.libraries import running_loop
from pyguard._state.live_config import in_sync_loop
from pyguard.config.durations import MILLISECOND, SECOND
from pyguard.config.guard import GuardSettings

_LONGEST = 250 * MILLISECOND
_RECENT = 10 * SECOND  # longer than it takes a newly elected worker to find an outage
_POLL_SECONDS = 0.002


class FirstSync:
    """Delays requests and guarded calls until the live config arrives, or a deadline passes.

    It is the attachment's ``first_sync`` until this process's wait is over. The first worker to
    wait sets the deadline for the whole host.
    """

    def __init__(
        self, settings: GuardSettings, attachment: Attachment, publisher: Publisher
    ) -> None:
        self._attachment = attachment
        self._publisher = publisher
        # The wait must not get requests shed, so it is at most half of any max_wait.
        max_waits = [rule._parsed.max_wait for rule in settings.rules]
        max_waits.append(settings.overload._parsed if settings.overload else 0)
        self._longest = min([_LONGEST, *(each // 2 for each in max_waits if each)])
        self._longest_for_request = self._longest
        if settings.zookeeper is None:
            self._longest_for_request = min(self._longest, settings.redis_timeout)
        self._is_server = False

    def holds_requests(self) -> bool:
        """Whether a request that is not exempt has to wait. The gate asks for every request."""
        self._is_server = True
        return not self._has_ended()

    def wait(self) -> None:
        """Wait before a guarded call, unless that would block an event loop."""
        if self._holds_calls() and running_loop() is None:
            waiting.run(lambda _: self._sleeps(self._longest))

    async def wait_async(self) -> None:
        if self._holds_calls():
            await waiting.run_async(lambda _: self._sleeps(self._longest))

    def sleeps(self) -> waiting.Sleeps:
        """A request's wait."""
        return self._sleeps(self._longest_for_request)

    def _sleeps(self, longest: int) -> waiting.Sleeps:
        longest = start_first_sync(self._attachment.host, longest, _RECENT)
        self._publisher.control.wake()  # the elected worker of an idle host does not poll
        deadline = time.monotonic() + longest / 1e9
        while not self._has_ended() and (left := deadline - time.monotonic()) > 0:
            yield min(left, _POLL_SECONDS)
        self._attachment.first_sync = None

    def _holds_calls(self) -> bool:
        """Whether a guarded call waits. In a server, its request has waited or is exempt."""
        return not (self._has_ended() or self._is_server or in_sync_loop.get() or is_uwsgi_parent())

    def _has_ended(self) -> bool:
        control = self._publisher.control
        # Not `control.unavailable`, which may be left from before a restart.
        is_connected, is_over = control.connected, is_first_sync_over(control.host, _RECENT)
        self._attachment.refresh()  # until the wait ends, it applies even a large change in place
        # Another thread may still be applying the new config.
        is_applied = self._publisher.applied_version == control.read_live_config()[0]
        if (is_connected and is_applied) or is_over:
            self._attachment.first_sync = None
        return self._attachment.first_sync is None
