"""The live config, as stored in the state file: published rules and forced breakers."""

import json
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from pyguard._native.shm.control import ControlBlock
from pyguard.config.errors import ConfigError

RULES = "rules"
OVERRIDE = "overrides/"  # followed by a breaker's name
FOR_EVER = 2**64 - 1

in_sync_loop = ContextVar("in_sync_loop", default=False)  # True in the sync loop's thread


class ConfigEntry(NamedTuple):
    """The published rules (subject ``RULES``), or one breaker's override.

    ``content`` is the rules' tables, or a "state" and an "until" in wall time. It is ``None`` for a
    withdrawal. Workers of release 0.1 read and write exactly these fields.
    """

    content: dict[str, Any] | None
    expires: int = FOR_EVER  # on the host's clock
    unsent_since: float | None = None  # wall time
    given: float | None = None  # its version in seconds; if unsent, that of the one it replaced
    tree: int = 0  # the root in the fleet's store that has it: see _control/merge.py

    @property
    def is_local(self) -> bool:
        """Whether it is this host's alone: it is not from a store, nor on its way to one."""
        return not self.tree and self.unsent_since is None

    def is_in_force(self, now: int) -> bool:
        return self.content is not None and self.expires > now


LiveConfig = dict[str, ConfigEntry]


def read_live_config(control: ControlBlock) -> tuple[int, LiveConfig | None]:
    """Return the config's version and its entries, which are ``None`` if they are damaged."""
    version, data = control.read_live_config()
    try:
        entries = json.loads(zlib.decompress(data)) if version else {}
    except zlib.error:
        return version, None
    return version, {subject: ConfigEntry(*entry) for subject, entry in entries.items()}


def live_entries(control: ControlBlock) -> LiveConfig:
    """The config's entries, or none if they are damaged."""
    return read_live_config(control)[1] or {}


def update_live_config(control: ControlBlock, change: Callable[[LiveConfig], LiveConfig]) -> None:
    """Replace the config atomically. ``change`` is called again if another worker writes first."""
    while True:
        version, old = read_live_config(control)
        new = change(old or {})
        try:
            if new == old or control.replace_live_config(
                version, zlib.compress(json.dumps(new).encode())
            ):
                return
        except OSError as error:
            raise ConfigError(
                "published rules and overrides cannot be stored in the state file: "
                f"{error.strerror or error}; nothing has changed. Make room in the state directory"
            ) from error


def bump_config_version(control: ControlBlock) -> None:
    """Give the config a new version, so that every worker reads it again."""
    with suppress(OSError):
        while (seen := control.read_live_config())[0] and not control.replace_live_config(*seen):
            pass


def expiry(until: float | None, now: int) -> int:
    """Convert a wall time to the host's clock, which reads ``now``."""
    if until is None:
        return FOR_EVER
    return min(now + int(max(until - time.time(), 0) * 1e9), FOR_EVER)
