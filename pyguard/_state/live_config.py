"""Operators' orders, published rules and overrides, as the host keeps them for its workers."""

import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from pyguard._native.shm.control import NoticeBoard
from pyguard.config.errors import ConfigError

RULES = "rules"
OVERRIDE = "overrides/"  # and then a breaker's name
FOR_EVER = 2**64 - 1

is_sender = ContextVar("is_sender", default=False)  # this thread takes orders to ZooKeeper


class Order(NamedTuple):
    """What is ordered under one of those subjects.

    ``content`` is the tables of the rules, or a "state" and an "until" in wall time. It is ``None``
    for an order that is withdrawn, of which ZooKeeper has yet to hear.
    """

    content: dict[str, Any] | None
    expires: int = FOR_EVER  # on the host's clock
    unsent_since: float | None = None  # wall time
    given: float | None = None  # when ZooKeeper first took it, on that clock
    tree: int = 0  # the tree in ZooKeeper that has it: see recovery.py


Orders = dict[str, Order]


def read_orders(board: NoticeBoard) -> tuple[int, Orders | None]:
    """Their version; and the orders, or ``None`` if they are damaged."""
    version, data = board.read_orders()
    if not version:
        return 0, {}
    import json
    import zlib

    # A reader that was held up may have found its shelf in use again.
    while (again := board.read_orders())[0] != version:
        version, data = again
    try:
        return version, {
            subject: Order(*order) for subject, order in json.loads(zlib.decompress(data)).items()
        }
    except zlib.error:
        return version, None


def change_orders(board: NoticeBoard, change: Callable[[Orders], Orders]) -> None:
    """``change`` is called again if another worker gets in first."""
    import json
    import zlib

    while True:
        version, old = read_orders(board)
        new = change(old or {})
        try:
            if new == old or board.replace_orders(version, zlib.compress(json.dumps(new).encode())):
                return
        except OSError as error:
            raise ConfigError(
                "published rules and overrides cannot be stored in the state file: "
                f"{error.strerror or error}; nothing has changed. Make room in the state directory"
            ) from error


def renew_orders(board: NoticeBoard) -> None:
    """Give them a new version, so that every worker reads them again."""
    with suppress(OSError):
        while (seen := board.read_orders())[0] and not board.replace_orders(*seen):
            pass


def expiry(until: float | None, now: int) -> int:
    """A wall time on the host's clock, which reads ``now``."""
    if until is None:
        return FOR_EVER
    return min(now + int(max(until - time.time(), 0) * 1e9), FOR_EVER)
