"""Writes live config to the state file, from where the elected worker sends it to the fleet."""

import time
from collections.abc import Callable
from typing import Any

from pyguard._native.shm.control import ControlBlock
from pyguard._native.shm.host import Attachment
from pyguard._native.shm.records import MAX_NAMES
from pyguard._runtime import waiting
from pyguard._runtime.logs import fields, logger
from pyguard._state.live_config import (
    FOR_EVER,
    OVERRIDE,
    RULES,
    ConfigEntry,
    LiveConfig,
    in_sync_loop,
    live_entries,
    update_live_config,
)
from pyguard.config.durations import DAY, MILLISECOND, duration
from pyguard.config.errors import ConfigError, show

ReadState = Callable[[], object]  # reads a breaker's state, which makes any transition that is due

parse_length = duration(MILLISECOND, 3650 * DAY)  # of an override or a block

_TIMEOUT_SECONDS = 5


class Publisher:
    """Changes the live config, and waits until this process and the fleet's store have the change.

    ``store`` is "ZooKeeper", "Redis", or ``None`` for a host that is alone.
    """

    def __init__(self, name: str, attachment: Attachment, store: str | None) -> None:
        self._name = name
        self._attachment = attachment
        self.store = store
        self.control = ControlBlock(attachment.host)
        self.applied_version = 0  # the version of the live config that this process has applied
        self.apply_now: Callable[[], object] = lambda: None  # the rule registry sets it
        self.send_now: Callable[[], object] = lambda: None  # the command sets it

    def force(
        self,
        breaker: str,
        state: str | None,
        duration: int | None,
        read_state: ReadState | None = None,
    ) -> bool:
        if state is None:
            return self.publish(OVERRIDE + breaker, None, read_state=read_state)
        until = None if duration is None else round(time.time() + duration / 1e9, 3)
        expires = FOR_EVER if duration is None else self._attachment.now() + duration
        return self.publish(
            OVERRIDE + breaker, {"state": state, "until": until}, expires, read_state
        )

    def publish(
        self,
        subject: str,
        content: dict[str, Any] | None,
        expires: int = FOR_EVER,
        read_state: ReadState | None = None,
    ) -> bool:
        """Change one entry. It applies on this host at once; False if the store lacks it yet."""
        if not self._attachment.enabled:
            return False
        since = time.time() if self.store else None

        def change(config: LiveConfig) -> LiveConfig:
            now, old = self._attachment.now(), config.get(subject)
            entry = ConfigEntry(content, expires, since, old.given if old and since else None)
            config = config | {subject: entry}
            in_force = {each for each, its in config.items() if its.is_in_force(now)}
            if len(in_force - {RULES}) > MAX_NAMES and content is not None:
                raise ConfigError(f"at most {MAX_NAMES:,} breakers can be forced at once")
            # The sync loop decides how long to keep the fleet's withdrawals.
            return {
                each: its
                for each, its in config.items()
                if each in in_force or (self.store and not its.is_local) or its.unsent_since
            }

        update_live_config(self.control, change)
        self.wait_until_applied(read_state)
        return not self.store or self.wait_until_sent(lambda: self._is_unsent(subject), subject)

    def wait_until_sent(self, is_unsent: Callable[[], bool], subject: str) -> bool:
        """Wait for the elected worker to send a change. False, with a warning, if it has not."""
        if in_sync_loop.get():  # an on_change listener, which would wait for itself
            return False
        self.send_now()
        waiting.run(lambda _: self._until_sent(is_unsent))
        if is_unsent():
            logger().warning(
                "guard %s: the change to %s applies on this host only, until %s stores it",
                show(self._name),
                show(subject),
                self.store,
                extra=fields(
                    "live_config.unsent", guard=self._name, subject=subject, store=self.store
                ),
            )
        return not is_unsent()

    def wait_until_applied(self, read_state: ReadState | None = None) -> None:
        """Wait for this process to apply the latest config, which another thread may be doing.

        ``read_state`` is repeated until it has run under the latest version.
        """
        waiting.run(lambda _: self._until_applied(read_state))

    def _until_applied(self, read_state: ReadState | None) -> waiting.Sleeps:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._attachment.enabled and time.monotonic() < deadline:
            if self.applied_version != self.control.read_live_config()[0]:
                self.apply_now()
            self._attachment.refresh()
            if (applied := self.applied_version) == self.control.read_live_config()[0]:
                if read_state:
                    read_state()
                if applied == self.control.read_live_config()[0]:
                    return
            yield 0.001

    def _is_unsent(self, subject: str) -> bool:
        entry = live_entries(self.control).get(subject)
        return entry is not None and entry.unsent_since is not None

    def _until_sent(self, is_unsent: Callable[[], bool]) -> waiting.Sleeps:
        start = time.monotonic()
        while is_unsent():
            # Wait a little even if it is marked unavailable: that may date from before a restart.
            if time.monotonic() - start > (0.5 if self.control.unavailable else _TIMEOUT_SECONDS):
                return
            yield 0.005
