"""The ``pyguard`` logger, and a wrapper that keeps a callback's errors from failing a request."""

import logging
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_QUIET_SECONDS = 60


def logger() -> logging.Logger:
    """Return the ``pyguard`` logger. Do not call this at import time.

    By default ``logging.config.dictConfig`` disables the loggers that already exist.
    """
    return logging.getLogger("pyguard")


def fields(event: str, **facts: str | float | None) -> dict[str, object]:
    """Return a record's ``extra``: its event and its facts, as docs/reference/telemetry.md lists.

    The prefix keeps them apart from the app's own fields: ``logging`` raises if a name is taken.
    """
    facts = {"event": event, **facts}
    return {f"pyguard_{name}": fact for name, fact in facts.items() if fact is not None}


def catch_errors(
    function: Callable[..., T],
    what: str,
    instead: T,
    effect: str,
    count: Callable[[], object] | None = None,
) -> Callable[..., T]:
    """Wrap a user's callable so that it returns ``instead`` rather than raise.

    The error is logged at most once a minute, with its type and traceback but not its message,
    which may quote a client's key. ``count`` is called for each.
    """
    quiet_until = 0.0

    def call(*args: Any) -> T:
        nonlocal quiet_until
        try:
            return function(*args)
        except Exception as error:
            if count:
                count()
            if time.monotonic() >= quiet_until:
                quiet_until = time.monotonic() + _QUIET_SECONDS
                with suppress(Exception):  # the same fault may break logging too
                    _report(error, what, effect)
            return instead

    return call


class BadResult(Exception):
    """A callback returned something unusable. pyguard wrote the message, so it is safe to log."""


def _report(error: Exception, what: str, effect: str) -> None:
    kind = type(error).__name__
    if isinstance(error, BadResult):
        extra = fields("callable.bad_result", callable=what, error=str(error))
        logger().error("%s %s; %s", what, error, effect, extra=extra)
    else:
        frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        extra = fields("callable.raised", callable=what, error=kind)
        logger().error("%s raised %s; %s\n%s", what, kind, effect, frames, extra=extra)
